"""Reads the tensors in other people's checkpoint files, without running anything from them.

A pickle names classes and functions to call. Here every name becomes an inert record of how it was
used, and only the records that describe arrays are interpreted. That needs no PyTorch, and covers
two cases that `torch.load(weights_only=True)` refuses: TorchScript archives, and checkpoints that
keep foreign objects beside their weights.
"""

import contextlib
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, ClassVar, Self

import ml_dtypes
import numpy as np
import safetensors.numpy

from cct_jax._support.errors import InputError, require

_LEGACY_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "torch.DoubleStorage": np.float64,
    "torch.FloatStorage": np.float32,
    "torch.HalfStorage": np.float16,
    "torch.BFloat16Storage": ml_dtypes.bfloat16,
    "torch.ComplexFloatStorage": np.complex64,
    "torch.LongStorage": np.int64,
    "torch.IntStorage": np.int32,
    "torch.ShortStorage": np.int16,
    "torch.CharStorage": np.int8,
    "torch.ByteStorage": np.uint8,
    "torch.BoolStorage": np.bool_,
}
Storages = Callable[[str], Any]  # a storage's key to its bytes


def read_tensors(path: Path | str, numbers: bool = False) -> dict[str, np.ndarray]:
    """Every array in a safetensors, PyTorch, TorchScript or NumPy pickle file, by dotted name.

    Other objects are passed over. With `numbers`, plain numbers such as `global_step` are included
    as arrays without axes. PyTorch tensors are read-only maps of the file, so size costs no memory.
    """
    path = Path(path)
    with reading(path):
        if path.suffix == ".safetensors":
            return safetensors.numpy.load_file(path)
        tensors = dict(_walk(*unpickle(path), "", numbers))
    require(tensors, f"{path} holds no dictionary of tensors")
    return tensors


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever a bad file raises into one message."""
    require(path.is_file(), f"{path} is not a file")
    try:
        yield
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(
            f"cannot read tensors from {path}: it is damaged, cut short, or not a safetensors, "
            f"PyTorch or NumPy pickle file ({type(error).__name__}: {error})"
        ) from error


def unpickle(path: Path) -> tuple[Any, Storages]:
    with path.open("rb") as file:
        read = _read_archive if file.peek(4)[:4] == b"PK\x03\x04" else _read_pickles
        return read(file, np.memmap(path, mode="r"))


class Inert:
    """Stands for any class or function that a pickle names, and for what calling it gives."""

    name: ClassVar[str] = ""
    args: tuple
    entries: dict
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> Self:
        record = super().__new__(cls)
        record.args, record.entries = args, {}
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def __call__(self, *_: Any) -> "Inert":
        return Inert()

    append = extend = add = __call__


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.item_sizes: dict[str, int] = {}

    def find_class(self, module: str, name: str) -> type:
        return type("Inert", (Inert,), {"name": f"{module}.{name}"})

    def persistent_load(self, storage: tuple) -> tuple[str, np.dtype]:
        _, kind, key, *_ = storage
        dtype = np.dtype(_STORAGE_TYPES.get(kind.name, np.uint8))
        self.item_sizes[key] = dtype.itemsize
        return key, dtype


def _read_archive(file: IO[bytes], data: np.ndarray) -> tuple[Any, Storages]:
    """`torch.save` since 1.6, and TorchScript: a zip of one pickle and a member per storage."""
    archive = zipfile.ZipFile(file)
    root = archive.namelist()[0].partition("/")[0]

    def storage(key: str) -> Any:
        member = archive.getinfo(f"{root}/data/{key}")
        if member.compress_type != zipfile.ZIP_STORED:
            return archive.read(member)
        name_and_extra = struct.unpack_from("<HH", data.data, member.header_offset + 26)
        start = member.header_offset + 30 + sum(name_and_extra)
        return data[start : start + member.file_size]

    return _Unpickler(archive.open(f"{root}/data.pkl")).load(), storage


def _read_pickles(file: IO[bytes], data: np.ndarray) -> tuple[Any, Storages]:
    """One plain pickle, or the older `torch.save`: five pickles and then the storages."""
    storages: dict[str, np.ndarray] = {}
    tree = _Unpickler(file).load()
    if tree == _LEGACY_TORCH_MAGIC:
        readers = [_Unpickler(file) for _ in range(4)]
        _version, _system, tree, keys = (reader.load() for reader in readers)
        end = file.tell()
        for key in keys:
            (count,) = struct.unpack_from("<q", data.data, end)
            start, end = end + 8, end + 8 + count * readers[2].item_sizes[key]
            storages[key] = data[start:end]
    return tree, storages.__getitem__


def _walk(node: Any, storages: Storages, name: str, numbers: bool) -> Iterator[tuple[str, Any]]:
    if isinstance(node, Inert):
        node = _interpret(node, storages)
    if isinstance(node, np.ndarray) or (numbers and isinstance(node, int | float)):
        yield name, np.asarray(node)
    elif isinstance(node, dict | list | tuple):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _walk(child, storages, f"{name}.{key}" if name else str(key), numbers)


def _interpret(record: Inert, storages: Storages) -> Any:
    """The array or the dictionary that a record describes."""
    module, _, function = record.name.rpartition(".")
    match module.partition(".")[0], function:
        case "torch", "_rebuild_tensor" | "_rebuild_tensor_v2":
            (key, dtype), offset, shape, strides, *_ = record.args
            strides = [stride * dtype.itemsize for stride in strides]
            return np.ndarray(shape, dtype, storages(key), offset * dtype.itemsize, strides)
        case "torch", "_rebuild_parameter" | "_rebuild_parameter_with_state":
            return _interpret(record.args[0], storages)
        case "numpy", "_reconstruct":
            _, shape, dtype, fortran, buffer = record.state
            return _numpy_array(buffer, dtype, shape, "F" if fortran else "C")
        case "numpy", "_frombuffer":
            return _numpy_array(*record.args[:4])
        case "__torch__", _:  # a TorchScript module, whose state is its attributes
            return record.state
        case "collections", "OrderedDict" if record.args:  # as Python 2 wrote it
            return dict(record.args[0])
    return record.entries


def _numpy_array(buffer: Any, dtype: Inert, shape: tuple, order: Any) -> np.ndarray | None:
    if dtype.args[0][0] not in "biufc":  # objects, text and structures are not tensors
        return None
    if isinstance(buffer, Inert):  # protocol 2 writes bytes as a call that encodes text
        buffer = buffer.args[0] if buffer.args else b""
    if isinstance(buffer, str):
        buffer = buffer.encode("latin1")
    stored = np.dtype(dtype.state[1] + dtype.args[0])
    array = np.frombuffer(buffer, stored).reshape(shape, order=order)
    return array.astype(stored.newbyteorder("="), copy=False)
