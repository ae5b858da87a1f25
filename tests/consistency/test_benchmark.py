import csv
import dataclasses
import math

import jax
import numpy as np
import pytest

from cct_jax._support import files, settings
from cct_jax._support.errors import InputError
from cct_jax.consistency import benchmark, published, strategies
from cct_jax.consistency.config import ConsistencyConfig
from cct_jax.consistency.published import METRICS, Published, Scenario
from cct_jax.consistency.scenes import MOTIONS, make_scene
from configs import consistency_benchmark

CONFIG = ConsistencyConfig()
# Means over 2,000 scenes from the separate prototype on which the constants were fitted.
PROTOTYPE = {
    ("spatial", "smooth"): (0.046, 0.214, 9.19, 0.214, -0.003),
    ("temporal", "smooth"): (0.135, 0.197, 8.94, 0.195, -0.140),
    ("bias", "smooth"): (0.204, 0.189, 8.60, 0.187, -0.108),
    ("full", "smooth"): (0.172, 0.252, 7.72, 0.249, -0.017),
    ("spatial", "abrupt"): (0.029, 0.164, 9.22, 0.164, -0.037),
    ("temporal", "abrupt"): (0.124, 0.164, 8.96, 0.131, -0.161),
    ("bias", "abrupt"): (0.194, 0.155, 8.61, 0.125, -0.128),
    ("full", "abrupt"): (0.152, 0.201, 7.73, 0.155, -0.047),
    ("spatial", "oscillatory"): (0.046, 0.215, 9.19, 0.215, -0.002),
    ("temporal", "oscillatory"): (0.135, 0.197, 8.94, 0.195, -0.139),
    ("bias", "oscillatory"): (0.204, 0.190, 8.60, 0.188, -0.107),
    ("full", "oscillatory"): (0.172, 0.253, 7.72, 0.250, -0.016),
}
PAPER_TOLERANCES = dict.fromkeys(METRICS, {"abs": 0.015}) | {  # noqa: RUF024
    "smoothness": {"rel": 0.04},
    "gain": {"abs": 0.025},
}


def means(what, scenes=200):
    return {name: v.mean() for name, v in benchmark.measure(CONFIG, what, scenes).items()}


@pytest.mark.parametrize(("strategy", "motion"), PROTOTYPE)
@pytest.mark.parametrize("scenes", [300, pytest.param(CONFIG.scenes, marks=pytest.mark.slow)])
def test_table_1_matches_the_prototype_and_the_paper(strategy, motion, scenes):
    what = Scenario(strategy, motion)
    ours = benchmark.summarise(benchmark.measure(CONFIG, what, scenes))
    for metric, expected in zip(METRICS, PROTOTYPE[strategy, motion], strict=True):
        mean, sd, _ = ours[metric]
        rounding = 0.005 if metric == "smoothness" else 0.0005
        error = sd * math.sqrt(1 / scenes + 1 / 2000)
        assert mean == pytest.approx(expected, abs=3 * error + rounding), metric
        if motion != "abrupt" and scenes == CONFIG.scenes:
            paper = published.TABLE_1[what, metric].mean
            assert mean == pytest.approx(paper, **PAPER_TOLERANCES[metric]), metric


@pytest.mark.parametrize("steps", [2, 10, 25])
def test_independent_frames_have_the_smoothness_of_their_noise(steps):
    keep, step = 0.83 ** (10 / steps), np.arange(steps)
    injected = 0.46**2 * (10 / steps) * (1 - step / steps) * keep ** (2 * (steps - 1 - step))
    variance = keep ** (2 * steps) + injected.sum()
    expected = math.sqrt(6 * 64 * variance)
    assert means(Scenario("spatial", steps=steps))["smoothness"] == pytest.approx(expected, 0.015)


def test_the_controls_match_their_closed_forms():
    inherited = (1 - 0.83**10) * 0.4  # the share of its context that a frame takes on
    gain = inherited * (np.mean(1 / np.arange(11, 16)) - np.mean(1 / np.arange(1, 6)))
    no_signal, one_frame = means(Scenario("no_signal")), means(Scenario("one_frame"))
    assert no_signal["identity"] == pytest.approx(0, abs=0.01)
    assert no_signal["gain"] == pytest.approx(gain, abs=0.025)
    assert one_frame["gain"] == pytest.approx(0, abs=0.02)
    assert one_frame["consistency"] == pytest.approx(inherited, abs=0.03)


