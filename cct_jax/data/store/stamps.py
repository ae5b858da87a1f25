"""A name for what a source's files hold, which reads a file again only if it may have changed."""

import os
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from cct_jax._support.files import digest, file_sha256
from cct_jax._support.threads import map_ahead, usable_cores
from cct_jax.data.store.derived import recall, remember

State = tuple[str, int, int, int]  # path, size, and the times of the last write and the last change


def file_states(paths: Iterable[Path]) -> list[State]:
    """No program can set the time of the last change, but chmod moves it just as a write does."""
    found = [(str(path), path.stat()) for path in paths if path.exists()]
    return [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in found]


def content_stamp(states: list[State], home: Path) -> str:
    """Changes when a file is added, removed or renamed, or its bytes change."""
    record = home / "hashes.json"
    known = _still_valid(record, states)
    if len(known) < len(states):
        home.mkdir(parents=True, exist_ok=True)
        if os.access(home, os.W_OK):
            with FileLock(home / "hashes.lock"):  # so that of several processes only one reads
                known = _completed(_still_valid(record, states), states)
                remember(record, {_key(state): value for state, value in known.items()})
        else:
            known = _completed(known, states)
    return digest([(state[0], known[state]) for state in states])


def _key(state: State) -> str:
    return " ".join(map(str, state))


def _still_valid(record: Path, states: list[State]) -> dict[State, str]:
    hashes = recall(record) or {}
    return {state: value for state in states if (value := hashes.get(_key(state)))}


def _completed(known: dict[State, str], states: list[State]) -> dict[State, str]:
    unknown = [state for state in states if state not in known]
    hashes = map_ahead(_hash, [state[0] for state in unknown], usable_cores())
    shown = tqdm(hashes, "checking", len(unknown), unit=" files", disable=None, delay=1)
    return known | dict(zip(unknown, shown, strict=True))


def _hash(name: str) -> str:
    try:
        return file_sha256(Path(name))[:24]
    except PermissionError:
        return "unreadable"  # Preparing will name the file.
