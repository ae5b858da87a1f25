"""Decoded clips in a temporary file, which has no name and goes when its owner does."""

import contextlib
import functools
import math
import os
import tempfile
import weakref

import numpy as np
from jaxtyping import UInt8


class Spool:
    """The clips must all have one shape."""

    def __init__(self) -> None:
        self._offsets: dict[int, int] = {}

    def __contains__(self, index: int) -> bool:
        return index in self._offsets

    def put(self, index: int, clip: UInt8[np.ndarray, "time height width 3"]) -> None:
        """Keeps the clip if there is room: a full disk must not cost the scores."""
        offset = len(self._offsets) * clip.nbytes
        with contextlib.suppress(OSError):
            if os.pwrite(self._descriptor, clip.tobytes(), offset) == clip.nbytes:
                self._offsets[index] = offset

    def get(self, index: int, shape: tuple[int, ...]) -> UInt8[np.ndarray, "time height width 3"]:
        pixels = os.pread(self._descriptor, math.prod(shape), self._offsets[index])
        return np.frombuffer(pixels, np.uint8).reshape(shape)

    @functools.cached_property
    def _descriptor(self) -> int:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file.fileno()
