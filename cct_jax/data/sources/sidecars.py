"""Tells a folder's footage from the array files that go with it, such as its actions."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from cct_jax._support.errors import require
from cct_jax.data.video.array_files import ACTION_KEY, LazyArray, arrays_in, is_array_file
from cct_jax.data.video.hdf5_files import HDF5_SUFFIXES, hdf5_arrays, is_hdf5
from cct_jax.data.videos import READ_ERRORS

WORDS = ("actions", "action")
SUFFIXES = (".npy", ".npz", *sorted(HDF5_SUFFIXES))
_FOR_FRAMES = re.compile(r"(?<![a-z])(videos?|frames?|images?|obs|observations?|rgb)(?![a-z])")

Sidecars = dict[Path, str]  # each with the name that its array has, if it is an npy file


def with_sidecars(paths: Sequence[Path], camera: str) -> dict[Path, Sidecars]:
    """The paths that are footage, each with the files of arrays that belong to it."""
    arrays = {path: _headers(path) for path in paths if is_array_file(path) or is_hdf5(path)}
    own = {clip: _named_after(clip, arrays) for clip in paths}
    taken = {path for found in own.values() for path in found}
    others = {path for path, found in arrays.items() if found and not _videos(found)} - taken
    in_folder = defaultdict(list)
    for path in paths:
        if path not in taken:
            in_folder[path if path.is_dir() else path.parent].append(path)
    for inside in in_folder.values():
        # The other arrays of a folder with one episode, or one log of many, are its own.
        clips = [path for path in inside if path not in others]
        if len(clips) == 1 or _are_cameras(clips, own):
            extra = {path: path.stem for path in inside if path in others}
            own |= {clip: own[clip] | extra for clip in clips}
            taken |= extra.keys()
    found = {clip: own[clip] for clip in paths if clip not in taken}
    # Beside other footage, an HDF5 file may be anything, such as a model's weights.
    if any(not is_hdf5(clip) and clip not in others for clip in found):
        found = {clip: sidecars for clip, sidecars in found.items() if not is_hdf5(clip)}
    return _one_camera(found, camera)


def arrays_of(sidecars: Sidecars) -> dict[str, LazyArray]:
    return {key or name: a for path, name in sidecars.items() for key, a in arrays_at(path).items()}


def arrays_at(path: Path) -> dict[str, LazyArray]:
    return hdf5_arrays(path) if is_hdf5(path) else arrays_in(path)


def _headers(path: Path) -> dict[str, LazyArray]:
    """An HDF5 file is not opened here, since it may never be needed."""
    try:
        return {} if is_hdf5(path) else arrays_in(path)
    except READ_ERRORS:
        return {}  # Reading it will say what is wrong.


def _videos(arrays: dict[str, LazyArray]) -> list[LazyArray]:
    return [
        array
        for key, array in arrays.items()
        if (len(array.shape) > 3 or array.shape[2:] > (4,)) and not ACTION_KEY.match(key)
    ]


def _named_after(clip: Path, arrays: dict[Path, dict[str, LazyArray]]) -> Sidecars:
    """The closest of the files whose names tie them to `clip`."""
    if arrays.get(clip) and not _videos(arrays[clip]):
        return {}
    for place in _places(clip):
        for path in (Path(f"{place}{suffix}") for suffix in SUFFIXES):
            if path != clip and path in arrays and _holds_actions(path, clip, arrays):
                return {path: WORDS[0]}
    return {}


def _holds_actions(path: Path, clip: Path, arrays: dict[Path, dict[str, LazyArray]]) -> bool:
    if is_hdf5(path) or is_hdf5(clip):
        return clip not in arrays
    videos = _videos(arrays[path])
    if not videos or (clip not in arrays and any(map(ACTION_KEY.match, arrays[path]))):
        return True
    # The actions of several clips have three axes, as a grey video has.
    clips = [video.shape[0] for video in _videos(arrays.get(clip, {})) if len(video.shape) == 5]
    return len(videos[0].shape) == 3 and [videos[0].shape[0]] == clips


def _places(clip: Path) -> Iterator[Path]:
    stem, folder = clip.name if clip.is_dir() else clip.stem, clip.parent
    yield folder / stem
    for word in WORDS:
        yield from (folder / f"{stem}{sign}{word}" for sign in "_.-")
        yield from (folder / f"{word}_{stem}", folder / _FOR_FRAMES.sub(word, stem), clip / word)
        yield from (folder.parent / word / stem, folder / word / stem)
    for word in WORDS:  # Several cameras share these.
        yield from (folder / f"{stem.rpartition('_')[0]}_{word}", folder / word)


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
