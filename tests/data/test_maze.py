import hashlib
import subprocess
import sys

import numpy as np
import pytest
from scipy import ndimage, stats

from cct_jax._support.errors import InputError
from cct_jax.data.actions import FORWARD, LEFT, NONE, RIGHT, UNKNOWN
from cct_jax.data.config import DataConfig
from cct_jax.data.datasets import open_dataset
from cct_jax.data.sources import maze_render, maze_walk
from cct_jax.data.windows import count_held_out, held_out_clips, train_batches

CONFIG = DataConfig(resolution=16, window=6, context=2)
MAZE = open_dataset(CONFIG)


@pytest.mark.parametrize("seed", range(5))
def test_the_walk_obeys_its_actions_and_the_walls(seed):
    walls, poses, actions = (field[0] for field in maze_walk.episodes([seed], [5000]))
    assert ndimage.label(~walls)[1] == 1
    assert walls[[0, -1]].all() and walls[:, [0, -1]].all()
    assert not walls[poses[:, 1].astype(int), poses[:, 0].astype(int)].any()
    assert actions[0] == UNKNOWN and (actions[1:21] == LEFT).all()
    heading = np.exp(1j * poses[:, 2])
    moved = np.diff(poses[:, 0] + 1j * poses[:, 1]) / heading[1:] * maze_walk.FRAMES_PER_CELL
    turned = np.angle(heading[1:] / heading[:-1]) / (2 * np.pi) * maze_walk.FULL_TURN
    np.testing.assert_allclose(moved, actions[1:] == FORWARD, atol=1e-9)
    np.testing.assert_allclose(
        turned, 1 * (actions[1:] == RIGHT) - (actions[1:] == LEFT), atol=1e-9
    )


@pytest.mark.parametrize("distance", [0.9, 1.5, 3.0])
def test_a_wall_ahead_leaves_the_sky_that_perspective_predicts(distance):
    walls = np.ones((32, 9, 9), bool)
    walls[:, 1:-1, 1:-1] = False
    poses = np.tile(np.float32([8 - distance, 2.5, 0]), (32, 1))
    column = np.asarray(maze_render.render(walls, poses, 16))[0, :8, 8, 0].astype(float)
    top = 8 * (1 - maze_render.FOCAL * maze_render.WALL_HEIGHT / 2 / distance)
    sky, wall = maze_render.SKY[0], maze_render.WALLS[1, 0]
    assert (column[: int(top)] == sky).all()
    assert column[int(top)] == pytest.approx(wall + top % 1 * (sky - wall), abs=1)


def test_turning_left_moves_the_picture_right():
    openings = np.array([(episode, 0) for episode in range(4)])
    video = MAZE.held_out.read(openings, 20, 1).video.astype(int)
    before, after = video[:, :-1], video[:, 1:]
    right = np.abs(after[..., 2:, :] - before[..., :-2, :]).mean()
    left = np.abs(after[..., :-2, :] - before[..., 2:, :]).mean()
    assert right < left / 2


def test_a_clip_is_the_same_in_any_batch_at_any_length_and_skip():
    short = held_out_clips(MAZE, CONFIG, [3], 30)
    long = held_out_clips(MAZE, CONFIG, [0, 9, 3], 200)
    every = held_out_clips(MAZE, DataConfig(resolution=16, frame_skip=1), [3], 59)
    np.testing.assert_array_equal(short.video[0], long.video[2, :30])
    np.testing.assert_array_equal(short.video[0], every.video[0, ::2])
    np.testing.assert_array_equal(short.actions.ravel()[1:], every.actions.ravel())


def test_held_out_clips_start_anywhere_in_an_episode():
    counts = np.bincount(MAZE.held_out.fixed_starts(132, 2)[:3000, 1])
    assert len(counts) == 300 and stats.chisquare(counts).pvalue > 1e-3


def test_training_windows_differ_and_come_from_other_mazes():
    assert MAZE.train.seeds.start >= MAZE.held_out.seeds.stop
    batch = next(train_batches(MAZE, CONFIG, seed=0, batch_size=32))
    assert batch.video.shape == (32, 6, 16, 16, 3) and batch.video.dtype == np.uint8
    assert batch.actions.shape == (32, 6, 2) and batch.actions.dtype == np.int32
    assert len({window.tobytes() for window in batch.video}) == 32


def test_the_longest_clip_at_an_odd_size():
    config = DataConfig(resolution=7)
    maze = open_dataset(config)
    assert held_out_clips(maze, config, [0], 20_000).video.shape == (1, 20_000, 7, 7, 3)
    assert count_held_out(maze, config, 20_001) == 0
    assert maze.fingerprint != MAZE.fingerprint


def test_the_walks_are_those_of_this_maze_version():
    """If this fails on purpose, raise maze.VERSION so that old results are not reused."""
    walk = maze_walk.episodes([0], [300])
    assert (
        hashlib.sha256(walk.walls.tobytes() + walk.actions.tobytes()).hexdigest()[:8] == "2cba96d1"
    )


def test_a_path_is_not_silently_ignored():
    with pytest.raises(InputError, match=r"data\.name=folder"):
        open_dataset(DataConfig(path="my_videos"))


def test_the_maze_imports_no_video_or_dataset_library():
    code = (
        "import sys, cct_jax.data.datasets, cct_jax.data.sources.maze, cct_jax.data.windows;"
        "print({'av', 'tensorflow_datasets', 'array_record'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_pauses_stand_still_and_leave_the_path_as_it_is():
    plain, paused = (maze_walk.episodes(range(40), [300] * 40, pauses) for pauses in (0, 0.2))
    assert NONE not in plain.actions
    assert (paused.actions == NONE).mean() == pytest.approx(0.2, abs=0.02)
    for poses, slowed, actions in zip(plain.poses, paused.poses, paused.actions, strict=True):
        moving = slowed[actions != NONE]
        np.testing.assert_array_equal(moving, poses[: len(moving)])
        assert not np.diff(slowed, axis=0)[actions[1:] == NONE].any()


def test_an_oblong_grey_maze_is_the_middle_of_the_square_one():
    square, oblong = (
        open_dataset(DataConfig(**frames)).train.read(np.array([[0, 0]]), 2, 1).video
        for frames in ({"resolution": 12}, {"resolution": (8, 12), "channels": 1})
    )
    np.testing.assert_allclose(oblong[..., 0], square[:, :, 2:10] @ [0.299, 0.587, 0.114], atol=1.1)
