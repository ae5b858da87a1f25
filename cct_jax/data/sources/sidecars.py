"""Tells a folder's footage from the array files that go with it, such as its actions."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from cct_jax._support.errors import require
from cct_jax.data.video.array_files import ACTION_KEY, LazyArray, arrays_in, is_array_file
from cct_jax.data.video.hdf5_files import HDF5_SUFFIXES, hdf5_arrays, is_hdf5
from cct_jax.data.videos import READ_ERRORS

WORDS = ("actions", "action")
SUFFIXES = (".npy", ".npz", *sorted(HDF5_SUFFIXES))
_FOR_FRAMES = re.compile(r"(?<![a-z])(videos?|frames?|images?|obs|observations?|rgb)(?![a-z])")
MAX_FILES_AN_EPISODE = 64

Headers = Callable[[Path], dict[str, LazyArray]]
Sidecars = dict[Path, str]  # each with the name that its array has, if it is an npy file


def with_sidecars(paths: Sequence[Path], camera: str) -> dict[Path, Sidecars]:
    """The paths that are footage, each with the files of arrays that belong to it."""
    headers: Headers = functools.cache(_headers)  # Most files need not be opened.
    arrays = {str(path): path for path in paths if _holds_arrays(path)}
    own = {clip: _named_after(clip, arrays, headers) for clip in paths}
    taken = {path for found in own.values() for path in found}

    def is_footage(path: Path) -> bool:
        return not headers(path) or bool(_videos(headers(path)))

    in_folder = defaultdict(list)
    for path in paths:
        if path not in taken:
            in_folder[path if path.is_dir() else path.parent].append(path)
    for inside in in_folder.values():
        # The other arrays of a folder with one episode, or one log of many, are its own.
        clips = list(filter(is_footage, inside)) if 1 < len(inside) <= MAX_FILES_AN_EPISODE else []
        if len(clips) == 1 or _are_cameras(clips, own):
            extra = {path: path.stem for path in inside if path not in clips}
            own |= {clip: own[clip] | extra for clip in clips}
            taken |= extra.keys()
    found = {clip: own[clip] for clip in paths if clip not in taken}
    # Beside other footage, an HDF5 file may be anything, such as a model's weights.
    if any(not is_hdf5(clip) and is_footage(clip) for clip in found):
        found = {clip: sidecars for clip, sidecars in found.items() if not is_hdf5(clip)}
    return _one_camera(found, camera)


def arrays_of(sidecars: Sidecars) -> dict[str, LazyArray]:
    return {key or name: a for path, name in sidecars.items() for key, a in arrays_at(path).items()}


def arrays_at(path: Path) -> dict[str, LazyArray]:
    return hdf5_arrays(path) if is_hdf5(path) else arrays_in(path)


def _holds_arrays(path: Path) -> bool:
    return is_array_file(path) or is_hdf5(path)


def _headers(path: Path) -> dict[str, LazyArray]:
    """An HDF5 file is not opened here, since it may never be needed."""
    try:
        return arrays_in(path) if is_array_file(path) else {}
    except READ_ERRORS:
        return {}  # Reading it will say what is wrong.


def _videos(arrays: dict[str, LazyArray]) -> list[LazyArray]:
    return [
        array
        for key, array in arrays.items()
        if (len(array.shape) > 3 or array.shape[2:] > (4,)) and not ACTION_KEY.match(key)
    ]


def _named_after(clip: Path, arrays: dict[str, Path], headers: Headers) -> Sidecars:
    """The closest of the files whose names tie them to `clip`."""
    for place in _places(clip):
        for suffix in SUFFIXES:
            path = arrays.get(place + suffix)
            if path and path != clip and _holds_actions(path, clip, headers):
                return {path: WORDS[0]}
    return {}


def _holds_actions(path: Path, clip: Path, headers: Headers) -> bool:
    is_plain_video = not _holds_arrays(clip)
    if is_hdf5(path) or is_hdf5(clip):
        return is_plain_video
    videos, of_clip = _videos(headers(path)), _videos(headers(clip))
    if headers(clip) and not of_clip:
        return False
    if not videos or (is_plain_video and any(map(ACTION_KEY.match, headers(path)))):
        return True
    # The actions of several clips have three axes, as a grey video has.
    counts = [video.shape[0] for video in of_clip if len(video.shape) == 5]
    return len(videos[0].shape) == 3 and [videos[0].shape[0]] == counts


def _places(clip: Path) -> Iterator[str]:
    """Paths without a suffix. They are text, since a folder may have 100,000 clips."""
    stem, folder = clip.name if clip.is_dir() else clip.stem, str(clip.parent)
    above = folder.rpartition("/")[0]
    yield f"{folder}/{stem}"
    for word in WORDS:
        names = [f"{stem}{sign}{word}" for sign in "_.-"]
        names += [f"{word}_{stem}", _FOR_FRAMES.sub(word, stem), f"{stem}/{word}", f"{word}/{stem}"]
        yield from (f"{folder}/{name}" for name in names)
        yield f"{above}/{word}/{stem}"
    for word in WORDS:  # Several cameras share these.
        yield from (f"{folder}/{stem.rpartition('_')[0]}_{word}", f"{folder}/{word}")


def _are_cameras(clips: list[Path], own: dict[Path, Sidecars]) -> bool:
    return all(own[clip] and own[clip] == own[clips[0]] for clip in clips) and bool(clips)


def _one_camera(found: dict[Path, Sidecars], camera: str) -> dict[Path, Sidecars]:
    """Clips that share their actions are cameras, if their names recur with other actions."""
    sharing = defaultdict(list)
    for clip, sidecars in found.items():
        sharing[next(iter(sidecars), clip)].append(clip)
    groups = [_by_camera(group) for group in sharing.values() if len(group) > 1]
    counts = Counter(tuple(group) for group in groups)
    for group in groups:
        if counts[tuple(group)] == 1 and camera not in group:
            found |= {clip: {} for clip in group.values()}
            continue
        require(
            camera in group,
            f"{', '.join(map(str, group.values()))} show one episode; set data.video_key to one "
            f"of {', '.join(group)}",
        )
        for name, clip in group.items():
            if name != camera:
                del found[clip]
    return found


def _by_camera(clips: list[Path]) -> dict[str, Path]:
    """`ep0_front` and `ep0_top` are `front` and `top`."""
    is_prefixed = len({clip.stem.rpartition("_")[0] for clip in clips}) == 1
    return {clip.stem.rpartition("_")[2] if is_prefixed else clip.stem: clip for clip in clips}
