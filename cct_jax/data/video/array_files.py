"""Reads NumPy files a block of frames at a time, from any number of threads."""

import contextlib
import io
import math
import threading
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import numpy as np
from jaxtyping import Shaped

from cct_jax._support.errors import require
from cct_jax.data.video import pixels
from cct_jax.data.video.pixels import Break, Picture, PixelRange

ARRAY_SUFFIXES = {".npz", ".npy"}
VIDEO_KEYS = ("video", "frames")
BLOCK_BYTES = 2**22

# NumPy parses a header with `ast`, which on Python 3.11 raises SystemError if two threads use it.
_PARSING = threading.Lock()


@dataclass(frozen=True)
class StoredArray:
    """An array of which only the header has been read."""

    path: Path
    member: str | None  # its file within an npz
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype
    offset: int

    @property
    def video_shape(self) -> tuple[int, ...]:
        return pixels.video_shape(self.shape, self.dtype, str(self.path))

    def load(self) -> np.ndarray:
        """The whole array. That of an npy file stays on disk."""
        require(not self.dtype.hasobject, f"{self.path} holds Python objects, not pixels")
        order: Literal["C", "F"] = "F" if self.is_fortran else "C"
        if self.member is None:
            return np.memmap(self.path, self.dtype, "r", self.offset, self.shape, order)
        with _open(self.path, self.member) as file:
            values = np.frombuffer(file.read(), self.dtype, offset=self.offset)
        return values.reshape(self.shape, order=order)

    def blocks(self) -> Iterator[Shaped[np.ndarray, "frames height width channels"]]:
        """Every frame in order, as stored."""
        shape = self.video_shape
        count, frame_bytes = math.prod(shape[:-3]), math.prod(shape[-3:]) * self.dtype.itemsize
        step = max(1, BLOCK_BYTES // frame_bytes)
        if self.is_fortran:  # Each frame is spread over the whole file.
            frames = self.load().reshape(count, *shape[-3:])
            yield from (frames[start : start + step] for start in range(0, count, step))
            return
        with _open(self.path, self.member) as file:
            file.read(self.offset)
            for start in range(0, count, step):
                size = min(step, count - start) * frame_bytes
                block = file.read(size)
                require(len(block) == size, f"{self.path} is cut short")
                yield np.frombuffer(block, self.dtype).reshape(-1, *shape[-3:])

    def extent(self) -> PixelRange:
        lows, highs = zip(*(pixels.extent(b, str(self.path)) for b in self.blocks()), strict=True)
        return PixelRange(min(lows), max(highs))


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in ARRAY_SUFFIXES and not path.is_dir()


def stored_video(path: Path) -> StoredArray:
    """The array of an npy file, or the video among those of an npz."""
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
    if not is_archive:
        return _header(path, None)
    with zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    named = [key for key in VIDEO_KEYS if key in keys]
    arrays = [_header(path, f"{key}.npy") for key in named or keys]
    videos = arrays if named else [array for array in arrays if len(array.shape) >= 3]
    require(len(videos) == 1, f"{path} holds the arrays {keys}; it needs one video, named 'video'")
    return videos[0]


def array_frames(path: Path, pixel_range: PixelRange | None) -> Iterator[Picture | Break]:
    array, name = stored_video(path), str(path)
    *clips, length = array.video_shape[:-3]
    if pixel_range is None and pixels.is_float(array.dtype):
        pixel_range = pixels.decide_range({name: array.extent()}, name)
    several = f"{path} has shape {array.shape}, which is several clips; save one clip per file"
    blocks = (pixels.as_uint8_video(block, name, pixel_range) for block in array.blocks())
    for index, frame in enumerate(frame for block in blocks for frame in block):
        if index % length == 0 and math.prod(clips) > 1:
            yield Break(several, is_fault=False)
        yield Picture(frame)


def read_member(arrays: np.lib.npyio.NpzFile, key: str) -> np.ndarray:
    """`arrays[key]`, decompressed outside the lock."""
    assert arrays.zip is not None
    name = f"{key}.npy"
    if name not in arrays.zip.namelist():  # It is absent or no array, so no header is parsed.
        return arrays[key]
    content = io.BytesIO(arrays.zip.read(name))
    with _PARSING:
        return np.lib.format.read_array(content)


@contextlib.contextmanager
def _open(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    if member is None:
        with path.open("rb") as file:
            yield file
    else:
        with zipfile.ZipFile(path) as archive:
            require(not archive.getinfo(member).flag_bits & 1, f"{path} is encrypted or corrupt")
            with archive.open(member) as packed:
                yield packed


def _header(path: Path, member: str | None) -> StoredArray:
    npy = np.lib.format
    with _open(path, member) as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        parse = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        with _PARSING:
            return StoredArray(path, member, *parse(file), file.tell())
