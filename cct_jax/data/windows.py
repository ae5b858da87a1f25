"""Training batches that can be sought by step, and fixed evaluation clips."""

import bisect
import itertools
from collections.abc import Callable, Generator, Sequence

import numpy as np

from cct_jax._support.errors import InputError, require, require_range
from cct_jax._support.threads import map_ahead, usable_cores
from cct_jax.data.clips import Batch, Dataset, Starts, span
from cct_jax.data.config import DataConfig

__all__ = ["Batch", "count_held_out", "held_out_clips", "require_held_out", "train_batches"]

MAX_READERS = 4


def train_batches(
    dataset: Dataset,
    config: DataConfig,
    *,
    seed: int,
    batch_size: int,
    start_step: int = 0,
    shard: int = 0,
    num_shards: int = 1,
) -> Generator[Batch]:
    """This shard's rows of each step's global batch, which depends on (seed, step) alone."""

    def read(starts: Starts) -> Batch:
        return dataset.train.read(starts, config.window, config.frame_skip)

    return read_ahead(read, dataset, config, seed, batch_size, start_step, shard, num_shards)


def read_ahead[Result](
    read: Callable[[Starts], Result],
    dataset: Dataset,
    config: DataConfig,
    seed: int,
    batch_size: int,
    start_step: int,
    shard: int,
    num_shards: int,
) -> Generator[Result]:
    """`read` of this shard's windows at each step, on other threads."""
    require_range("seed", seed, 0)
    require_range("shard", shard, 0, num_shards - 1)
    require(
        batch_size > 0 and batch_size % num_shards == 0,
        f"train.batch_size ({batch_size}) must be a positive multiple of {num_shards} processes",
    )

    def read_step(step: int) -> Result:
        rng = np.random.default_rng([seed, step])
        starts = dataset.train.random_starts(rng, batch_size, config.window, config.frame_skip)
        return read(starts.reshape(num_shards, -1, 2)[shard])

    return map_ahead(read_step, itertools.count(start_step), min(usable_cores(), MAX_READERS))


def held_out_clips(
    dataset: Dataset, config: DataConfig, indices: Sequence[int], frames: int, among: int = 0
) -> Batch:
    """Some of a set of disjoint evaluation clips, which are drawn uniformly from all offsets.

    Clip i keeps its start unless it no longer fits, or the set's other clips need the room. So to
    read one set in several calls, give its size as `among`. By default it ends at the last index.
    """
    require(len(indices) and min(indices) >= 0, "held-out clips are numbered from 0")
    count = max(among, max(indices) + 1)
    require_held_out(dataset, config, count, frames)
    starts = dataset.held_out_starts(count, frames, config.frame_skip)
    return dataset.held_out.read(starts[list(indices)], frames, config.frame_skip)


def recordings_of(dataset: Dataset, config: DataConfig, among: int, frames: int) -> list[str]:
    """The recording that each of a set of `among` evaluation clips is cut from."""
    starts = dataset.held_out_starts(among, frames, config.frame_skip)
    return [place.recording for place in dataset.held_out_places(starts, frames, config.frame_skip)]


def count_held_out(dataset: Dataset, config: DataConfig, frames: int) -> int:
    require_range("the length of a held-out clip", frames, 1)
    return dataset.count_held_out(frames, config.frame_skip)


def require_held_out(dataset: Dataset, config: DataConfig, num_clips: int, frames: int) -> None:
    """Raises unless there are enough clips, naming each single change that would be enough."""
    available, skip = count_held_out(dataset, config, frames), config.frame_skip
    if available >= num_clips:
        return

    def too_few(frames: int, skip: int) -> bool:
        return dataset.count_held_out(frames, skip) < num_clips

    most_frames = bisect.bisect(range(1, frames), False, key=lambda n: too_few(n, skip))
    most_skip = bisect.bisect(range(1, skip), False, key=lambda n: too_few(frames, n))
    limits = {
        "rollout.num_clips": available,
        "rollout.horizon": most_frames - config.context,
        "data.frame_skip": most_skip,
    }
    fixes = " or ".join(f"{key} to {value:,}" for key, value in limits.items() if value > 0)
    advice = f"Lower {fixes or 'more than one of ' + ', '.join(limits)}, or hold out more footage"
    if not dataset.count_held_out(1, 1):
        advice = "Hold out footage that is not trained on, such as new clips in a test/ folder"
    cause = ""
    if dataset.left_out:
        cause = (
            f"{dataset.left_out:,} held-out frames are left out, because the model is trained on "
            "them or on a copy of them. "
        )
    raise InputError(
        f"the rollout needs {num_clips:,} held-out clips of {frames:,} frames "
        f"({span(frames, skip):,} source frames at data.frame_skip={skip}), but the held-out data "
        f"({dataset.held_out.describe()}) gives {available:,}. {cause}{advice}"
    )
