"""Intervals for clips that share recordings."""

import json

import numpy as np
import pytest
from scipy import stats

from cct_jax._support.errors import InputError
from cct_jax.cli.score import main
from cct_jax.metrics import statistics
from cct_jax.metrics.config import EvalConfig
from cct_jax.metrics.features import Features, Span, load_features
from cct_jax.metrics.recordings import Recordings
from cct_jax.metrics.scoring import score
from tests.metrics.helpers import noise, save_clips

SIZES = {
    "7 recordings of 2 or 3": [2, 2, 3, 2, 2, 3, 2],
    "2 of 8": [8, 8],
    "20 of 6": [6] * 20,
    "one of 20 and 12 of 1": [20] + [1] * 12,
}


def t_interval(values):
    return pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))


def test_equal_recordings_give_the_t_interval_of_their_means():
    values = np.random.default_rng(0).normal(size=(3, 5))
    origin = Recordings.named("abcde" * 3)
    assert origin.mean(values.ravel())["interval"] == t_interval(values.mean(0))


@pytest.mark.parametrize("names", ["abcdef", "aaaaaa"])
def test_clips_count_singly_if_none_or_all_share_a_recording(names):
    values, origin = np.random.default_rng(0).normal(size=6), Recordings.named(names)
    assert origin.mean(values)["interval"] == t_interval(values)
    np.testing.assert_array_equal(origin.draws(9), statistics.bootstrap_indices(6, 9))


def test_a_resample_takes_each_recording_whole():
    origin = Recordings.named("abacab")
    for row in origin.draws(50):
        a1, b1, a2, c, a3, b2 = np.bincount(row, minlength=7)[:6]
        assert a1 == a2 == a3 and b1 == b2 and a1 + b1 + c == 3


@pytest.mark.parametrize("alike", [0.0, 0.7])
@pytest.mark.parametrize("layout", SIZES)
def test_intervals_cover_the_mean_where_those_over_clips_do_not(layout, alike):
    """`alike` is the share of the variance that a recording gives to all of its clips."""
    sizes, rng, trials = SIZES[layout], np.random.default_rng(0), 1000
    numbers = np.repeat(np.arange(len(sizes)), sizes)
    values = rng.normal(0, alike**0.5, (trials, len(sizes)))[:, numbers]
    values += rng.normal(0, (1 - alike) ** 0.5, values.shape)
    origin = Recordings.named(numbers)
    draws = origin.draws(200)

    def resampled(row):
        measured = {"psnr": {"generated": {Span(1, 1): row}}}
        features = Features(len(row), 1, 1, "", measured, recordings=origin.numbers)
        value, *replicates = features.with_resamples("psnr", "whole", draws)
        low, high = statistics.interval(value, np.array(replicates), origin.independent)
        return low <= 0 <= high

    by_formula, by_clip = (
        np.mean(np.abs(values.mean(1)) <= units.margin(values.T))
        for units in (origin, Recordings.one_each(len(numbers)))
    )
    by_resampling = np.mean([resampled(row) for row in values])
    print(f"{layout}, {alike}: {by_resampling:.1%}, {by_formula:.1%}, by clip {by_clip:.1%}")
    assert min(by_formula, by_resampling) > 0.92
    assert by_clip < 0.86 if alike else by_clip > 0.92


def test_repeating_each_clip_does_not_narrow_an_interval(tmp_path):
    generated, real = noise(2, 6, 4, 12, 12)
    config = EvalConfig(("psnr",), segment=2)
    once = score(generated, real, config=config)
    folders = [
        f"--{name}={save_clips(tmp_path / name, clips.repeat(3, 0))}"
        for name, clips in {"generated": generated, "real": real}.items()
    ]
    outputs = [f"--out={tmp_path / 'out.json'}", f"--features={tmp_path / 'out.npz'}"]
    names = ",".join(np.repeat(list("abcdef"), 3))
    main([*folders, *outputs, "--metrics=psnr", "--segment=2", f"--recordings={names}"])
    thrice = json.loads((tmp_path / "out.json").read_text())

    assert thrice["psnr"]["interval"] == pytest.approx(once["psnr"]["interval"])
    assert thrice["psnr"]["drift"]["interval"] == pytest.approx(once["psnr"]["drift"]["interval"])
    for curve in ("psnr", "motion"):
        lows = [found["curves"][curve]["generated"]["low"] for found in (thrice, once)]
        assert lows[0] == pytest.approx(lows[1], abs=1e-5)
    assert load_features(tmp_path / "out.npz").origin.count == thrice["protocol"]["recordings"] == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [({"recordings": "ab"}, "one for each of 3"), ({"pairing": "none"}, "only for clips in pairs")],
)
def test_recordings_that_do_not_fit_the_clips_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        score(*noise(2, 3, 4, 12, 12), **{"recordings": "aab"} | options)
