import sys
from pathlib import Path

import numpy as np
import pytest

from cct_jax._support.errors import InputError
from cct_jax._support.files import cache_dir
from cct_jax.data.config import DataConfig, GymConfig
from cct_jax.data.datasets import open_dataset
from tests.data.helpers import whole_clips

WORLD = "tests.data.gym_world"


def opened(env=f"{WORLD}:Mirror-v0", **options):
    gym = GymConfig(env, steps=140, **options)
    shape = {"resolution": (8, 6), "frame_skip": 1, "window": 3, "context": 1}
    return open_dataset(DataConfig("gym", **shape, gym=gym), actions=True)


def test_each_frame_shows_the_action_that_led_into_it():
    dataset = opened()
    names = ["gear", "keys 0", "keys 1", "slots 0", "slots 1", "stick"]
    assert [part.name for part in dataset.action_space] == names
    gear, *_, stick = dataset.action_space
    assert (gear.choices, stick.low, stick.high, stick.bounded) == (("-1", "0", "1"), 0, 200, True)
    clips = whole_clips(dataset.train) + whole_clips(dataset.held_out)
    assert sorted(video[0, 1, 0, 0] for video, _ in clips) == list(range(20))
    for video, actions in clips:
        assert len(video) == 8
        np.testing.assert_array_equal(video[1:, 0, :, 0], np.floor(actions[1:]))


def test_a_given_policy_acts_and_episodes_are_cut_short():
    (_, actions), *_ = whole_clips(opened(policy=f"{WORLD}:by_the_clock", episode_steps=4).train)
    assert actions[1:].tolist() == [[2, 0, 1, 1, 4, 10 * time] for time in range(4)]


def test_an_edited_environment_is_recorded_again(tmp_path, monkeypatch):
    source = Path(__file__).with_name("gym_world.py").read_text().replace("Mirror-v0", "Mine-v0")
    monkeypatch.syspath_prepend(tmp_path)
    lengths = []
    for end in ("7", "3 + 2"):
        (tmp_path / "my_world.py").write_text(source.replace("time == 7", f"time == {end}"))
        monkeypatch.delitem(sys.modules, "my_world", raising=False)
        lengths.append(set(opened("my_world:Mine-v0").train.lengths.tolist()))
    assert lengths == [{8}, {6}]


def test_a_damaged_recording_is_made_again_alike():
    before = opened(episode_steps=5).fingerprint
    for path in cache_dir("data").glob("recorded/*/3.npz"):
        path.write_bytes(b"")
    assert opened(episode_steps=5).fingerprint == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "Pendulim-v1"}, "Pendulim.*Pendulum"),
        ({"env": ""}, "set data.gym.env"),
        ({"policy": f"{WORLD}:nobody"}, "data.gym.policy.*does not import"),
        ({"policy": "greedy"}, "data.gym.policy is 'greedy'"),
        ({"policy": f"{WORLD}:too_far"}, r"episode 0 include 210, but 'stick' is .* 0\.\.200"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(InputError, match=message):
        opened(**options)
