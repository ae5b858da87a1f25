"""Episodes among named arrays: in an npz, in an HDF5 file or group, or beside a video."""

import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cct_jax._support.errors import InputError, require
from cct_jax._support.wording import counted
from cct_jax.data.config import LED_INTO, TAKEN_AT, DataConfig
from cct_jax.data.recorded_actions import Recorded, action_keys
from cct_jax.data.sources.footage import Episode, Footage, Frames
from cct_jax.data.sources.resets import Arrays, episode_spans, marked_frames
from cct_jax.data.video.array_files import ACTION_KEY, LazyArray
from cct_jax.data.video.pixels import READ_ERRORS, is_float
from cct_jax.data.videos import Frame, PixelRange, fit_frame, reading, stream_with_breaks
from cct_jax.specs import Resolution

DREAMER = ({"reward", "is_first"}, {"reward", "discount"})  # either set, beside `action`
MAX_ENVIRONMENTS = 512


def footage_of(
    name: str, side: str, video: LazyArray | Path, arrays: Arrays, config: DataConfig
) -> Footage:
    """`arrays` are those that lie beside the video."""
    frames: Frames
    if isinstance(video, Path):
        steps = marked_frames(arrays)
        frames = functools.partial(stream_with_breaks, video)
    else:
        steps, frames = video.video_shape[:-3], functools.partial(_frames, video)
        _require_clips_first(video)
    spans = episode_spans(steps, arrays, name) if steps else []
    extent = functools.partial(_extent, video)
    is_whole = len(steps) < 2 and spans in ([], [range(math.prod(steps))])
    whole = functools.cache(functools.partial(_recorded, arrays, spans, config.action_key, name))

    def actions(index: int) -> Recorded:
        own = {key: _rows(a, steps, spans, index, name) for key, a in whole().arrays.items()}
        return whole()._replace(arrays=own)

    if is_whole:
        is_episodic = any(map(ACTION_KEY.match, arrays)) or marked_frames(arrays)
        return Footage(frames, [Episode(name, side, whole)], bool(is_episodic), extent)
    episodes = [
        Episode(f"{name}/{index}", side, functools.partial(actions, index), span)
        for index, span in enumerate(spans)
    ]
    if len(episodes) == 1:  # It keeps its file's name, and so its side of the split.
        episodes = [episodes[0]._replace(name=name)]
    return Footage(frames, episodes, True, extent, math.prod(steps))


def _require_clips_first(video: LazyArray) -> None:
    """A vector environment's buffer is [time, environments, ...], and would be read across them."""
    *clips, length = video.video_shape[:-3]
    if len(clips) != 1 or clips[0] < 4 or not 1 < length <= MAX_ENVIRONMENTS:
        return
    with reading(video.path):
        frames = itertools.islice(itertools.chain.from_iterable(video.blocks()), 4 * length)
        sample = np.array([frame[::2, ::2] for frame in frames], np.float32).reshape(4, length, -1)
    across, along = (np.abs(np.diff(sample, axis=axis)).mean((1, 2)) for axis in (0, 1))
    require(
        not 0 < 3 * across.max() < along.min(),
        f"{video.path} has shape {video.shape}, and its frames change far less along the first "
        "axis than along the second. Save it as [clips, time, ...], with array.swapaxes(0, 1)",
    )


def _recorded(arrays: Arrays, spans: list[range], key: str, owner: str) -> Recorded:
    loaded = {}
    for name in action_keys(arrays, key, owner):
        with reading(arrays[name].path):
            loaded[name] = np.array(arrays[name].load())
    is_dreamers = list(loaded) == ["action"] and any(arrays.keys() >= keys for keys in DREAMER)
    return Recorded(loaded, _dreamer_timing(loaded["action"], spans) if is_dreamers else "")


def _dreamer_timing(actions: np.ndarray, spans: list[range]) -> str:
    """Dreamer fills the step that has no action with zeros: the first one, but in V3 the last."""
    are_vectors = actions.dtype.kind == "f" and actions.ndim == 2  # An id of 0 is no sign.
    if not (are_vectors and spans and len(actions) == spans[-1].stop):
        return ""
    is_filler = np.count_nonzero(actions, axis=1) == 0
    firsts, lasts = ([span[end] for span in spans] for end in (0, -1))
    only_firsts = is_filler[firsts].all() and is_filler.sum() == len(firsts)
    # A chunk of V3's replay may end inside an episode.
    only_lasts = is_filler[lasts[:-1] or lasts].all() and is_filler.sum() == is_filler[lasts].sum()
    return LED_INTO if only_firsts else TAKEN_AT if only_lasts else ""


def _rows(
    actions: np.ndarray, steps: tuple[int, ...], spans: list[range], index: int, owner: str
) -> np.ndarray:
    """One episode's actions: as many as its frames or one fewer, as in the whole array."""
    span, (*clips, length) = spans[index], steps
    clip, start = divmod(span.start, length)
    given = actions.shape[: len(steps)]
    if given in (steps, (*clips, length - 1)):
        own = actions.reshape(-1, *actions.shape[len(clips) :])[clip]
        return own[start : start + len(span) - (given != steps)]
    require(
        given == (length - len(spans),) and sum(map(len, spans)) == length,
        f"the actions of {owner} have shape {actions.shape}, but its frames number {steps} in "
        f"{counted(len(spans), 'episode')}; expected an action for each frame, or one fewer "
        "an episode",
    )
    return actions[span.start - index : span.stop - index - 1]


def _frames(array: LazyArray, resolution: Resolution, span: PixelRange | None) -> Iterator[Frame]:
    with reading(array.path):
        yield from (fit_frame(frame, resolution) for frame in array.frames(span))


def _extent(video: LazyArray | Path) -> PixelRange | None:
    if isinstance(video, Path) or not is_float(video.dtype):
        return None
    try:
        return video.extent()
    except InputError:
        raise
    except READ_ERRORS:
        return None  # Reading the clip will say what is wrong with it.
