"""What a result depends on: settings by dotted name, and contents by checksum, but never a path.

A result records its key in full, and is found by that record and not by its name. A setting that
a record lacks is taken at its default. So a new setting orphans no result, and a changed default
returns no result that was made under the old one.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cct_jax._support import files
from cct_jax.config import SOURCES, RunConfig, as_flat, in_use
from cct_jax.workdir import records
from cct_jax.workdir.formats import Record

Key = dict[str, Any]

DEFAULTS = as_flat(RunConfig())
# These change the time or the memory that a result takes, and not the result.
_COSTS = ("data.memory_gb", "rollout.batch_size", "eval.batch_frames", "probe.chunk")


def settings_in(config: RunConfig, *prefixes: str, but: tuple[str, ...] = ()) -> Key:
    """The part of a key that the settings under `prefixes` give."""
    return {
        name: value
        for name, value in in_use(config).items()
        if name.startswith(prefixes) and name not in (*SOURCES, *_COSTS, *but)
    }


def identity(key: Key) -> str:
    """Equal for two keys that stand for the same result. It is for comparing, and never stored."""
    return files.digest({name: v for name, v in key.items() if not is_default(name, v)})


def is_default(name: str, value: Any) -> bool:
    plain = tuple(value) if isinstance(value, list) else value
    return name in DEFAULTS and DEFAULTS[name] == plain


def keyed(paths: Iterable[Path], kind: str) -> Iterator[tuple[str, Path, Record]]:
    """The records among `paths` that are whole and have a key, each after its identity."""
    for path in sorted(paths):
        record = records.read_if_whole(path, kind)
        if record and "key" in record:
            yield identity(record["key"]), path, record


def find(key: Key, paths: Iterable[Path], kind: str) -> dict[Path, Record]:
    wanted = identity(key)
    return {path: record for found, path, record in keyed(paths, kind) if found == wanted}
