"""Prepares a source once, finds it in the cache afterwards, and makes it again if it is damaged."""

import dataclasses
import functools
import logging
import shutil
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import tensorflow_datasets as tfds

from cct_jax._support.errors import CctError, InputError, require
from cct_jax._support.files import cache_dir, digest
from cct_jax._support.lease import lease
from cct_jax._support.wording import counted
from cct_jax.data.clips import Dataset
from cct_jax.data.config import DataConfig
from cct_jax.data.store import FORMAT_VERSION, INDEX_FILE, DamagedStoreError, Store
from cct_jax.data.store.action_table import ActionSource, action_table
from cct_jax.data.store.builder import CctClips, Source, summarise
from cct_jax.data.store.progress import ChangedError
from cct_jax.data.store.splits import split_dataset
from cct_jax.specs import FrameSpec

log = logging.getLogger(__name__)

Stamp = Callable[[Path], str]  # changes when the clips may have; is given their place in the cache

STORE = Path(CctClips.name, str(CctClips.VERSION))
UNFINISHED = "unfinished"


def open_prepared(
    config: DataConfig,
    origin: str,
    stamp: Stamp,
    source: Source,
    actions: ActionSource | None = None,
    least_held_out: int = 0,
) -> Dataset:
    """`origin` says where the clips come from. `actions` are read only if a model takes them."""
    home = _home(config, origin)
    prepared = _Prepared(home, stamp(home), origin, stamp, source, config.frames)
    try:
        store = prepared.open()
    except DamagedStoreError:
        store = prepared.retry(prepared.open)
    for problems, what in [
        (store.skipped, f"skipped {counted(len(store.skipped), 'unreadable clip')}"),
        (store.faults, f"kept the whole stretches around {counted(len(store.faults), 'break')}"),
    ]:
        if problems:
            index = store.folder / INDEX_FILE
            log.warning("%s, all listed in %s%s", what, index, summarise(problems))
    tabulate = functools.partial(action_table, actions, config) if actions else None
    return dataclasses.replace(split_dataset(store, config, least_held_out), tabulate=tabulate)


def prepared_stamp(config: DataConfig, origin: str) -> str | None:
    """The stamp under which `origin` was last prepared, for use when it is out of reach."""
    stamps = (folder.parent.parent.name for folder in _home(config, origin).glob(f"*/{STORE}"))
    return next((stamp for stamp in stamps if stamp != UNFINISHED), None)


def _home(config: DataConfig, origin: str) -> Path:
    key = [FORMAT_VERSION, config.name, origin, config.resolution, config.max_clips]
    if config.held_out or config.pixel_range:
        key += [config.held_out, config.pixel_range]
    if config.channels != 3:
        key += [config.channels]
    return cache_dir("data") / f"{config.name.split('/')[0].split(':')[0]}-{digest(key)}"


@dataclass(frozen=True)
class _Prepared:
    home: Path
    name: str  # the stamp when the source was opened
    origin: str
    stamp: Stamp
    source: Source
    frames: FrameSpec

    @property
    def folder(self) -> Path:
        return self.home / self.name / STORE

    def open(self) -> Store:
        return Store(self.folder, self.home / self.name, self.retry)

    def retry[Result](self, read: Callable[[], Result]) -> Result:
        """`read()`, after preparing the store if no other process has done so by now."""
        self.home.mkdir(parents=True, exist_ok=True)
        with lease(self.home / "lease"):
            try:
                return read()
            except DamagedStoreError as damage:
                if self.folder.exists():
                    self._repair(damage)
                else:
                    log.info("preparing %s in %s", self.origin, self.folder)
                    self._build()
            return read()

    def _repair(self, damage: DamagedStoreError) -> None:
        log.warning("%s; preparing it again", damage)
        try:
            require(
                self.stamp(self.home) == self.name, f"{self.origin} has changed since it was opened"
            )
            self._build()
        except CctError as error:
            raise InputError(f"{damage}, and cannot be prepared again: {error}") from error

    def _build(self) -> None:
        """Nothing is deleted before its replacement is whole, as the source may be out of reach."""
        scratch = self._take_over()
        build = functools.partial(CctClips, self.source, self.frames, scratch)
        options = tfds.download.DownloadConfig(try_download_gcs=False)
        try:
            build().download_and_prepare(download_config=options)
        except ChangedError:
            log.warning("what an earlier attempt left does not fit the clips; starting again")
            shutil.rmtree(scratch)
            scratch.mkdir()
            build().download_and_prepare(download_config=options)
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        (scratch / STORE).rename(self.folder)
        for other in self.home.iterdir():
            if other.is_dir() and other.name != self.name:  # made from files that have changed
                shutil.rmtree(other, ignore_errors=True)

    def _take_over(self) -> Path:
        """An earlier attempt's folder, renamed in case its process has only been asleep."""
        scratch = self.home / UNFINISHED / f"{self.name}-{uuid.uuid4().hex[:8]}"
        for earlier in list(scratch.parent.glob("*")):
            if earlier.name.startswith(f"{self.name}-") and not scratch.exists():
                earlier.rename(scratch)
            else:
                shutil.rmtree(earlier, ignore_errors=True)
        scratch.mkdir(parents=True, exist_ok=True)
        return scratch
