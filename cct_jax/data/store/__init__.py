"""The prepared store's format, and reading windows from it.

A clip is cut into blocks of 16 frames, and each block into two compressed records: its even
frames and its odd frames. A window then decodes little more than the frames it keeps.
"""

import functools
import itertools
import math
import os
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader
from jaxtyping import Float, Int, UInt8
from tensorflow_datasets.proto import tf_example_pb2

from cct_jax._support.errors import InputError, require
from cct_jax._support.files import digest, read_json
from cct_jax._support.wording import counted
from cct_jax.data.actions import action_problem, actions_into, steps_into
from cct_jax.data.clips import Batch, Starts, span
from cct_jax.data.latents import LatentTable
from cct_jax.data.placement import place_clips
from cct_jax.data.store.recording import Recording
from cct_jax.specs import ActionSpace, FrameSpec

FORMAT_VERSION = 1
BLOCK_FRAMES = 16
RECORDS_PER_SHARD = 2**16
INDEX_FILE = "clips.json"
ACTIONS_FILE = "actions.int8"  # one per frame; a window also needs those of the frames it skips


class DamagedStoreError(InputError):
    def __init__(self, folder: Path, cause: object) -> None:
        super().__init__(f"the prepared data in {folder} is damaged ({cause})")


def open_records(path: Path) -> ArrayRecordReader:
    return ArrayRecordReader(str(path), "readahead_buffer_size:0,max_parallelism:0")


