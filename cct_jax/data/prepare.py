"""Prepares a source once, and finds it in the cache afterwards."""

import logging
import shutil
from collections.abc import Iterable
from pathlib import Path

import tensorflow_datasets as tfds
from filelock import FileLock

from cct_jax.data.builder import CctClips, Source, summarise
from cct_jax.data.clips import Dataset
from cct_jax.data.config import DataConfig
from cct_jax.data.splits import split_dataset
from cct_jax.data.store import FORMAT_VERSION, INDEX_FILE, Store
from cct_jax.files import cache_dir, digest

log = logging.getLogger(__name__)


def open_prepared(config: DataConfig, origin: str, stamp: str, source: Source) -> Dataset:
    """`origin` says where the clips come from, and `stamp` changes when they may have."""
    home = _home(config, origin)
    folder = home / stamp / CctClips.name / str(CctClips.VERSION)
    if not folder.exists():  # TFDS gives the folder this name only once it is complete
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / "lock"):
            if not folder.exists():
                log.info("preparing %s in %s", origin, folder)
                _build(source, config.resolution, home / stamp)
    store = Store(folder)
    if store.skipped:
        log.warning(
            "skipped %d unreadable clip(s), all listed in %s%s",
            *(len(store.skipped), folder / INDEX_FILE, summarise(store.skipped)),
        )
    return split_dataset(store, config)


def prepared_stamp(config: DataConfig, origin: str) -> str | None:
    """The stamp under which `origin` was last prepared, for use when it is out of reach."""
    found = _home(config, origin).glob(f"*/{CctClips.name}/{CctClips.VERSION}")
    return next((folder.parent.parent.name for folder in found), None)


def stamp_files(paths: Iterable[Path]) -> str:
    """Changes when a file is added, removed, renamed or written to."""
    states = [(str(path), path.stat()) for path in paths if path.exists()]
    return digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in states])


def _home(config: DataConfig, origin: str) -> Path:
    key = digest([FORMAT_VERSION, config.name, origin, config.resolution, config.max_clips])
    return cache_dir("data") / f"{config.name.split('/')[0].split(':')[0]}-{key}"


def _build(source: Source, resolution: int, data_dir: Path) -> None:
    shutil.rmtree(data_dir, ignore_errors=True)  # what a killed attempt left
    data_dir.mkdir()
    options = tfds.download.DownloadConfig(try_download_gcs=False)
    CctClips(source, resolution, data_dir).download_and_prepare(download_config=options)
    for other in data_dir.parent.iterdir():
        if other.is_dir() and other != data_dir:  # made from files that have since changed
            shutil.rmtree(other, ignore_errors=True)
