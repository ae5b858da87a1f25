"""How per-clip measurements become one number, and how sure that number is. All in float64.

A statistic takes the measurements and a matrix of counts: one row per resample, saying how often it
drew each clip. The plain score is a row of ones.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int
from scipy.special import stdtrit
from threadpoolctl import ThreadpoolController

from cct_jax.metrics.table import MAX_PSNR

CONFIDENCE = 0.95
_THREADS = ThreadpoolController()

Counts = Int[np.ndarray, "resamples clips"]
Pairs = Float[np.ndarray, "clips 2 dim"]  # each clip's features, and those of its true clip
Values = Float[np.ndarray, " resamples"]


def mean(values: Float[np.ndarray, " clips"], counts: Counts) -> Values:
    return counts @ values / counts.sum(1)


def decibels(squared_errors: Float[np.ndarray, " clips"], counts: Counts) -> Values:
    """PSNR of one mean squared error, pooled over every frame of every clip."""
    return -10 * np.log10(np.maximum(mean(squared_errors, counts), 10 ** (-MAX_PSNR / 10)))


def frechet(features: Pairs, counts: Counts) -> Values:
    """|mean_a - mean_b|^2 + tr(A) + tr(B) - 2 sum(sqrt(eig(AB))), for covariances A and B.

    With A = a'a and B = b'b, AB shares its nonzero eigenvalues with (ab')(ab')'. That matrix is
    symmetric, and has a side of min(clips, dim).
    """

    def moments(x: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        centre = count @ x / count.sum()
        root = (x - centre) * np.sqrt(count / (count.sum() - 1))[:, None]
        return centre, np.asarray(np.linalg.qr(root, mode="r")) if len(x) > x.shape[1] else root

    def distance(count: np.ndarray) -> float:
        drawn = count > 0
        (mean_a, a), (mean_b, b) = (moments(features[drawn, i], count[drawn]) for i in (0, 1))
        cross = a @ b.T
        overlap = np.sqrt(np.linalg.eigvalsh(cross @ cross.T).clip(0)).sum()
        return np.sum((mean_a - mean_b) ** 2) + np.vdot(a, a) + np.vdot(b, b) - 2 * overlap

    # On such small matrices BLAS threads mostly wait, which on a busy CPU is many times slower.
    with _THREADS.limit(limits=1, user_api="blas"):
        return np.array([distance(count) for count in counts]).clip(0)


def polynomial_mmd(features: Pairs, counts: Counts) -> Values:
    """JEDi: 100 times the biased squared MMD under the kernel (x.y / dim)^2."""
    x, y = features[:, 0], features[:, 1]
    kernel = ((x @ x.T) ** 2 + (y @ y.T) ** 2 - 2 * (x @ y.T) ** 2) / x.shape[1] ** 2
    shares = counts / counts.sum(1, keepdims=True)
    return (100 * (shares @ kernel * shares).sum(1)).clip(0)


STATISTICS: dict[str, Callable[[np.ndarray, Counts], Values]] = {
    function.__name__: function for function in (mean, decibels, frechet, polynomial_mmd)
}


def bootstrap_indices(clips: int, resamples: int, seed: int = 0) -> Int[np.ndarray, "draws clips"]:
    return np.random.default_rng(seed).integers(clips, size=(resamples, clips))


def interval(value: float, replicates: Values, clips: int) -> tuple[float, float]:
    """A 95% interval around `value`, as wide as the spread of its bootstrap replicates.

    Only their spread is used. A resample repeats clips, which raises a distance between sets so
    much that percentiles of the replicates can miss the score altogether.
    """
    error = replicates.std(ddof=1) * np.sqrt(clips / (clips - 1))
    return float(value - margin(error, clips)), float(value + margin(error, clips))


def margin(standard_error: np.ndarray, clips: int) -> np.ndarray:
    return stdtrit(clips - 1, (1 + CONFIDENCE) / 2) * standard_error
