"""Sets of clips, read one at a time."""

import copy
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cct_jax._support.errors import require
from cct_jax._support.files import digest
from cct_jax._support.wording import counted
from cct_jax.data import videos
from cct_jax.data.video import pixels
from cct_jax.data.video.array_files import is_array_file, stored_video
from cct_jax.data.video.clip_files import Survey, survey
from cct_jax.data.video.pixels import Clip
from cct_jax.metrics.spool import Spool

MAX_SPOOL_BYTES = 2**30  # for one set, since the temporary folder may be in memory


class ClipSet:
    """A folder, an array [clips, time, height, width, 3], a file of one, or a sequence of clips.

    Every clip is read once here, so that a bad one is refused before any extractor runs. Each
    metric reads them again, so those that are slow to read are kept decoded in a temporary file.
    """

    def __init__(
        self,
        source: Any,
        name: str,
        resolution: int | None = None,
        frames: int | None = None,
        pixel_range: Any = None,
    ) -> None:
        self.name, self._resolution, self._frames = name, resolution, frames
        self._items, self.survey = _items(source, name)
        self._root = Path(source).expanduser() if self.survey.clips else None
        self._range_flag = f"--{name}-range"
        self._knows_range = pixel_range is not None
        self.pixel_range = (
            pixels.parse_range(pixel_range, self._range_flag) if self._knows_range else None
        )
        count = len(self._items)
        require(
            count > 1,
            f"{name} holds {counted(count, 'clip')}; scores and intervals need at least 2"
            + (f" ({self.survey.note()})" if self.survey.passed_over else ""),
        )
        self._order = list(range(count))
        self._hashes: list[str] = []
        self._rates: list[float | None] = []
        self._spool = Spool()
        for index in range(count):
            item = self._items[index]
            clip = self._decode(item, index)
            if index == 0:
                self.shape = clip.shape
                spooling = count * clip.nbytes <= MAX_SPOOL_BYTES
            require(
                clip.shape == self.shape,
                f"clips must all have one length and size, but {self.label(index)} has "
                f"{describe(clip.shape)} and {self.label(0)} has {describe(self.shape)}; "
                "--frames and --resolution cut them to one",
            )
            self._hashes.append(hashlib.sha256(np.ascontiguousarray(clip).data).hexdigest())
            self._rates.append(videos.frame_rate(Path(item)) if _is_path(item) else None)
            if spooling and self._is_slow_to_read(item):
                self._spool.put(index, clip)

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> Clip:
        index = self._order[index]
        if index in self._spool:
            return self._spool.get(index, self.shape)
        return self._decode(self._items[index], index)

    def __iter__(self) -> Iterator[Clip]:
        return (self[index] for index in range(len(self)))

    def take(self, indices: Sequence[int]) -> "ClipSet":
        """Some of the clips, or all in another order."""
        taken = copy.copy(self)
        taken._order = [self._order[index] for index in indices]
        return taken

    @property
    def hashes(self) -> list[str]:
        return [self._hashes[index] for index in self._order]

    @property
    def digest(self) -> str:
        return digest([self.shape, self.hashes])

    @property
    def rates(self) -> list[float | None]:
        """Each clip's frames a second, if its form has a rate."""
        return [self._rates[index] for index in self._order]

    @property
    def names(self) -> list[str]:
        """Each clip's path in its folder, less the extension. Other sets have no names."""
        if self._root is None:
            return []
        paths = (self.survey.clips[index] for index in self._order)
        stems = (path if path.is_dir() else path.with_suffix("") for path in paths)
        return [stem.relative_to(self._root).as_posix() for stem in stems]

    def label(self, index: int) -> str:
        return self._label(self._order[index])

    def _label(self, index: int) -> str:
        is_file = isinstance(self._items, list) and _is_path(self._items[index])
        return str(self._items[index]) if is_file else f"{self.name} clip {index}"

    def _decode(self, item: Any, index: int) -> Clip:
        if _is_path(item):
            if is_array_file(Path(item)):
                self._decide_range()
            return videos.read_clip(Path(item), self._resolution, self._frames, self.pixel_range)
        array = np.asarray(item)
        if pixels.is_float(array.dtype):
            self._decide_range()
        clip = pixels.as_uint8_video(array, self._label(index), self.pixel_range)
        require(clip.ndim == 4, f"{self._label(index)} has shape {clip.shape}; it is several clips")
        clip = clip[: self._frames]
        if self._resolution:
            return np.stack([pixels.fit_frame(frame, self._resolution) for frame in clip])
        return clip

    def _decide_range(self) -> None:
        """This waits for a clip that may hold floats, so that computed bytes are read only once."""
        if not self._knows_range:
            found = {self._label(i): self._float_extent(i) for i in range(len(self._items))}
            extents = {label: extent for label, extent in found.items() if extent}
            self.pixel_range = pixels.decide_range(extents, self.name, self._range_flag)
            self._knows_range = True

    def _float_extent(self, index: int) -> pixels.PixelRange | None:
        item, label = self._items[index], self._label(index)
        if _is_path(item):
            return videos.float_extent(Path(item))
        array = np.asarray(item)
        shape = pixels.video_shape(array.shape, array.dtype, label)
        return pixels.extent(array.reshape(shape), label) if pixels.is_float(array.dtype) else None

    def _is_slow_to_read(self, item: Any) -> bool:
        if self._resolution or self.pixel_range:
            return True
        if _is_path(item):
            return Path(item).suffix.lower() != ".npy"
        return not isinstance(self._items, list | tuple | np.ndarray)  # It may compute its clips.


def describe(shape: tuple[int, ...]) -> str:
    return f"{shape[0]} frames of {shape[2]}x{shape[1]}"


def _is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def _items(source: Any, name: str) -> tuple[Sequence[Any] | np.ndarray, Survey]:
    if _is_path(source):
        path = Path(source).expanduser()
        if not is_array_file(path):
            found = survey(path)
            return found.clips, found
        with videos.reading(path):
            source = stored_video(path).load()
    if hasattr(source, "__array__"):
        source = np.asarray(source)
        pixels.video_shape(source.shape, source.dtype, name)
        require(
            source.ndim == 5,
            f"{name} has shape {source.shape}; expected several clips, as "
            "[clips, time, height, width, 3]",
        )
    require(
        hasattr(source, "__len__") and hasattr(source, "__getitem__"),
        f"{name} is a {type(source).__name__}; give a folder, an array or a sequence of clips",
    )
    return source, Survey([], [])
