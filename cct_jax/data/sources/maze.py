"""The built-in dataset: first-person walks through endless random mazes, drawn on demand."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt8

from cct_jax._support.errors import require
from cct_jax._support.files import digest
from cct_jax.data.actions import actions_into
from cct_jax.data.clips import Batch, Dataset, Starts, span
from cct_jax.data.config import ACTION_SETTINGS, DataConfig
from cct_jax.data.copies.seen import Seen
from cct_jax.data.sources.maze_render import render
from cct_jax.data.sources.maze_walk import episodes
from cct_jax.data.video.pixels import centre
from cct_jax.specs import FrameSpec

VERSION = 1  # raise it whenever the same seed would give other frames
EPISODE_FRAMES = 300  # training windows come from episodes as long as DMLab's
MAX_FRAMES = 20_000
PARTS_ON_DEVICE = 8  # so that long clips take no more device memory than short ones
HELD_OUT_SEEDS = range(100_000)
TRAIN_SEEDS = range(HELD_OUT_SEEDS.stop, 2**62)

Part = UInt8[Array, "frames height width channels"]


@dataclass(frozen=True)
class MazeClips:
    seeds: range
    spec: FrameSpec
    pauses: float = 0.0

    def describe(self) -> str:
        return f"{len(self.seeds):,} mazes of up to {MAX_FRAMES:,} frames"

    def random_starts(self, rng: np.random.Generator, count: int, frames: int, skip: int) -> Starts:
        last_start = max(EPISODE_FRAMES - span(frames, skip), EPISODE_FRAMES // 2)
        return rng.integers([len(self.seeds), last_start + 1], size=(count, 2))

    def fixed_starts(self, frames: int, skip: int) -> Starts:
        """One clip to a maze, from any frame of an episode. A walk goes on, so all of them fit."""
        count = len(HELD_OUT_SEEDS) if frames <= MAX_FRAMES else 0
        firsts = np.random.PCG64(0).random_raw(count) % EPISODE_FRAMES
        return np.stack([np.arange(count), firsts.astype(np.int64)], axis=1)

    def read(self, starts: Starts, frames: int, skip: int) -> Batch:
        parts, actions = self._draw(starts, frames, skip)
        fetched = []
        while group := list(itertools.islice(parts, PARTS_ON_DEVICE)):
            fetched += jax.device_get(group)
        return Batch(_clips(np.concatenate(fetched), (len(starts), frames)), actions)

    def read_on_device(
        self, starts: Starts, frames: int, skip: int, leading: tuple[int, ...]
    ) -> tuple[
        UInt8[Array, "*leading time height width channels"], Int[np.ndarray, "batch time skip"]
    ]:
        parts, actions = self._draw(starts, frames, skip)
        return _joined(list(parts), (*leading, frames)), actions

    def _draw(
        self, starts: Starts, frames: int, skip: int
    ) -> tuple[Iterator[Part], Int[np.ndarray, "batch time skip"]]:
        """The frames in parts that are drawn as they are asked for. The last part is padded."""
        kept = starts[:, 1:] + skip * np.arange(frames)
        seeds = [self.seeds[index] for index in starts[:, 0].tolist()]
        walks = episodes(seeds, (kept[:, -1] + 1).tolist(), self.pauses)
        poses = np.take_along_axis(walks.poses, kept[..., None], 1).reshape(-1, 3).astype("f4")
        # One fixed shape compiles once, and rounds a frame the same way in any batch.
        side = max(self.spec[:2])
        chunk = min(max(2**20 // side**2, 1), 2 * side)
        rows = np.arange(len(poses) + -len(poses) % chunk).reshape(-1, chunk) % len(poses)
        parts = (draw(walks.walls[row // frames], poses[row], self.spec) for row in rows)
        return parts, actions_into(walks.actions, kept, skip)


class MazeDataset(Dataset):
    def seen(self) -> Seen:
        return Seen(frozenset([f"maze {VERSION}"]))  # the same walks at every resolution

    def require_usable_actions(self) -> None:
        """The walk is made of the model's own ids."""


def draw(walls: np.ndarray, poses: np.ndarray, spec: FrameSpec) -> Part:
    square = render(walls, poses, max(spec[:2]))
    return square if square.shape[1:] == spec else spec.from_rgb(centre(square, *spec[:2]))


def _clips(padded: Any, shape: tuple[int, ...]) -> Any:
    return padded[: math.prod(shape)].reshape(*shape, *padded.shape[1:])


@functools.partial(jax.jit, static_argnums=1)
def _joined(
    parts: list[Part], shape: tuple[int, ...]
) -> UInt8[Array, "*shape height width channels"]:
    return _clips(jnp.concatenate(parts), shape)


def open_maze(config: DataConfig) -> Dataset:
    require(
        not config.path,
        f"data.path is {config.path!r}, but data.name is 'maze', which reads no files; "
        "set data.name=folder to use your own videos",
    )
    unused = ("max_clips", "held_out", "pixel_range", *ACTION_SETTINGS)
    config.require_unset(*unused, source="the endless maze")
    variant = [config.channels, config.pauses] if config.channels != 3 or config.pauses else []
    return MazeDataset(
        train=MazeClips(TRAIN_SEEDS, config.frames, config.pauses),
        held_out=MazeClips(HELD_OUT_SEEDS, config.frames, config.pauses),
        has_actions=True,
        fingerprint=digest(["maze", VERSION, config.resolution, *variant]),
    )