def test_attention_weighs_keys_by_scaled_similarity_and_bias():
    keys, query = np.eye(3, 4), np.array([2 * np.log(3), 0, 0, 0])
    result = jax.jit(strategies.attend)(query, keys, np.array([0, np.log(2), -np.inf]))
    np.testing.assert_allclose(result, [0.6, 0.4, 0, 0], atol=1e-6)


def test_abrupt_scenes_leave_the_smooth_path_half_way():
    make = jax.jit(make_scene, static_argnums=(2, 3))
    smooth, abrupt = (make(jax.random.key(0), MOTIONS.index(m), 8, 256) for m in MOTIONS[:2])
    np.testing.assert_array_equal(smooth.targets[:4], abrupt.targets[:4])
    np.testing.assert_allclose(np.linalg.norm(abrupt.targets, axis=1), 1, rtol=1e-5)
    assert np.abs(np.dot(abrupt.targets[4:], abrupt.reference)).max() < 0.25


def test_more_scenes_extend_the_sample_and_a_seed_changes_it():
    def sample(config, scenes):
        return benchmark.measure(config, Scenario("spatial"), scenes)["smoothness"]

    longer = sample(CONFIG, 130)
    np.testing.assert_array_equal(sample(CONFIG, 7), longer[:7])
    assert len(longer) == 130
    assert not np.allclose(longer[:30], longer[100:])
    assert not np.allclose(sample(dataclasses.replace(CONFIG, seed=1), 7), longer[:7])


def test_a_miss_is_three_standard_errors_of_the_difference():
    paper = Published(mean=1.0, sd=0.3, scenes=100)  # the difference's error is 0.05
    assert not paper.is_missed_by(1.149, sd=0.8, scenes=400)
    assert paper.is_missed_by(0.849, sd=0.8, scenes=400)


def test_the_benchmark_writes_every_table_and_figure(tmp_path):
    sweeps = {"frame_sweep": (16,), "dim_sweep": (64,), "step_sweep": (2, 10), "profile_frames": 16}
    config = dataclasses.replace(CONFIG, scenes=200, sweep_scenes=20, **sweeps)
    html = benchmark.run_benchmark(config, tmp_path).read_text(encoding="utf-8")
    assert "calibrated reconstruction" in html
    assert "paper 7.5555†" in html  # the full pipeline's smoothness is a known miss
    figures = {path.name for path in (tmp_path / "report").glob("figure_*")}
    assert figures == {f"figure_{n}.{kind}" for n in range(1, 7) for kind in ("png", "pdf")}
    first, *rest = csv.DictReader((tmp_path / "report/table_1.csv").read_text("utf-8").splitlines())
    assert len(rest) == 11
    assert float(first["Identity ↑"]) == pytest.approx(means(Scenario("spatial"))["identity"])
    assert float(first["Identity ↑ paper"]) == 0.2169
    saved = files.read_json(tmp_path / "config.json")
    assert settings.build(ConsistencyConfig, saved["consistency"]) == config

    html = benchmark.run_benchmark(dataclasses.replace(config, steps=3), tmp_path).read_text(
        "utf-8"
    )
    assert "paper 7.5555" not in html
    assert len(list((tmp_path / "results").iterdir())) == 2


@pytest.mark.parametrize(
    "change", [{"frames": 3}, {"scenes": 1}, {"step_sweep": [0]}, {"dim_sweep": []}, {"dim": 10**6}]
)
def test_unusable_settings_are_named(change):
    with pytest.raises(InputError, match=f"consistency.{next(iter(change))}"):
        settings.replace(CONFIG, change)


def test_the_shipped_config_gives_the_defaults():
    values = consistency_benchmark.get_config().to_dict()["consistency"]
    assert settings.build(ConsistencyConfig, values) == CONFIG
