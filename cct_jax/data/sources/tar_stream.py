"""Reads a tar that arrives in chunks, without joining it and without unpacking it."""

import io
import tarfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO, Any

from cct_jax._support.errors import InputError


class _ChunkFile(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._left = chunks, b""

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or next(self._chunks, b"")
        count = min(len(buffer), len(self._left))
        buffer[:count], self._left = self._left[:count], self._left[count:]
        return count


def tar_files(chunks: Iterator[bytes], advice: str) -> Iterator[tuple[PurePosixPath, bytes]]:
    """The name and content of each regular file. Names are labels, never paths to write to."""
    try:
        with tarfile.open(fileobj=_ChunkFile(chunks), mode="r|", bufsize=2**16) as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # it would keep every header
                if member.isfile() and (file := tar.extractfile(member)):
                    yield PurePosixPath(member.name), file.read()
            _require_end_marker(tar.fileobj)  # type: ignore[arg-type]
    except tarfile.TarError as error:
        raise InputError(f"the tar is damaged or incomplete ({error}); {advice}") from error


def _require_end_marker(stream: IO[bytes]) -> None:
    """tarfile takes a missing or garbled header for the end, which would drop clips silently."""
    rest = stream.read(tarfile.RECORDSIZE)
    if not rest:
        raise tarfile.ReadError("it stops before its end marker")
    while rest:
        if any(rest):
            raise tarfile.ReadError("a header is garbled")
        rest = stream.read(tarfile.RECORDSIZE)
