"""One run, from data to report. Every stage skips what is already done."""

import contextlib
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from cct_jax import files, run_inputs, runtime
from cct_jax.config import RunConfig
from cct_jax.data import windows
from cct_jax.data.datasets import Dataset, open_dataset
from cct_jax.errors import require, require_choice
from cct_jax.metrics import protocol
from cct_jax.run import restore_run
from cct_jax.stages import probe, rollouts, scores
from cct_jax.training import loop, start
from cct_jax.workdir import Workdir

MODES = ("prepare", "train", "rollout", "evaluate", "probe", "report")


class Results(NamedTuple):
    """Where the stages that were asked for left their results."""

    rollout: Path | None = None  # a folder
    scores: Path | None = None  # a JSON file, with per-clip features beside it as .npz
    probe: Path | None = None  # a JSON file
    report: Path | None = None


def run(config: RunConfig, workdir: str | os.PathLike, modes: Collection[str] = MODES) -> Results:
    """Runs the stages in `modes`. `evaluate` includes `rollout`; only `train` trains."""
    folder, modes = Workdir(Path(workdir).expanduser()), set(modes)
    for mode in modes:
        require_choice("mode", mode, MODES)
    if config.rollout.video:
        require(modes != {"evaluate"}, "rollout.video gives one clip, which cannot be scored")
        modes.discard("evaluate")
    if "evaluate" in modes:
        modes.add("rollout")

    runtime.use_compilation_cache()
    dataset = _check_and_open(config, folder, modes)
    if modes == {"prepare"} and dataset:
        runtime.say(
            f"Training: {dataset.train.describe()}\nHeld out: {dataset.held_out.describe()}"
        )
        return Results()

    runtime.wait_for_peers("checked")
    with folder.lock() if runtime.is_lead() else contextlib.nullcontext():
        folder.require_fits(config)  # another process may have come and gone since the check
        if runtime.is_lead() and not folder.checkpoint_steps():
            folder.save_config(config)
        if "train" in modes and dataset:
            loop.train(config, folder, dataset)
        results = _after_training(config, folder, dataset, modes)
    runtime.wait_for_peers("finished")
    return results


def _check_and_open(config: RunConfig, workdir: Workdir, modes: set[str]) -> Dataset | None:
    """Raises for whatever would stop a later stage, before the workdir is touched."""
    workdir.require_fits(config)
    trained = bool(workdir.checkpoint_steps())
    if "train" in modes:
        start.require_devices_fit(config)
        if config.train.init_from and not trained:
            start.require_source_fits(config)
        require(trained or config.train.steps, "train.steps is 0, and there is no checkpoint")
    elif "rollout" in modes:
        require(trained, f"{workdir.root} has no checkpoint; train it first, with --mode=train")
    elif modes == {"report"}:
        workdir.saved_values()

    own_video = "rollout" in modes and config.rollout.video
    if own_video:
        run_inputs.read_opening(Path(config.rollout.video), config)
    held_out_rollout = "rollout" in modes and not own_video
    if not (modes & {"prepare", "train"} or held_out_rollout or ("probe" in modes and trained)):
        return None

    dataset = open_dataset(config.data)
    require(
        dataset.has_actions or not config.model.actions or "train" not in modes,
        f"model.actions is on, but data.name={config.data.name} has no actions",
    )
    if held_out_rollout:
        frames = config.data.context + config.rollout.horizon
        windows.require_held_out(dataset, config.data, config.rollout.num_clips, frames)
    if {"train", "evaluate"} <= modes and runtime.is_lead():
        for metric, reason in protocol.missing_weights(config.eval).items():
            print(f"warning: {metric} will not be scored: {reason}", file=sys.stderr)
    return dataset


def _after_training(
    config: RunConfig, workdir: Workdir, dataset: Dataset | None, modes: set[str]
) -> Results:
    results, model = Results(), None
    if modes & {"rollout", "probe"} and workdir.checkpoint_steps():
        model = restore_run(config, workdir)
        runtime.say(f"Using step {model.step:,}, {model.weights} weights")
    if "rollout" in modes and model:
        folder = rollouts.write_rollouts(model, workdir, None if config.rollout.video else dataset)
        results = results._replace(rollout=folder)
        runtime.say(f"Rollouts: {folder / 'preview.gif'}")
    if not runtime.is_lead():
        return results

    if "evaluate" in modes and results.rollout and dataset:
        path = scores.write_scores(config, results.rollout, dataset)
        results = results._replace(scores=path)
        print(protocol.summary(_publish(path, workdir.metrics_file)))
    if "probe" in modes:
        path = probe.write_probe(config, workdir, model, dataset if model else None)
        results = results._replace(probe=path)
        print(probe.summary(_publish(path, workdir.probe_file)))
    if "report" in modes:
        from cct_jax.report.run_report import write_run_report

        results = results._replace(report=write_run_report(workdir.root))
        print(f"Report: {results.report}")
    return results


def _publish(record: Path, copy: Path) -> dict:
    values = files.read_json(record)
    files.write_json(copy, values)
    return values
