"""One run, from data to report. Every stage skips what is already done."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from cct_jax import runtime
from cct_jax._support import files
from cct_jax._support.errors import require, require_choice
from cct_jax.config import RunConfig
from cct_jax.inference.run import restore_run
from cct_jax.metrics import protocol
from cct_jax.pipeline import loop, preflight, probe, rollouts, scores
from cct_jax.report.notices import about_the_clips
from cct_jax.workdir import Workdir, pins
from cct_jax.workdir.lineage import Unseen

MODES = ("prepare", "train", "rollout", "evaluate", "probe", "report")


class Results(NamedTuple):
    """Where the stages that were asked for left their results."""

    rollout: Path | None = None  # a folder
    scores: Path | None = None  # a JSON file, with per-clip features beside it as .npz
    probe: Path | None = None  # a JSON file
    report: Path | None = None


def run(
    config: RunConfig,
    workdir: str | os.PathLike,
    modes: Collection[str] = MODES,
    comparison: preflight.Comparison | None = None,
) -> Results:
    """Runs the stages in `modes`. `evaluate` includes `rollout`; only `train` trains."""
    folder, modes = Workdir(Path(workdir).expanduser()), set(modes)
    for mode in modes:
        require_choice("mode", mode, MODES)
    if "evaluate" in modes and (config.rollout.video or config.rollout.num_clips == 1):
        reason = "scores need at least 2 clips, and rollout.video or rollout.num_clips=1 gives one"
        require("rollout" in modes, reason)
        runtime.say(f"Not scoring: {reason}")
        modes.remove("evaluate")
    if "evaluate" in modes:
        modes.add("rollout")

    if comparison:
        pins.require_unedited(config)
    else:
        config = pins.for_stages(config, folder, modes)
    runtime.use_compilation_cache()
    unseen = preflight.check_and_open(config, folder, modes, comparison)
    if modes == {"prepare"} and unseen:
        dataset = unseen.dataset
        runtime.say(
            f"Training: {dataset.train.describe()}\nHeld out: {dataset.held_out.describe()}"
        )
        return Results()

    runtime.wait_for_peers("checked")
    with folder.lock() if runtime.is_lead() else contextlib.nullcontext():
        preflight.require_fits(config, folder, comparison)  # another process may have been here
        unsaved = not (folder.has_results() and folder.config_file.exists())
        if runtime.is_lead() and unsaved and modes != {"report"}:
            folder.save_config(config)
        if "train" in modes and unseen:
            loop.train(config, folder, unseen.dataset)
        results = _after_training(config, folder, unseen, modes)
    runtime.wait_for_peers("finished")
    return results


def _after_training(
    config: RunConfig, workdir: Workdir, unseen: Unseen | None, modes: set[str]
) -> Results:
    results, model = Results(), None
    if modes & {"rollout", "probe"} and workdir.checkpoint_steps():
        model = restore_run(config, workdir)
        runtime.say(f"Using step {model.step:,}, {model.weights} weights")
        for notice in about_the_clips(unseen.facts) if unseen else ():
            runtime.say(notice)
    if "rollout" in modes and model:
        folder = rollouts.write_rollouts(model, workdir, None if config.rollout.video else unseen)
        results = results._replace(rollout=folder)
        runtime.say(f"Rollouts: {folder / 'preview.gif'}")
    if not runtime.is_lead():
        return results

    if "evaluate" in modes and results.rollout and unseen:
        path = scores.write_scores(config, results.rollout, unseen.dataset)
        results = results._replace(scores=path)
        print(protocol.summary(_publish(path, workdir.metrics_file)))
    if "probe" in modes:
        path = probe.write_probe(config, workdir, model, unseen if model else None)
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
