"""The TFDS builder that writes DMLab, Minecraft and any other source of clips to the store."""

import contextlib
import math
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from tqdm import tqdm

from cct_jax._support.errors import InputError, require
from cct_jax._support.files import write_json
from cct_jax._support.threads import map_ahead, usable_cores
from cct_jax.data import store
from cct_jax.data.store.encoding import Encoded, SourceClip, encode
from cct_jax.data.store.recording import Recording
from cct_jax.specs import FrameSpec

SPOOL_BYTES = 2**24  # a longer clip waits for the writer on disk
DISK_RESERVE = 2**28


Source = Callable[[Path], Generator[SourceClip, None, None]]  # is given a scratch folder


class _Skipped(NamedTuple):
    split: str
    cause: str


class CctClips(tfds.core.dataset_builder.FileReaderBuilder):
    """Writes its own shards: TFDS's generator path would read the source once for each split,
    and either reorder the records or sort a whole split in memory."""

    VERSION = tfds.core.Version(f"{store.FORMAT_VERSION}.0.0")

    def __init__(self, source: Source, frames: FrameSpec, data_dir: Path) -> None:
        self._source, self._frames = source, frames
        super().__init__(data_dir=data_dir, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        shape = (None, *self._frames)
        features = {
            "clip": tfds.features.Text(),
            "frame": tfds.features.Tensor(shape=(None,), dtype=np.int64),
            "action": tfds.features.Tensor(shape=(None,), dtype=np.int64),
            "video": tfds.features.Tensor(shape=shape, dtype=np.uint8, encoding="bytes"),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description="Runs of up to 8 frames of a clip, with their frame numbers and actions.",
            features=tfds.features.FeaturesDict(features),
            disable_shuffling=True,
        )

    def _download_and_prepare(self, dl_manager: Any, download_config: Any = None) -> None:
        folder = Path(self.data_dir)
        writers = {split: _ShardWriter(folder, split) for split in ("train", "test")}
        recordings, skipped, faults, has_actions, problem = [], [], [], False, ""
        lost_sides = set()
        with contextlib.ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
            actions = stack.enter_context((folder / store.ACTIONS_FILE).open("wb"))
            clips = stack.enter_context(contextlib.closing(self._source(scratch)))
            results = map_ahead(lambda clip: self._try_encode(clip, scratch), clips, usable_cores())
            stack.callback(results.close)
            for result in tqdm(results, "preparing", unit=" clips", disable=None):
                if isinstance(result, _Skipped):
                    skipped.append(result.cause)
                    lost_sides.add(result.split)
                    continue
                require_free_disk(folder, len(result.actions) * math.prod(self._frames))
                clip, writer = result.clip, writers[result.clip.split]
                place = (result.digest, writer.count, actions.tell(), len(result.actions))
                whole = Recording(clip.name, clip.split, *place)
                recordings.append(whole._replace(breaks=result.breaks, is_episode=clip.is_episode))
                actions.write(result.actions.tobytes())
                writer.write(result.records)
                has_actions |= clip.actions is not None
                problem = problem or result.action_problem
                faults += result.faults
        require(recordings, f"no readable clip was found{summarise(skipped)}")

        splits = [writer.finish(self.name) for writer in writers.values() if writer.count]
        self.info.set_splits(tfds.core.SplitDict(splits))
        index = {
            "format_version": store.FORMAT_VERSION,
            "resolution": self._frames.resolution,
            "channels": self._frames.channels,
            "has_actions": has_actions,
            "shards": {split.name: split.filenames for split in splits},
            "action_problem": problem,
            "skipped": skipped,
            "lost_sides": sorted(side for side in lost_sides if not writers[side].count),
            "faults": faults,
            "clips": recordings,
        }
        index["checksum"] = store.checksum(index, np.fromfile(folder / store.ACTIONS_FILE, np.int8))
        write_json(folder / store.INDEX_FILE, index)

    def _log_download_bytes(self) -> None:
        """TFDS would print a download of unknown size to standard output, even for a folder."""

    _log_download_done = _log_download_bytes

    def _try_encode(self, clip: SourceClip, scratch: Path) -> Encoded | _Skipped:
        spool = tempfile.SpooledTemporaryFile(SPOOL_BYTES, dir=str(scratch))  # noqa: SIM115
        try:
            return encode(clip, self._frames, spool)
        except InputError as error:
            spool.close()
            return _Skipped(clip.split, str(error))


class _ShardWriter:
    def __init__(self, folder: Path, split: str) -> None:
        self.folder, self.split, self.count = folder, split, 0
        self._paths: list[Path] = []
        self._file: Any = None

    def write(self, records: Iterable[bytes]) -> None:
        for record in records:
            if self.count % store.RECORDS_PER_SHARD == 0:
                if self._file is not None:
                    self._file.close()
                self._paths.append(self.folder / f"{self.split}-{len(self._paths)}")
                self._file = ArrayRecordWriter(str(self._paths[-1]), "group_size:1,zstd:3")
            self._file.write(record)
            self.count += 1

    def finish(self, dataset_name: str) -> tfds.core.SplitInfo:
        self._file.close()
        starts = range(0, self.count, store.RECORDS_PER_SHARD)
        info = tfds.core.SplitInfo(
            name=self.split,
            shard_lengths=[min(store.RECORDS_PER_SHARD, self.count - start) for start in starts],
            num_bytes=sum(path.stat().st_size for path in self._paths),
            filename_template=tfds.core.ShardedFileTemplate(
                data_dir=self.folder,
                dataset_name=dataset_name,
                split=self.split,
                filetype_suffix="array_record",
            ),
        )
        for path, name in zip(self._paths, info.filenames, strict=True):
            path.rename(self.folder / name)
        return info


def require_free_disk(folder: Path, needed: float, advice: str = "") -> None:
    free = shutil.disk_usage(folder).free
    require(
        free >= needed + DISK_RESERVE,
        f"preparing needs {(needed + DISK_RESERVE) / 1e9:,.1f} GB more, but the disk of {folder} "
        f"has {free / 1e9:,.1f} GB free; set CCT_CACHE_DIR to a larger disk{advice}",
    )


def summarise(problems: list[str], most: int = 10) -> str:
    """The end of a sentence, listing the first problems one to a line."""
    rest = [f"and {len(problems) - most:,} more"] * (len(problems) > most)
    return ":" * bool(problems) + "".join(f"\n  {line}" for line in problems[:most] + rest)
