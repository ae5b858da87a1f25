"""Intervals that cover both the training seed and the choice of clips.

Every run is scored on the same clips, so a score is a mean, plus a seed's part, plus a part that
the clips give to all seeds alike, plus a remainder. The spread between seeds holds the first and
the last of those. The clips' part is the covariance between seeds when all are resampled together.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import nctdtrinc

from cct_jax.metrics.statistics import margin

POWER = 0.8
MAX_SEEDS = 1000


class Resampled(NamedTuple):
    """A score for each seed, and the same under resamples of the clips that all seeds share."""

    values: Float[np.ndarray, " seeds"]
    replicates: Float[np.ndarray, "seeds resamples"]
    clips: float  # how many independent ones they are worth


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    seeds: int
    seed_spread: float = 0.0  # the standard deviation between seeds
    clip_error: float = 0.0  # the standard error that the clips give to all seeds alike
    clips: float = 2

    @property
    def spans_zero(self) -> bool:
        return self.low <= 0 <= self.high

    def detectable(self, seeds: int) -> float:
        """The size of effect that would be found four times in five, at this study's spreads."""
        of_seeds = _errors_to_find(seeds) * self.seed_spread / np.sqrt(seeds) if seeds > 1 else 0
        return float(np.hypot(of_seeds, _errors_to_find(self.clips) * self.clip_error))

    def seeds_to_halve(self) -> int | None:
        """None if the clips alone prevent it, or if one seed leaves their spread unknown."""
        wanted, more = self.detectable(self.seeds) / 2, range(self.seeds + 1, MAX_SEEDS + 1)
        enough = bisect.bisect(more, False, key=lambda seeds: self.detectable(seeds) <= wanted)
        return more[enough] if self.seeds > 1 and enough < len(more) else None


def _errors_to_find(count: float) -> float:
    """How many standard errors an effect needs for a t test on `count` values to have POWER."""
    return float(nctdtrinc(count - 1, 1 - POWER, margin(np.array(1.0), count)))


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
    clip_error = np.sqrt(clip_variance)
    width, spread = margin(clip_error, score.clips), 0.0
    if seeds > 1:
        spread = float(score.values.std(ddof=1))
        width = np.hypot(width, margin(spread / np.sqrt(seeds), seeds))
    mean = float(score.values.mean())
    low, high = mean - float(width), mean + float(width)
    return Estimate(mean, low, high, seeds, spread, float(clip_error), score.clips)
