"""Reads the arrays of an HDF5 file as those of an npz are read."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Shaped

from cct_jax._support import extras
from cct_jax.data.video.array_files import ACTION_KEY, LazyArray

HDF5_SUFFIXES = {".h5", ".hdf5"}
# Not any numbered group: cam_0 and cam_1 show one episode, and so do cameras/0 and cameras/1.
_WORDS = "ep|episode|demo|traj|trajectory|rollout|run|trial|game|clip|seq|sequence"
_NAMED = re.compile(rf"((?:.+/)?(?:{_WORDS})[_ -]?\d+)/(.+)", re.IGNORECASE)
_NUMBERED = re.compile(r"((?:(?![^/]*(?:cam|view|sensor))[^/]+/)*?\d+)/(.+)", re.IGNORECASE)


class Hdf5Array(LazyArray):
    def load(self) -> np.ndarray:
        with _open(self.path) as file:
            return np.asarray(file[self.member][()])

    def blocks(self) -> Iterator[Shaped[np.ndarray, "frames height width channels"]]:
        (*clips, length), step = self.video_shape[:-3], self.block_frames
        with _open(self.path) as file:
            array = file[self.member]
            for clip in np.ndindex(*clips):
                for start in range(0, length, step):
                    block = array[(*clip, slice(start, start + step))]
                    yield block.reshape(-1, *self.video_shape[-3:])


def hdf5_arrays(path: Path) -> dict[str, LazyArray]:
    """By their paths in the file."""
    found: dict[str, LazyArray] = {}

    def note(name: str, item: Any) -> None:
        if getattr(item, "shape", None) is not None:
            found[name] = Hdf5Array(path, name, item.shape, item.dtype)

    with _open(path) as file:
        file.visititems(note)
    return found


def is_hdf5(path: Path) -> bool:
    return path.suffix.lower() in HDF5_SUFFIXES and path.is_file()


def episode_groups(arrays: dict[str, LazyArray], video_key: str) -> dict[str, dict[str, LazyArray]]:
    """The arrays under each group such as `data/demo_0`, unless the episode is the whole file."""
    groups: dict[str, dict[str, LazyArray]] = defaultdict(dict)
    for name, array in arrays.items():
        if found := _NAMED.fullmatch(name) or _NUMBERED.fullmatch(name):
            groups[found[1]][found[2]] = array
    has_frames = any(len(array.shape) >= 3 for own in groups.values() for array in own.values())
    is_whole = video_key in arrays or any(map(ACTION_KEY.match, arrays))
    return groups if has_frames and not is_whole else {}


def _open(path: Path) -> Any:
    return extras.need("h5py", "hdf5", path).File(path, "r")
