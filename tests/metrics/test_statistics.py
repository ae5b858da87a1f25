import numpy as np
import pytest
import scipy.linalg
import scipy.stats

from cct_jax.metrics import statistics
from cct_jax.metrics.comparison import FLOOR_RATIO
from cct_jax.metrics.features import Features, Span
from tests.metrics.helpers import textbook_frechet


def plain(function, x, y):
    return function(np.stack([x, y], axis=1), np.ones((1, len(x)), int))[0]


def features_of(metric, values):
    return Features(len(values), 1, 1, "", {metric: {"generated": {Span(1, 1): values}}})


@pytest.mark.parametrize(("clips", "dim"), [(2, 5), (12, 40), (40, 12), (128, 400)])
def test_frechet_is_the_eigenvalue_identity(clips, dim):
    x, y = np.random.default_rng(clips).normal(size=(2, clips, dim))
    assert plain(statistics.frechet, x, 2 * y) == pytest.approx(textbook_frechet(x, 2 * y), 1e-6)


def test_frechet_matches_the_matrix_square_root():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 60, 8)) @ rng.normal(size=(2, 8, 8))
    a, b = np.cov(x.T), np.cov(y.T)
    cross = np.trace(scipy.linalg.sqrtm(a @ b).real)
    expected = np.sum((x.mean(0) - y.mean(0)) ** 2) + np.trace(a + b) - 2 * cross
    assert plain(statistics.frechet, x, y) == pytest.approx(expected, 1e-9)


def test_frechet_closed_forms():
    x = np.random.default_rng(0).normal(size=(10, 30))
    x -= x.mean(0)
    assert 0 <= plain(statistics.frechet, x, x[::-1]) < 1e-9
    assert plain(statistics.frechet, x, x + 2) == pytest.approx(4 * 30)
    assert plain(statistics.frechet, x, 3 * x) == pytest.approx(4 * x.var(0, ddof=1).sum())


def test_mmd_gives_the_value_of_videojedi():
    x, y = (np.random.RandomState(seed).rand(128, 1280) for seed in (1, 2))
    assert plain(statistics.polynomial_mmd, x, y) == pytest.approx(0.0773559793, abs=1e-10)


@pytest.mark.parametrize("dim", [3, 30])
def test_a_resample_scores_as_the_repeated_clips_would(dim):
    values = np.random.default_rng(0).normal(size=(12, 2, dim))
    indices = statistics.bootstrap_indices(12, 5)

    def moment_distance(x, y):
        return 100 * np.sum((x.T @ x - y.T @ y) ** 2) / (len(x) * dim) ** 2

    for metric, oracle in (("fvd", textbook_frechet), ("jedi", moment_distance)):
        expected = [oracle(values[row, 0], values[row, 1]) for row in indices]
        features = features_of(metric, values)
        np.testing.assert_allclose(features.statistic(metric, 1, indices), expected, rtol=1e-6)
        assert features.statistic(metric, 1, indices[2]) == pytest.approx(expected[2])


def test_the_interval_of_a_mean_is_students():
    values = np.random.default_rng(0).normal(size=6)
    replicates = values[statistics.bootstrap_indices(6, 50_000)].mean(1)
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert statistics.interval(values.mean(), replicates, 6) == pytest.approx(expected, abs=0.01)


def draw(rng, clips, dim, gap):
    """Features with a decaying spectrum; a generated clip resembles its true clip."""
    real, own = rng.normal(size=(2, clips, dim))
    generated = (0.5 * real + 0.75**0.5 * own) * (1 + gap / 2) + gap
    return np.stack([generated, real], axis=1) / np.arange(1, dim + 1) ** 0.7


def coverage(metric, clips, dim, gap, trials):
    """How often our interval, and the percentile interval, hold the expected score at this N."""
    rng = np.random.default_rng(0)
    samples = [features_of(metric, draw(rng, clips, dim, gap)) for _ in range(trials)]
    values = [sample.statistic(metric) for sample in samples]
    hits = []
    for seed, (sample, value) in enumerate(zip(samples, values, strict=True)):
        scores = sample.statistic(metric, "whole", statistics.bootstrap_indices(clips, 50, seed))
        both = statistics.interval(value, scores, clips), np.percentile(scores, [2.5, 97.5])
        hits.append([low <= np.mean(values) <= high for low, high in both])
    return np.mean(hits, axis=0)