class Store:
    """`retry` repeats a read that met damage, after a repair. Derived files go in `beside`."""

    def __init__(
        self,
        folder: Path,
        beside: Path | None = None,
        retry: Callable[[Callable[[], Any]], Any] = lambda read: read(),
    ) -> None:
        self.folder, self._beside, self._retry = folder, beside, retry
        self.latents: LatentTable | None = None  # Windows are read from it, if there is one.
        try:
            self._load(read_json(folder / INDEX_FILE))
        except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
            raise DamagedStoreError(folder, error) from error

    def _load(self, index: dict[str, Any]) -> None:
        self.frames = FrameSpec.of(index["resolution"], index.get("channels", 3))
        self.has_actions: bool = index["has_actions"]
        self.skipped: list[str] = index["skipped"]
        self.faults: list[str] = index.get("faults", [])
        self.lost_sides: list[str] = index.get("lost_sides", [])  # whose every clip was skipped
        self._action_problem: str = index.get("action_problem", "")
        self.recordings = [Recording(*row) for row in index["clips"]]
        self.actions = np.fromfile(self.folder / ACTIONS_FILE, np.int8)
        require(
            len(self.actions) == sum(recording.length for recording in self.recordings)
            and ("checksum" not in index or index["checksum"] == checksum(index, self.actions)),
            f"{ACTIONS_FILE} and {INDEX_FILE} are not as they were written",
        )
        self._shards = {
            split: [open_records(self.folder / name) for name in names]
            for split, names in index["shards"].items()
        }
        shards = itertools.chain(*self._shards.values())
        require(all(shard.ok() for shard in shards), "a file of frames is missing or cut short")

    @functools.cached_property
    def derived(self) -> Path:
        """A folder for what is computed from the frames, temporary if the cache is read-only."""
        if self._beside and os.access(self._beside, os.W_OK):
            return self._beside
        folder = tempfile.mkdtemp(prefix="cct-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

    def action_problem(self) -> str:
        extremes = np.array([self.actions.min(), self.actions.max()])
        return self._action_problem or action_problem(extremes, "this dataset")

    def blocks(self, clip: Recording) -> Iterator[UInt8[np.ndarray, "time height width channels"]]:
        """A whole stored clip, in order."""
        for block, first in enumerate(range(0, clip.length, BLOCK_FRAMES)):
            count = min(BLOCK_FRAMES, clip.length - first)
            video = np.empty((count, *self.frames), np.uint8)
            for parity in range(min(2, count)):
                number = clip.first_record + 2 * block + parity
                video[parity::2] = self.read_record(clip.split, number)
            yield video

    def read_record(
        self, split: str, number: int
    ) -> UInt8[np.ndarray, "time height width channels"]:
        try:
            record = self._read(split, number)
        except DamagedStoreError:
            record = self._retry(lambda: self._reopened()._read(split, number))
        (pixels,) = (
            tf_example_pb2.Example.FromString(record).features.feature["video"].bytes_list.value
        )
        return np.frombuffer(pixels, np.uint8).reshape(-1, *self.frames)

    def _read(self, split: str, number: int) -> bytes:
        shard, position = divmod(number, RECORDS_PER_SHARD)
        try:
            return self._shards[split][shard].read([position])[0]
        except (RuntimeError, IndexError) as error:
            raise DamagedStoreError(self.folder, error) from error

    def _reopened(self) -> "Store":
        fresh = Store(self.folder)
        require(
            [clip[:6] for clip in fresh.recordings] == [clip[:6] for clip in self.recordings],
            f"{self.folder} was prepared again while in use, and now holds other clips; run again",
        )
        self._shards = fresh._shards
        return self


def checksum(index: dict[str, Any], actions: Int[np.ndarray, " frames"]) -> str:
    """Of what ArrayRecord's own checksums do not cover."""
    return digest(
        [index["resolution"], index["has_actions"], index["clips"], zlib.crc32(actions.data)]
    )


class ActionTable(NamedTuple):
    """Actions of any space, in place of the store's own bytes."""

    space: ActionSpace
    rows: Float[np.ndarray, "frames parts"]  # for every frame of the store

    def into(self, first: int, kept: Int[np.ndarray, " time"], skip: int) -> np.ndarray:
        steps = steps_into(kept, skip)
        rows = self.rows[first + np.maximum(steps, 0)]
        return self.space.from_rows(np.where(steps[..., None] > 0, rows, np.nan))


class StoredClips:
    def __init__(
        self,
        store: Store,
        recordings: Sequence[Recording],
        memory_gb: float = 0,
        table: ActionTable | None = None,
    ) -> None:
        self.store, self.recordings, self.memory_gb, self.table = (
            store,
            recordings,
            memory_gb,
            table,
        )
        self.lengths = np.array([recording.length for recording in recordings], np.int64)
        fits = self.lengths.sum() * math.prod(store.frames) <= memory_gb * 1e9
        self._read_record = functools.cache(store.read_record) if fits else store.read_record
        self._window_offsets = functools.cache(self._count_windows)
        self._placed = functools.lru_cache(8)(self._place)

    def describe(self) -> str:
        if not self.recordings:
            return "no recordings"
        low, high, count = self.lengths.min(), self.lengths.max(), len(self.lengths)
        frames = f"{low:,}" if low == high else f"{low:,} to {high:,}"
        return f"{counted(count, 'recording')} of {frames} frames"

    def random_starts(self, rng: np.random.Generator, count: int, frames: int, skip: int) -> Starts:
        offsets = self._window_offsets(span(frames, skip))
        windows = rng.integers(offsets[-1], size=count)
        recordings = np.searchsorted(offsets, windows, side="right") - 1
        return np.stack([recordings, windows - offsets[recordings]], axis=1)

    def fixed_starts(self, frames: int, skip: int, count: int | None = None) -> Starts:
        """`count` clips, or as many as there is room for."""
        return self._placed(span(frames, skip), count).copy()

    def read(self, starts: Starts, frames: int, skip: int) -> Batch:
        latents = self.store.latents
        shape, dtype = (latents.shape, np.float16) if latents else (self.store.frames, np.uint8)
        video, actions = np.empty((len(starts), frames, *shape), dtype), []
        for row, (index, start) in enumerate(starts.tolist()):
            recording = self.recordings[index]
            actions.append(self._actions(recording, start + skip * np.arange(frames), skip))
            if latents:
                first = recording.first_action + recording.start + start
                video[row] = latents.read(range(first, first + frames * skip, skip))
                continue
            for record, rows, positions in _runs(recording.start + start, frames, skip):
                pixels = self._read_record(recording.split, recording.first_record + record)
                video[row, rows] = pixels[positions]
        return Batch(video, np.array(actions))

    def _actions(self, recording: Recording, kept: Int[np.ndarray, " time"], skip: int) -> Any:
        first = recording.first_action + recording.start
        if self.table:
            return self.table.into(first, kept, skip)
        return actions_into(self.store.actions[first:], kept, skip)

    def _place(self, source_frames: int, count: int | None) -> Starts:
        keys = [int(digest(recording.piece), 16) for recording in self.recordings]
        return place_clips(self.lengths, keys, source_frames, count)

    def _count_windows(self, source_frames: int) -> Int[np.ndarray, " edges"]:
        return np.cumsum(np.r_[0, np.maximum(self.lengths - source_frames + 1, 0)])


def _runs(first: int, frames: int, skip: int) -> Iterator[tuple[int, slice, slice]]:
    """Each record that a window needs, with the slices of the window and the record that match.

    A slice is one copy without the GIL, which the training loop needs for itself.
    """
    stride = 1 + skip % 2  # an odd skip alternates between a block's two records
    for row in range(stride):
        while row < frames:
            block, offset = divmod(first + row * skip, BLOCK_FRAMES)
            rows = range(row, frames, stride)[: len(range(offset, BLOCK_FRAMES, stride * skip))]
            positions = slice(
                offset // 2, (offset + (rows[-1] - row) * skip) // 2 + 1, stride * skip // 2
            )
            yield 2 * block + offset % 2, slice(row, rows[-1] + 1, stride), positions
            row = rows[-1] + stride
