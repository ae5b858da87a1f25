"""What was measured on each clip, kept so that scores can be resampled without an extractor."""

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float, Int

from cct_jax._support.errors import require, require_choice
from cct_jax._support.files import atomic_path
from cct_jax.metrics.recordings import Recordings
from cct_jax.metrics.statistics import BETWEEN_SETS, STATISTICS, bootstrap_indices
from cct_jax.metrics.table import METRICS, Metric

FORMAT = 3  # Format 1 has no `paired`: its clips always are. Formats 1 and 2 have no `recordings`.


class Span(NamedTuple):
    """Frames `first` to `last` inclusive, counted from 1 after the context."""

    first: int
    last: int

    @property
    def length(self) -> int:
        return self.last - self.first + 1

    def after(self, context: int) -> slice:
        return slice(context + self.first - 1, context + self.last)


def segments(frames: int, length: int) -> list[Span]:
    return [Span(last - length + 1, last) for last in range(length, frames + 1, length)]


SpanName = Literal["whole", "drift"] | int | tuple[int, int] | list[int]
Measurements = dict[str, dict[Span, np.ndarray]]  # source, then span, to a row per clip


@dataclass
class Features:
    """Per-clip measurements of one scored set.

    A `span` is "whole", a horizon such as 64, a segment such as (33, 64), or "drift", the last
    segment minus the first. A `source` is "generated", "floor", or a control of the consistency
    metrics: "real", "frozen" or "shuffled".

    To compare two runs that were scored on the same real clips (equal `real_digest`):

        indices = a.draws(2000)
        difference = a.statistic("fvd") - b.statistic("fvd")
        replicates = a.replicates("fvd", "whole", indices) - b.replicates("fvd", "whole", indices)
        low, high = statistics.interval(difference, replicates, a.origin.independent)

    Without pairs, a measurement has a row for each generated clip and then one for each real clip,
    and indices count through both.
    """

    clips: int
    frames: int
    segment: int
    real_digest: str
    metrics: dict[str, Measurements] = field(default_factory=dict)
    paired: bool = True
    outside: dict[str, Metric] = field(default_factory=dict)  # so that none needs importing
    recordings: tuple[int, ...] = ()  # of each clip, if known

    @property
    def origin(self) -> Recordings:
        return Recordings(self.recordings) if self.recordings else Recordings.one_each(self.clips)

    def metric(self, name: str) -> Metric:
        return self.outside.get(name) or METRICS[name]

    def rows(self, source: str = "generated") -> int:
        """How many clips there are to draw from."""
        measured = (spans.get(source, {}).values() for spans in self.metrics.values())
        return next((len(values) for each in measured for values in each), self.clips)

    def draws(self, resamples: int, source: str = "generated") -> Int[np.ndarray, "draws drawn"]:
        """Indices of bootstrap resamples. Sets without pairs are drawn apart, each at its size.

        A recording's clips are drawn together, so a row may end in filling: the index `clips`.
        """
        generated = self.origin.draws(resamples)
        if self.paired:
            return generated
        real = bootstrap_indices(self.rows(source) - self.clips, resamples, seed=1)
        return np.hstack([generated, self.clips + real])

    def statistic(
        self,
        metric: str,
        span: SpanName = "whole",
        indices: Int[ArrayLike, "*resamples drawn"] | Sequence[Any] | None = None,
        source: str = "generated",
    ) -> Float[np.ndarray, "*resamples"] | np.float64:
        """The score of the clips in `indices` (default: all), or one score per row of a matrix.

        A generated clip and its true clip are always drawn together.
        """
        if span == "drift":
            parts = segments(self.frames, self.segment)
            require(len(parts) > 1, f"drift needs two segments of {self.segment} frames")
            first, last = (self.statistic(metric, parts[i], indices, source) for i in (0, -1))
            return last - first
        values = self._measured(metric, span, source).astype(np.float64)
        indices = np.arange(len(values)) if indices is None else np.asarray(indices)
        end = len(values) + bool(self.origin.key)  # with the filling of `draws`
        require(
            indices.shape[-1] > 1 and indices.min() >= 0 and indices.max() < end,
            f"a resample needs two or more clip indices from 0 to {len(values) - 1}",
        )
        rows = indices.reshape(-1, indices.shape[-1])
        counts = np.stack([np.bincount(row, minlength=end)[: len(values)] for row in rows])
        if self.paired:
            scores = STATISTICS[self.metric(metric).statistic](values, counts)
        else:
            x, y = np.split(values, [self.clips])
            x_counts, y_counts = np.split(counts, [self.clips], axis=1)
            require(
                min(x_counts.sum(1).min(), y_counts.sum(1).min()) > 1,
                "these sets have no pairs, so a resample needs clips of both; use `draws`",
            )
            scores = BETWEEN_SETS[self.metric(metric).statistic](x, y, x_counts, y_counts)
        return scores.reshape(indices.shape[:-1])[()]

    def with_resamples(
        self,
        metric: str,
        span: SpanName,
        indices: Int[np.ndarray, "resamples drawn"],
        source: str = "generated",
    ) -> Float[np.ndarray, " resamples+1"]:
        """The plain score, and then that of each resample."""
        plain = self.statistic(metric, span, source=source)
        return np.append(plain, self.statistic(metric, span, indices, source))

    def replicates(
        self,
        metric: str,
        span: SpanName,
        indices: Int[np.ndarray, "resamples drawn"],
        source: str = "generated",
    ) -> Float[np.ndarray, " resamples"]:
        """`statistic` of many bootstrap resamples, shifted so that their mean is the plain score.

        Repeated clips inflate FVD and JEDi, each run by its own amount, so the inflation does not
        cancel in a difference between runs or segments. The shift removes it.
        """
        scores = self.with_resamples(metric, span, indices, source)
        return scores[1:] - scores[1:].mean() + scores[0]

    def save(self, path: Path) -> None:
        arrays = {
            f"{metric}/{source}/{span.first}/{span.last}": values
            for metric, sources in self.metrics.items()
            for source, spans in sources.items()
            for span, values in spans.items()
        }
        header = {name: value for name, value in vars(self).items() if name != "metrics"}
        header["outside"] = json.dumps({name: astuple(m) for name, m in self.outside.items()})
        with atomic_path(path) as scratch, scratch.open("wb") as file:
            np.savez(file, allow_pickle=False, format=FORMAT, **header, **arrays)

    def _measured(self, metric: str, span: SpanName, source: str) -> np.ndarray:
        require_choice("metric", metric, self.metrics)
        require_choice("source", source, self.metrics[metric])
        spans = self.metrics[metric][source]
        last = self.frames if span == "whole" else span
        key = Span(*last) if isinstance(last, tuple | list) else Span(1, int(last))
        require(key in spans, f"{metric} was not measured on frames {key.first} to {key.last}")
        return spans[key]


def load_features(path: Path | str) -> Features:
    """Reads what `score(..., features_path=path)` wrote. `Features` shows how to resample it."""
    with np.load(path) as stored:
        require(
            stored.get("format") in range(1, FORMAT + 1),
            f"{path} does not hold features in a format up to {FORMAT}; score the clips again",
        )
        header = ("clips", "frames", "segment", "real_digest")
        features = Features(*(stored[name].item() for name in header))
        features.paired = bool(stored.get("paired", True))
        features.recordings = tuple(map(int, stored.get("recordings", ())))
        for name, (*fields, bounds) in json.loads(str(stored.get("outside", "{}"))).items():
            features.outside[name] = replace(Metric(*fields), bounds=tuple(bounds))
        for key in (key for key in stored if "/" in key):
            metric, source, first, last = key.rsplit("/", 3)
            spans = features.metrics.setdefault(metric, {}).setdefault(source, {})
            spans[Span(int(first), int(last))] = stored[key]
    return features