@pytest.mark.parametrize("metric", ["fvd", "jedi"])
@pytest.mark.parametrize("gap", [0, 1])
def test_intervals_cover_where_percentiles_do_not(metric, gap):
    ours, percentile = coverage(metric, 32, 100, gap, 200)
    assert ours >= 0.9
    assert percentile < 0.8 if gap == 0 else ours < 0.995


@pytest.mark.exhaustive
@pytest.mark.parametrize("metric", ["fvd", "jedi"])
@pytest.mark.parametrize("clips", [16, 128])
@pytest.mark.parametrize("gap", [0, 0.2, 1])
def test_coverage_at_full_size(metric, clips, gap):
    ours, percentile = coverage(metric, clips, 400, gap, 400)
    print(f"\n{metric}, {clips} clips, gap {gap}: {ours:.1%}; percentiles {percentile:.1%}")
    assert ours >= 0.9


def unpaired(metric, generated, real):
    values = {metric: {"generated": {Span(1, 1): np.concatenate([generated, real])}}}
    return Features(len(generated), 1, 1, "", values, paired=False)


@pytest.mark.parametrize(("clips", "real_clips"), [(5, 40), (40, 5), (20, 30)])
def test_unequal_sets_are_resampled_apart(monkeypatch, clips, real_clips):
    monkeypatch.setattr(statistics, "KERNEL_ROWS", 16)
    values = np.random.default_rng(0).normal(size=(clips + real_clips, 12))

    def moment_distance(x, y):
        return 100 * np.sum((x.T @ x / len(x) - y.T @ y / len(y)) ** 2) / 12**2

    for metric, oracle in (("fvd", textbook_frechet), ("jedi", moment_distance)):
        features = unpaired(metric, values[:clips], values[clips:])
        indices = features.draws(4)
        assert indices[:, :clips].max() < clips <= indices[:, clips:].min()
        expected = [oracle(values[row[:clips]], values[row[clips:]]) for row in indices]
        np.testing.assert_allclose(features.statistic(metric, 1, indices), expected, rtol=1e-6)


def unpaired_coverage(metric, clips, real_clips, dim, gap, trials):
    rng, found = np.random.default_rng(0), []
    for _ in range(trials):
        generated, real = draw(rng, clips, dim, gap)[:, 0], draw(rng, real_clips, dim, gap)[:, 1]
        sample = unpaired(metric, generated, real)
        value, scores = sample.statistic(metric), sample.statistic(metric, 1, sample.draws(50))
        found.append((value, *statistics.skewed_interval(value, scores, clips)))
    value, low, high = np.transpose(found)
    return np.mean((low <= value.mean()) & (value.mean() <= high))


@pytest.mark.parametrize("metric", ["fvd", "jedi"])
def test_intervals_of_unequal_sets_cover(metric):
    assert 0.9 <= unpaired_coverage(metric, 16, 80, 20, 1, 120) < 0.995


@pytest.mark.exhaustive
@pytest.mark.parametrize("metric", ["fvd", "jedi"])
@pytest.mark.parametrize("gap", [0, 0.2, 1])
def test_coverage_of_unequal_sets_at_full_size(metric, gap):
    ours = unpaired_coverage(metric, 16, 256, 400, gap, 400)
    print(f"\n{metric}, 16 against 256 clips, gap {gap}: {ours:.1%}")
    assert ours >= 0.9


@pytest.mark.parametrize("metric", ["fvd", "jedi"])
def test_a_floor_lent_by_the_real_set_is_near_one_of_matching_size(metric):
    rng, floors = np.random.default_rng(0), []
    for _ in range(100):
        others, real = np.split(draw(rng, 16 + 16 * FLOOR_RATIO, 100, 0)[:, 1], [16])
        floors.append([unpaired(metric, others, r).statistic(metric) for r in (real, real[16:])])
    matching, lent = np.mean(floors, axis=0)
    assert lent == pytest.approx(matching, 0.08)


def test_a_paired_difference_is_covered_despite_unequal_inflation():
    rng, trials = np.random.default_rng(0), []
    for seed in range(200):
        one = draw(rng, 24, 60, 0.3)
        a, b = features_of("fvd", one), features_of("fvd", one * np.array([[2.0], [1.0]]))
        indices = statistics.bootstrap_indices(24, 50, seed)
        difference = a.statistic("fvd") - b.statistic("fvd")
        replicates = a.replicates("fvd", "whole", indices) - b.replicates("fvd", "whole", indices)
        assert replicates.mean() == pytest.approx(difference)
        trials.append((difference, *statistics.interval(difference, replicates, 24)))
    value, low, high = np.transpose(trials)
    assert np.mean((low <= value.mean()) & (value.mean() <= high)) >= 0.9
