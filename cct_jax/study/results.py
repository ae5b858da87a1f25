"""The finished cells' per-clip features, and estimates of any weighted sum of arms."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from cct_jax.metrics.features import Features, Span, load_features, segments
from cct_jax.metrics.recordings import Recordings
from cct_jax.metrics.table import Metric, metrics_among
from cct_jax.report.names import heading
from cct_jax.report.published import Where
from cct_jax.study.effects import Arm, schemes_in
from cct_jax.study.grid import Cell, Setting
from cct_jax.study.statistics import Estimate, Resampled, combine, estimate
from cct_jax.study.tasks import Task
from cct_jax.workdir import records


class StudyScores:
    """A `where` of None stands for the whole rollout."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        outputs = {task.cell: task.output() for task in tasks if task.result == "scores"}
        self.score_files: dict[Cell, Path] = {cell: path for cell, path in outputs.items() if path}
        self.features: dict[Cell, Features] = {
            cell: load_features(path.with_suffix(".npz")) for cell, path in self.score_files.items()
        }
        self.arms: dict[Arm, dict[int, Cell]] = {}
        for cell in self.features:
            self.arms.setdefault((cell.setting, cell.scheme), {})[cell.config.seed] = cell
        self._resamples = max(task.cell.config.eval.resamples for task in tasks)
        self._scores: dict[tuple[Cell, str, Span], np.ndarray] = {}
        self._draws = functools.cache(Recordings.draws)

    @property
    def settings(self) -> list[Setting]:
        return list(dict.fromkeys(setting for setting, _ in self.arms))

    @property
    def metrics(self) -> list[str]:
        return metrics_among(name for found in self.features.values() for name in found.metrics)

    @property
    def schemes(self) -> list[str]:
        return schemes_in([*self.features])

    def metric(self, name: str) -> Metric:
        return next(f.metric(name) for f in self.features.values() if name in f.metrics)

    def heading(self, metric: str) -> str:
        return heading(metric, self.metric(metric).better)

    def arms_of(self, setting: Setting) -> list[Arm]:
        cells = [cell for cell in self.features if cell.setting == setting]
        return [(setting, scheme) for scheme in schemes_in(cells)]

    def first_cell(self, arm: Arm) -> Cell:
        return next(iter(self.arms[arm].values()))

    def whole(self, arm: Arm) -> Span:
        return Span(1, self.features[self.first_cell(arm)].frames)

    def segments(self, arm: Arm) -> list[Span]:
        features = self.features[self.first_cell(arm)]
        return segments(features.frames, features.segment)

    def mean(self, arm: Arm, metric: str, where: Where | None) -> Estimate | None:
        found = self.contrast({arm: 1}, metric, where)
        if found is None or where == "drift":
            return found
        least, most = self.metric(metric).bounds
        return found._replace(low=max(found.low, least), high=min(found.high, most))

    def floor(self, arm: Arm, metric: str, span: Span | None) -> float | None:
        """The score of other real clips, which no seed or scheme changes."""
        features, span = self.features[self.first_cell(arm)], span or self.whole(arm)
        if span not in features.metrics.get(metric, {}).get("floor", {}):
            return None
        return float(features.statistic(metric, span, source="floor"))

    def autoencoder(self, arm: Arm, metric: str, span: Span | None) -> float | None:
        """The score of the true clips after encoding and decoding, for a latent model."""
        scores = records.read(self.score_files[self.first_cell(arm)], "scores")
        if not (block := scores.get(metric, {}).get("autoencoder")):
            return None
        by_span = {self.whole(arm): block} | {Span(*e["frames"]): e for e in block["segments"]}
        by_span |= {Span(1, int(last)): estimate for last, estimate in block["horizons"].items()}
        return by_span.get(span or self.whole(arm), {}).get("value")

    def contrast(
        self, terms: Mapping[Arm, float], metric: str, where: Where | None
    ) -> Estimate | None:
        """Over the seeds that every arm has scored. None if there are none, or the clips differ."""
        arms = [
            {seed: cell for seed, cell in self.arms.get(arm, {}).items() if self._has(cell, metric)}
            for arm in terms
        ]
        seeds = sorted(set.intersection(*map(set, arms)))
        used = [self.features[arm[seed]] for arm in arms for seed in seeds]
        if len({(f.real_digest, f.frames, f.segment, f.origin) for f in used}) != 1:
            return None
        if where != "drift":
            spans = {where or Span(1, used[0].frames): 1}
        elif len(parts := segments(used[0].frames, used[0].segment)) > 1:
            spans = {parts[-1]: 1, parts[0]: -1}
        else:
            return None
        if not all(span in f.metrics[metric]["generated"] for span in spans for f in used):
            return None
        scores = [
            self._resampled([arm[s] for s in seeds], metric, x) for arm in arms for x in spans
        ]
        return estimate(combine(scores, [a * b for a in terms.values() for b in spans.values()]))

    def _has(self, cell: Cell, metric: str) -> bool:
        return metric in self.features[cell].metrics

    def _resampled(self, cells: Sequence[Cell], metric: str, span: Span) -> Resampled:
        for cell in cells:
            if (cell, metric, span) not in self._scores:
                features = self.features[cell]
                draws = self._draws(features.origin, self._resamples)
                self._scores[cell, metric, span] = features.with_resamples(metric, span, draws)
        scores = np.stack([self._scores[cell, metric, span] for cell in cells])
        return Resampled(scores[:, 0], scores[:, 1:], self.features[cells[0]].origin.independent)
