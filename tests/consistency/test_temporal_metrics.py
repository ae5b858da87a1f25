import jax
import numpy as np
import pytest

from cct_jax._support.errors import InputError
from cct_jax.metrics import temporal

all_metrics = jax.jit(temporal.all_metrics)


def on_circle(angles, radius=1.0):
    return radius * np.stack([np.cos(angles), np.sin(angles)], axis=-1)


def test_steady_rotation_has_closed_forms():
    turn, lag, radius = 0.3, 0.5, 2.0
    angles = turn * np.arange(8)
    scores = all_metrics(on_circle(angles, radius), np.array([3.0, 0]), on_circle(angles + lag))
    expected = {
        "consistency": np.cos(turn),
        "identity": np.cos(angles).mean(),
        "smoothness": 2 * radius * (1 - np.cos(turn)),
        "trajectory": np.cos(lag),
        "gain": 0,
    }
    assert {name: float(v) for name, v in scores.items()} == pytest.approx(expected, abs=1e-6)


def test_gain_compares_the_outer_thirds_and_ignores_the_middle():
    frames = on_circle(np.cumsum([0, 1.0, 0.8, 2.0, 2.5, 3.0, 0.2, 0.1]))
    expected = (np.cos([0.2, 0.1]) - np.cos([1.0, 0.8])).mean()
    assert all_metrics(frames, frames[0], frames)["gain"] == pytest.approx(expected, abs=1e-6)


def test_a_frozen_clip_wins_consistency_and_smoothness():
    frames = on_circle(np.full(8, 0.7))
    scores = all_metrics(frames, frames[0], frames)
    assert scores["consistency"] == pytest.approx(1)
    assert scores["smoothness"] == 0


def test_zero_features_score_zero_rather_than_nan():
    frames = np.zeros((8, 2))
    assert all(value == 0 for value in all_metrics(frames, frames[0], frames).values())


def test_clips_are_scored_apart_and_unsigned_features_do_not_wrap():
    frames, target = np.random.default_rng(0).integers(0, 256, (2, 3, 8, 2), dtype=np.uint8)
    together = all_metrics(frames, target[:, 0], target)
    for clip in range(3):
        alone = all_metrics(frames[clip] * 1.0, target[clip, 0] * 1.0, target[clip] * 1.0)
        for name, value in alone.items():
            assert float(together[name][clip]) == pytest.approx(float(value), rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(("metric", "frames"), [("consistency", 1), ("smoothness", 2), ("gain", 3)])
def test_too_few_frames_are_refused(metric, frames):
    with pytest.raises(InputError, match=f"{metric} needs .* {frames + 1} or more frames"):
        getattr(temporal, metric)(np.ones((frames, 2)))


def test_a_target_of_another_length_is_refused():
    with pytest.raises(InputError, match="shaped like"):
        temporal.trajectory(np.ones((8, 2)), np.ones((1, 2)))
