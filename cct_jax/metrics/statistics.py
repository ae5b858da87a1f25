"""How per-clip measurements become one number, and how sure that number is. All in float64.

A statistic takes the measurements and a matrix of counts: one row per resample, saying how often it
drew each clip. The plain score is a row of ones. A distance between sets also has a form for two
sets of any sizes, each with its own counts.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int
from scipy.special import exprel, stdtrit
from threadpoolctl import ThreadpoolController

from cct_jax.metrics.table import MAX_PSNR

CONFIDENCE = 0.95
KERNEL_ROWS = 1024  # A whole kernel matrix of a large set would not fit in memory.
_THREADS = ThreadpoolController()

Counts = Int[np.ndarray, "resamples clips"]
Pairs = Float[np.ndarray, "clips 2 dim"]  # each clip's features, and those of its true clip
Rows = Float[np.ndarray, "clips dim"]
OtherRows = Float[np.ndarray, "others dim"]
OtherCounts = Int[np.ndarray, "resamples others"]
Values = Float[np.ndarray, " resamples"]


def mean(values: Float[np.ndarray, " clips"], counts: Counts) -> Values:
    return counts @ values / counts.sum(1)


def decibels(squared_errors: Float[np.ndarray, " clips"], counts: Counts) -> Values:
    """PSNR of one mean squared error, pooled over every frame of every clip."""
    return -10 * np.log10(np.maximum(mean(squared_errors, counts), 10 ** (-MAX_PSNR / 10)))


def frechet(features: Pairs, counts: Counts) -> Values:
    return frechet_between(features[:, 0], features[:, 1], counts, counts)


def polynomial_mmd(features: Pairs, counts: Counts) -> Values:
    return polynomial_mmd_between(features[:, 0], features[:, 1], counts, counts)


def frechet_between(x: Rows, y: OtherRows, x_counts: Counts, y_counts: OtherCounts) -> Values:
    """|mean_a - mean_b|^2 + tr(A) + tr(B) - 2 sum(sqrt(eig(AB))), for covariances A and B.

    With A = a'a and B = b'b, AB shares its nonzero eigenvalues with (ab')(ab')'. That matrix is
    symmetric, and has a side of min(clips, dim), for the smaller set.
    """
    if len(x) > len(y):
        return frechet_between(y, x, y_counts, x_counts)

    def moments(rows: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, count = rows[count > 0], count[count > 0]
        centre = count @ rows / count.sum()
        rows -= centre
        rows *= np.sqrt(count / (count.sum() - 1))[:, None]
        return centre, rows

    def distance(x_count: np.ndarray, y_count: np.ndarray) -> float:
        (mean_a, a), (mean_b, b) = moments(x, x_count), moments(y, y_count)
        a = np.asarray(np.linalg.qr(a, mode="r")) if len(a) > a.shape[1] else a
        cross = a @ b.T
        overlap = np.sqrt(np.linalg.eigvalsh(cross @ cross.T).clip(0)).sum()
        return np.sum((mean_a - mean_b) ** 2) + np.vdot(a, a) + np.vdot(b, b) - 2 * overlap

    # On such small matrices BLAS threads mostly wait, which on a busy CPU is many times slower.
    with _THREADS.limit(limits=1, user_api="blas"):
        return np.array(list(map(distance, x_counts, y_counts, strict=True))).clip(0)


def polynomial_mmd_between(
    x: Rows, y: OtherRows, x_counts: Counts, y_counts: OtherCounts
) -> Values:
    """JEDi: 100 times the biased squared MMD under the kernel (x.y / dim)^2."""
    both = np.concatenate([x, y])
    x_shares, y_shares = (counts / counts.sum(1, keepdims=True) for counts in (x_counts, y_counts))
    weights = np.hstack([x_shares, -y_shares])
    total = np.zeros(len(weights))
    for start in range(0, len(both), KERNEL_ROWS):
        rows = slice(start, start + KERNEL_ROWS)
        total += (weights @ (both @ both[rows].T) ** 2 * weights[:, rows]).sum(1)
    return (100 * total / x.shape[1] ** 2).clip(0)


STATISTICS: dict[str, Callable[[np.ndarray, Counts], Values]] = {
    function.__name__: function for function in (mean, decibels, frechet, polynomial_mmd)
}
BETWEEN_SETS = {"frechet": frechet_between, "polynomial_mmd": polynomial_mmd_between}


def bootstrap_indices(clips: int, resamples: int, seed: int = 0) -> Int[np.ndarray, "draws clips"]:
    return np.random.default_rng(seed).integers(clips, size=(resamples, clips))


def interval(value: float, replicates: Values, clips: float) -> tuple[float, float]:
    """A 95% interval around `value`, as wide as the spread of its bootstrap replicates.

    Only their spread is used. A resample repeats clips, which raises a distance between sets so
    much that percentiles of the replicates can miss the score altogether.
    """
    error = replicates.std(ddof=1) * np.sqrt(clips / (clips - 1))
    return float(value - margin(error, clips)), float(value + margin(error, clips))


def skewed_interval(value: float, replicates: Values, clips: float) -> tuple[float, float]:
    """`interval` for a distance that rests on one small set, with its upper end on a log scale.

    A set that happens to score low also shows little spread, so the interval must reach further up
    than down. The stretch is bounded, because a logarithm has no meaning near zero.
    """
    low, high = interval(value, replicates, clips)
    reach = high - value
    return low, float(value + reach * exprel(reach / value if reach < value else 1))


def margin(standard_error: np.ndarray | float, clips: float) -> np.ndarray:
    return stdtrit(clips - 1, (1 + CONFIDENCE) / 2) * standard_error
