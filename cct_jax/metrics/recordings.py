"""Clips from one recording are alike, so an interval takes them together as one observation."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from cct_jax.metrics import statistics

ONE_RECORDING = (
    "All clips come from one recording. Intervals hold for that recording alone, and are too "
    "narrow if neighbouring clips are alike."
)


@dataclass(frozen=True)
class Recordings:
    """The recording that each clip comes from, numbered in the order of their first clips."""

    numbers: tuple[int, ...]

    @staticmethod
    def named(names: Iterable[Hashable]) -> "Recordings":
        numbers: dict[Hashable, int] = {}
        return Recordings(tuple(numbers.setdefault(name, len(numbers)) for name in names))

    @staticmethod
    def one_each(clips: int) -> "Recordings":
        return Recordings(tuple(range(clips)))

    @property
    def count(self) -> int:
        return len(set(self.numbers))

    @property
    def key(self) -> dict[str, tuple[int, ...]]:
        """For a stored result. One that lacks it took every clip to have its own recording."""
        return {"recordings": self.numbers} if self.count < len(self.numbers) else {}

    @property
    def independent(self) -> float:
        """How many equal observations the clips are worth, by Kish's effective sample size."""
        sizes = np.bincount(self._observations)
        return max(2.0, float(sizes.sum() ** 2 / np.square(sizes).sum()))

    def draws(self, resamples: int) -> Int[np.ndarray, "draws drawn"]:
        """The clips of bootstrap resamples. Shorter rows are filled with one past the last clip."""
        own = self._observations
        clips = np.arange(len(own))
        chosen = statistics.bootstrap_indices(own.max() + 1, resamples)
        if own.max() + 1 == len(own):
            return chosen
        rows = [clips.repeat(np.bincount(row, minlength=len(row))[own]) for row in chosen]
        width = max(map(len, rows))
        return np.stack([np.pad(r, (0, width - len(r)), constant_values=len(own)) for r in rows])

    def mean(self, values: Float[np.ndarray, " clips"]) -> dict[str, Any]:
        """With its 95% interval, ready for JSON."""
        mean, margin = float(values.mean()), float(self.margin(values))
        return {"value": mean, "interval": [mean - margin, mean + margin]}

    def margin(self, values: Float[np.ndarray, " clips *rest"]) -> Float[np.ndarray, "*rest"]:
        """Half of the 95% interval of the mean over clips, by the cluster-robust standard error."""
        sums, worth = np.zeros(values.shape), self.independent
        np.add.at(sums, self._observations, values - values.mean(0, dtype=np.float64))
        error = np.sqrt(np.square(sums).sum(0) * worth / (worth - 1)) / len(values)
        return np.asarray(statistics.margin(error, worth))

    @property
    def _observations(self) -> Int[np.ndarray, " clips"]:
        """One recording has no spread, so there its clips are all that can be compared."""
        return np.array(self.numbers) if self.count > 1 else np.arange(len(self.numbers))
