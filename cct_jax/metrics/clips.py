"""Sets of clips, read one at a time, and the checks that make two sets comparable."""

import hashlib
import os
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8

from cct_jax.data.videos import (
    ARRAY_SUFFIXES,
    READ_ERRORS,
    as_uint8_video,
    find_clips,
    fit_square,
    read_clip,
)
from cct_jax.errors import require
from cct_jax.files import digest
from cct_jax.metrics.spool import Spool

MAX_SPOOL_BYTES = 2**30  # for one set, since the temporary folder may be in memory

Clip = UInt8[np.ndarray, "time height width 3"]


class Clips:
    """A folder, an array [clips, time, height, width, 3], a file of one, or a sequence of clips.

    Every clip is read once here, so that a bad one is refused before any extractor runs. Each
    metric reads them again, so those that are slow to read are kept decoded in a temporary file.
    """

    def __init__(
        self, source: Any, name: str, resolution: int | None = None, frames: int | None = None
    ) -> None:
        self.name, self._resolution, self._frames = name, resolution, frames
        self._items = _items(source, name)
        count = len(self._items)
        require(count > 1, f"{name} holds {count} clip(s); scores and intervals need at least 2")
        self.hashes: list[str] = []
        self._spool = Spool()
        ranges: dict[str, int] = {}
        for index in range(count):
            item = self._items[index]
            self._require_one_range(item, index, ranges)
            clip = self._decode(item, index)
            if index == 0:
                self.shape = clip.shape
                spooling = count * clip.nbytes <= MAX_SPOOL_BYTES
            require(
                clip.shape == self.shape,
                f"clips must all have one length and size, but {self.label(index)} has "
                f"{_describe(clip.shape)} and {self.label(0)} has {_describe(self.shape)}",
            )
            self.hashes.append(hashlib.sha256(np.ascontiguousarray(clip).data).hexdigest())
            if spooling and self._is_slow_to_read(item):
                self._spool.put(index, clip)
        self.digest = digest([self.shape, self.hashes])

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Clip:
        if index in self._spool:
            return self._spool.get(index, self.shape)
        return self._decode(self._items[index], index)

    def __iter__(self) -> Iterator[Clip]:
        return (self[index] for index in range(len(self)))

    @property
    def paths(self) -> list[Path]:
        """The clips' files, or nothing if they are not files."""
        is_files = isinstance(self._items, list) and isinstance(self._items[0], str | os.PathLike)
        return [Path(item) for item in self._items] if is_files else []

    def label(self, index: int) -> str:
        is_file = isinstance(self._items, list) and isinstance(self._items[index], os.PathLike)
        return str(self._items[index]) if is_file else f"{self.name} clip {index}"

    def _decode(self, item: Any, index: int) -> Clip:
        if isinstance(item, str | os.PathLike):
            return read_clip(Path(item), self._resolution, self._frames)
        clip = as_uint8_video(item, self.label(index))
        require(clip.ndim == 4, f"{self.label(index)} has shape {clip.shape}; it is several clips")
        clip = clip[: self._frames]
        if self._resolution:
            return np.stack([fit_square(frame, self._resolution) for frame in clip])
        return clip

    def _is_slow_to_read(self, item: Any) -> bool:
        if self._resolution:
            return True
        if isinstance(item, str | os.PathLike):
            return Path(item).suffix.lower() != ".npy"
        return not isinstance(self._items, list | tuple | np.ndarray)  # it may compute its clips

    def _require_one_range(self, item: Any, index: int, ranges: dict[str, int]) -> None:
        """A float clip's range is told from its values, so a bright one in -1..1 reads as 0..1.

        `ranges` holds the first clip in each range so far.
        """
        array = np.asarray(
            _stored_video(Path(item)) if isinstance(item, str | os.PathLike) else item
        )
        if array.dtype.kind == "f" and array.size:
            guess = "0..255" if array.max() > 8 else "-1..1" if array.min() < -0.25 else "0..1"
            ranges.setdefault(guess, index)
        found = " and ".join(f"{self.label(i)} looks like {guess}" for guess, i in ranges.items())
        require(len(ranges) < 2, f"the range of {self.name} is unclear: {found}; save it as uint8")


def require_comparable(clips: Clips, real: Clips) -> None:
    require(
        len(clips) == len(real),
        f"{clips.name} holds {len(clips)} clips and real holds {len(real)}; the counts must match",
    )
    require(
        clips.shape == real.shape,
        f"{clips.name} clips have {_describe(clips.shape)} and real clips have "
        f"{_describe(real.shape)}; they must match, and both must include any context frames",
    )


def require_paired(generated: Clips, real: Clips) -> None:
    """Clips pair up in order, so a name found in both folders must have the same place in both."""
    names = [[path.stem for path in clips.paths] for clips in (generated, real)]
    shared = set(names[0]) & set(names[1])
    for index, (one, other) in enumerate(zip(*names, strict=False)):
        require(
            one == other or not {one, other} & shared,
            f"clips pair up in order of name, which puts {generated.label(index)} with "
            f"{real.label(index)}; is a clip missing from one folder?",
        )


def overlap(reference: Clips, real: Clips) -> str:
    """Why `reference` would give too low a floor, or nothing if it shares no clip with `real`."""
    repeated = len(set(reference.hashes) & set(real.hashes))
    return f"reference repeats {repeated} of the real clips; it must not" if repeated else ""


def copied_frames(generated: Clips, real: Clips) -> int:
    """How many leading frames every pair shares exactly, unless the pairs are wholly the same."""
    require_comparable(generated, real)
    shared = length = real.shape[0]
    for one, other in zip(generated, real, strict=True):
        shared = next((i for i in range(shared) if not np.array_equal(one[i], other[i])), shared)
        if not shared:
            break
    return shared % length


def _items(source: Any, name: str) -> Sequence[Any] | np.ndarray:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        source = _stored_video(path) if path.is_file() else None
        if source is None:
            return find_clips(path)
    if hasattr(source, "__array__"):
        require(
            np.ndim(source) == 5,
            f"{name} has shape {tuple(np.shape(source))}; expected several clips, as "
            "[clips, time, height, width, 3]",
        )
        # The whole array shows its range best; a mapped file stays on disk.
        return source if isinstance(source, np.memmap) else as_uint8_video(source, name)
    require(
        hasattr(source, "__len__") and hasattr(source, "__getitem__"),
        f"{name} is a {type(source).__name__}; give a folder, an array or a sequence of clips",
    )
    return source


def _stored_video(path: Path) -> np.ndarray | None:
    """The one video array in a NumPy file, in the type it was saved with."""
    if path.suffix.lower() not in ARRAY_SUFFIXES:
        return None
    try:
        if not zipfile.is_zipfile(path):
            return np.lib.format.open_memmap(path, mode="r")
        with np.load(path) as arrays:
            videos = [array for array in arrays.values() if array.ndim > 3]
    except READ_ERRORS:
        return None  # `read_clip` says what is wrong
    return videos[0] if len(videos) == 1 else None


def _describe(shape: tuple[int, ...]) -> str:
    return f"{shape[0]} frames of {shape[2]}x{shape[1]}"
