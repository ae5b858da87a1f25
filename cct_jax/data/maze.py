"""The built-in dataset: first-person walks through endless random mazes, drawn on demand."""

from dataclasses import dataclass

import jax
import numpy as np

from cct_jax.data.actions import actions_into
from cct_jax.data.clips import Batch, Dataset, Starts, span
from cct_jax.data.config import DataConfig
from cct_jax.data.maze_render import render
from cct_jax.data.maze_walk import episode
from cct_jax.errors import require
from cct_jax.files import digest

VERSION = 1  # raise it whenever the same seed would give other frames
EPISODE_FRAMES = 300  # training windows come from episodes as long as DMLab's
MAX_FRAMES = 20_000
PARTS_ON_DEVICE = 8  # so that long clips take no more device memory than short ones
HELD_OUT_SEEDS = range(100_000)
TRAIN_SEEDS = range(HELD_OUT_SEEDS.stop, 2**62)


@dataclass(frozen=True)
class MazeClips:
    seeds: range
    resolution: int

    def describe(self) -> str:
        return f"{len(self.seeds):,} mazes of up to {MAX_FRAMES:,} frames"

    def random_starts(self, rng: np.random.Generator, count: int, frames: int, skip: int) -> Starts:
        last_start = max(EPISODE_FRAMES - span(frames, skip), EPISODE_FRAMES // 2)
        return rng.integers([len(self.seeds), last_start + 1], size=(count, 2))

    def fixed_starts(self, frames: int, skip: int) -> Starts:
        count = len(HELD_OUT_SEEDS) if frames <= MAX_FRAMES else 0
        return np.arange(count)[:, None] * [1, 0]

    def read(self, starts: Starts, frames: int, skip: int) -> Batch:
        walls, poses, actions = [], [], []
        for index, start in starts.tolist():
            kept = start + skip * np.arange(frames)
            walk = episode(self.seeds[index], kept[-1] + 1)
            walls.append(walk.walls)
            poses.append(walk.poses[kept])
            actions.append(actions_into(walk.actions, kept, skip))
        video = self._draw(np.repeat(walls, frames, axis=0), np.concatenate(poses, dtype="f4"))
        return Batch(video.reshape(len(starts), frames, *video.shape[1:]), np.stack(actions))

    def _draw(self, walls: np.ndarray, poses: np.ndarray) -> np.ndarray:
        # One fixed shape compiles once, and rounds a frame the same way in any batch.
        chunk = int(np.clip(2**20 // self.resolution**2, 1, 2 * self.resolution))
        rows = np.arange(len(poses) + -len(poses) % chunk).reshape(-1, chunk) % len(poses)
        parts = []
        for first in range(0, len(rows), PARTS_ON_DEVICE):
            group = rows[first : first + PARTS_ON_DEVICE]
            drawn = [render(walls[row], poses[row], self.resolution) for row in group]
            parts += jax.device_get(drawn)
        return np.concatenate(parts)[: len(poses)]


def open_maze(config: DataConfig) -> Dataset:
    require(
        not config.path,
        f"data.path is {config.path!r}, but data.name is 'maze', which reads no files; "
        "set data.name=folder to use your own videos",
    )
    require(not config.max_clips, "data.max_clips does not apply to the endless maze")
    return Dataset(
        train=MazeClips(TRAIN_SEEDS, config.resolution),
        held_out=MazeClips(HELD_OUT_SEEDS, config.resolution),
        has_actions=True,
        fingerprint=digest(["maze", VERSION, config.resolution]),
    )
