"""Reads NumPy files from several threads.

NumPy parses a header with `ast`, which on Python 3.11 raises SystemError if two threads use it.
"""

import io
import threading
from pathlib import Path

import numpy as np

_PARSING = threading.Lock()


def map_npy(path: Path) -> np.ndarray:
    with _PARSING:
        return np.lib.format.open_memmap(path, mode="r")


def read_member(arrays: np.lib.npyio.NpzFile, key: str) -> np.ndarray:
    """`arrays[key]`, decompressed outside the lock."""
    assert arrays.zip is not None
    name = f"{key}.npy"
    if name not in arrays.zip.namelist():  # absent, or not an array: no header is parsed
        return arrays[key]
    content = io.BytesIO(arrays.zip.read(name))
    with _PARSING:
        return np.lib.format.read_array(content)
