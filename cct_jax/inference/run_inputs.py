"""Checks the context and actions that users hand to a run, and gives them one shape."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int, UInt8

from cct_jax._support.errors import InputError, require, require_choice
from cct_jax.config import RunConfig
from cct_jax.data.actions import UNKNOWN
from cct_jax.data.clips import span
from cct_jax.data.videos import as_uint8_video, read_clip
from cct_jax.specs import ActionIds, ActionSpace, FrameSpec, Pixels


def read_opening(
    path: Path, config: RunConfig, more_frames: int = 0
) -> UInt8[np.ndarray, "time height width 3"]:
    """A file's context frames and up to `more_frames` after them, as the model was trained."""
    data = config.data
    wanted = span(max(data.context + more_frames, 1), data.frame_skip)
    frames = read_clip(path.expanduser(), data.resolution, wanted)[:: data.frame_skip]
    require(
        len(frames) >= data.context,
        f"{path} gives {len(frames)} frames at data.frame_skip={data.frame_skip}, "
        f"and the context needs {data.context}",
    )
    return frames[: data.context + more_frames]


def as_context(context: Any, config: RunConfig, frames: FrameSpec) -> tuple[Pixels, bool]:
    """The clips, and whether they came with a batch axis."""
    if isinstance(context, str | os.PathLike):
        context = read_opening(Path(context), config)
    clips = np.asarray(context)
    clips = as_uint8_video(clips, "context") if clips.size else clips.astype(np.uint8)
    require(
        clips.ndim in (4, 5) and clips.shape[-3:] == frames and 0 not in clips.shape[:-4],
        f"context has shape {clips.shape}; this run takes [time, {', '.join(map(str, frames))}] "
        "or a batch of such clips",
    )
    return (clips, True) if clips.ndim == 5 else (clips[None], False)


def as_actions(
    actions: Any, clips_and_frames: tuple[int, ...], batched: bool, space: ActionSpace | None
) -> ActionIds | None:
    """Ids from [time] or [time, skip]; for a batch, from [time], [batch, time] or all three."""
    if space is None:
        require(actions is None, "this run takes no actions: it has model.actions=False")
        return None
    frames, shape = clips_and_frames[1], (*clips_and_frames, space.per_frame)
    if actions is None:
        return np.full(shape, UNKNOWN, np.int32)
    ids = action_ids(actions, space)
    accepted = [(frames,), shape[:2], shape] if batched else [(frames,), shape[1:]]
    if ids.shape not in accepted:
        raise InputError(
            f"actions have shape {ids.shape}; for {frames} frames, give "
            + " or ".join(map(str, accepted))
        )
    return np.broadcast_to(ids if ids.shape == accepted[-1] else ids[..., None], shape)


def action_ids(actions: Any, space: ActionSpace) -> Int[np.ndarray, "..."]:
    """Names or ids, in any nesting. Whatever the model has no id for is refused."""
    one = functools.partial(_action_id, space.names)
    return np.vectorize(one, otypes=[np.int32])(np.array(actions, dtype=object))


def _action_id(names: tuple[str, ...], action: Any) -> int:
    if isinstance(action, str):
        require_choice("an action", action, names)
        return names.index(action)
    is_id = isinstance(action, int | np.integer) and not isinstance(action, bool)
    require(
        is_id and UNKNOWN <= action < len(names),
        f"an action is {action!r}; give one of {', '.join(names)}, its index, or -1 for unknown",
    )
    return action
