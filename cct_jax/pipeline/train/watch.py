"""Samples and scores a run as it trains.

It reads the weights from the step's checkpoint, so it cannot disturb the training state, and a run
that dies meanwhile loses no step.
"""

import contextlib
import functools
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from cct_jax import runtime
from cct_jax._support import part_names, settings
from cct_jax._support.errors import CctError, require
from cct_jax.config import RunConfig
from cct_jax.data.clips import Batch, Dataset, Starts
from cct_jax.data.video.video_writer import save_video
from cct_jax.inference.run import Run, restore_run
from cct_jax.inference.sampling import Sampler, require_frames_fit
from cct_jax.metrics import scoring
from cct_jax.metrics.extractors import extractor_for
from cct_jax.metrics.outside import check_metric
from cct_jax.pipeline import evaluate, watch_clips
from cct_jax.report.draw.animation import CLIPS_SHOWN, side_by_side
from cct_jax.specs import Pixels
from cct_jax.workdir import Workdir, keys, records, wandb_board, watched
from cct_jax.workdir.boards import Board, open_boards
from cct_jax.workdir.formats import Record

MEMORY_ADVICE = (
    "sampling must fit on one device beside the training state; lower rollout.batch_size"
)


def is_due(config: RunConfig, step: int) -> bool:
    every = config.watch.every
    return bool(every and step and (step % every == 0 or step == config.train.steps))


def as_evaluation(config: RunConfig) -> RunConfig:
    """`config`, with the `rollout` and `eval` sections that watching stands for."""
    watch = config.watch
    horizon = watch.horizon or config.rollout.horizon
    rollout = replace(config.rollout, num_clips=watch.num_clips, horizon=horizon, video="")
    scores = replace(config.eval, metrics=watch.scored, horizons=(), segment=horizon)
    return replace(config, rollout=rollout, eval=scores)


def require_possible(config: RunConfig, dataset: Dataset) -> None:
    """Raises now for whatever would keep a score from being taken hours from now."""
    if config.watch.wandb:
        wandb_board.client()
    if not config.watch.every:
        return
    own, (height, width, _) = as_evaluation(config), config.data.frames
    obstacle = evaluate.obstacle(own)
    require(not obstacle, f"this run cannot be watched: {obstacle}")
    watch_clips.choose(config, dataset)
    require_frames_fit(own, own.rollout.num_clips, "lower watch.num_clips or watch.horizon")
    for name in own.eval.metrics:
        try:
            check_metric(name, resolution=min(height, width), frames=own.rollout.horizon)
            extractor_for(name, own.eval).require_fit(own.rollout.horizon, height, width)
        except CctError as error:
            raise CctError(f"{name} cannot be watched: {error}") from error
    lacking = scoring.missing_weights(own.eval) if runtime.is_lead() else {}
    for name, reason in runtime.gather(lacking)[0].items():
        raise CctError(f"{name} cannot be watched: {reason}")


def catch_up(config: RunConfig, workdir: Workdir, dataset: Dataset, step: int) -> None:
    """Scores the checkpoint that a run resumes from, if it was stopped before it had."""
    if not is_due(config, step):
        return
    if runtime.is_lead() and records.damaged_files(watched.record_file(workdir, step), "watch"):
        with open_boards(config, workdir, step) as board:
            Watcher(config, workdir, dataset, board).score(step)
    runtime.wait_for_peers("caught up")


class _Interrupted(Exception):
    """The run was told to stop, and its next start takes this score."""


