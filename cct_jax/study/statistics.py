"""Intervals that cover both the training seed and the choice of clips.

Every run is scored on the same clips, so a score is a mean, plus a seed's part, plus a part that
the clips give to all seeds alike, plus a remainder. The spread between seeds holds the first and
the last of those. The clips' part is the covariance between seeds when all are resampled together.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from cct_jax.metrics.statistics import margin


class Resampled(NamedTuple):
    """A score for each seed, and the same under resamples of the clips that all seeds share."""

    values: Float[np.ndarray, " seeds"]
    replicates: Float[np.ndarray, "seeds resamples"]
    clips: int


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    seeds: int

    @property
    def spans_zero(self) -> bool:
        return self.low <= 0 <= self.high


def combine(scores: Sequence[Resampled], weights: Sequence[float]) -> Resampled:
    """A weighted sum, such as a difference, taken seed by seed and resample by resample."""
    return Resampled(
        np.tensordot(weights, [score.values for score in scores], 1),
        np.tensordot(weights, [score.replicates for score in scores], 1),
        scores[0].clips,
    )


def estimate(score: Resampled) -> Estimate:
    """The mean over seeds. With one seed, the interval covers the clips alone.

    Each variance gets its own Student quantile (Banerjee's interval). Pooling their degrees of
    freedom, like bootstrapping the seeds, covers too rarely when two seeds agree by chance.
    """
    seeds = len(score.values)
    covariance = np.atleast_2d(np.cov(score.replicates))
    shared = covariance[~np.eye(seeds, dtype=bool)] if seeds > 1 else covariance
    # A bootstrap's variance is too small by (n - 1) / n.
    clip_variance = max(0.0, shared.mean()) * score.clips / (score.clips - 1)
    width = margin(np.sqrt(clip_variance), score.clips)
    if seeds > 1:
        width = np.hypot(width, margin(score.values.std(ddof=1) / np.sqrt(seeds), seeds))
    mean = float(score.values.mean())
    return Estimate(mean, mean - float(width), mean + float(width), seeds)