class Watcher:
    def __init__(
        self,
        config: RunConfig,
        workdir: Workdir,
        dataset: Dataset,
        board: Board,
        signals: Collection[int] = (),
    ) -> None:
        """`signals` fills as the process is told to stop."""
        self._trained, self._config = config, as_evaluation(config)
        self._workdir, self._dataset, self._board, self._signals = workdir, dataset, board, signals

    def look(self, step: int) -> bool:
        """Every process calls this once `step` is saved. Returns whether any was told to stop."""
        if runtime.is_lead():
            with contextlib.suppress(_Interrupted):
                self.score(step)
        return any(runtime.gather(bool(self._signals)))

    def score(self, step: int) -> None:
        """On one process. A model that cannot be scored yet is no reason to stop its training."""
        path, metrics = watched.record_file(self._workdir, step), self._config.eval.metrics
        try:
            with runtime.out_of_memory_advice(MEMORY_ADVICE):
                found = self._measure(step, path.with_suffix(".gif"))
            shown = [path.with_suffix(".gif")]
        except CctError as error:
            found, shown = {name: {"value": None, "reason": str(error)} for name in metrics}, []
        record = self._describe(step, found)

        values = {name: score["value"] for name, score in record["scores"].items()}
        self._board.write(step, {f"watch/{_tag(name)}": value for name, value in values.items()})
        for gif in shown:
            self._board.show(step, "watch/rollout", gif)
        self._board.flush()
        records.write(path, record, shown)
        self._announce(record)

    @functools.cached_property
    def _starts(self) -> Starts:
        return watch_clips.choose(self._trained, self._dataset)

    @property
    def _shape(self) -> tuple[int, int]:
        return watch_clips.frames_of(self._trained), self._config.data.frame_skip

    @functools.cached_property
    def _clips(self) -> Batch:
        return self._dataset.held_out.read(self._starts, *self._shape)

    @functools.cached_property
    def _key(self) -> keys.Key:
        """All that a score depends on, besides the weights."""
        config = self._config
        chosen = keys.settings_in(
            config, "rollout.", "eval.", "watch.best", but=("rollout.checkpoint",)
        )
        weights = evaluate.metric_weights(config.eval, config.rollout.horizon, config.data.frames)
        places = self._dataset.held_out_places(self._starts, *self._shape)
        return chosen | {"metric_weights": weights, "clips": places}

    def _measure(self, step: int, gif: Path) -> dict[str, Any]:
        """The scores, and which weights gave them."""
        config = self._config
        run = restore_run(settings.replace(config, {"rollout.checkpoint": step}), self._workdir)
        real, context = run.model.codec.show(self._clips.video), config.data.context
        generated = np.concatenate([real[:, :context], self._roll_out(run)], axis=1)
        names = [place.recording for place in self._key["clips"]]
        scores = scoring.score(
            generated, real, context=context, config=config.eval, recordings=names
        )
        rows = [list(np.asarray(clips[:CLIPS_SHOWN])) for clips in (real, generated)]
        save_video(gif, side_by_side(rows, context, ["truth", "model"]))
        return scores | {"weights": run.weights, "checksum": run.checksum}

    def _roll_out(self, run: Run) -> Pixels:
        (real, actions), rollout = self._clips, run.config.rollout
        sampler, batches = Sampler(run.config, run.params, len(real)), []
        for first in range(0, len(real), sampler.batch_size):
            rows = slice(first, first + sampler.batch_size)
            context, pieces = real[rows, : run.config.data.context], []
            for chunk in sampler.chunks(
                context, rollout.horizon, rollout.seed, first, actions[rows]
            ):
                if self._signals:
                    raise _Interrupted
                pieces.append(run.model.codec.show(chunk))
            batches.append(np.concatenate(pieces, axis=1))
        return np.concatenate(batches)

    def _describe(self, step: int, found: dict[str, Any]) -> Record:
        final = self._trained.rollout
        entries = {name: found[name] for name in self._config.eval.metrics}
        return {
            "step": step,
            "weights": found.get("weights"),
            "checksum": found.get("checksum"),
            "best": self._config.watch.best,
            "scores": {
                name: {field: entry[field] for field in ("value", "interval", "better")}
                for name, entry in entries.items()
                if entry["value"] is not None
            },
            "lacking": {name: e["reason"] for name, e in entries.items() if e["value"] is None},
            "kept_apart_from": {"num_clips": final.num_clips, "horizon": final.horizon},
            "key": self._key,
        }

    def _announce(self, record: Record) -> None:
        step = record["step"]
        lines = [
            f"warning: {name} was not scored at step {step:,}: {reason}"
            for name, reason in record["lacking"].items()
        ]
        if scores := [f"{name} {s['value']:.4g}" for name, s in record["scores"].items()]:
            is_best = any(best["step"] == step for best in watched.chosen(self._workdir))
            remark = f"; the best {record['best']} so far" if is_best else ""
            lines.append(f"Step {step:,}: {', '.join(scores)}{remark}")
        with tqdm.external_write_mode():  # which keeps the lines clear of the progress bar
            runtime.say("\n".join(lines))


def _tag(metric: str) -> str:
    """A slash in an option would begin another group of plots."""
    return part_names.unpinned(metric).replace("/", "_")
