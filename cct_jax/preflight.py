"""Raises for whatever would stop a later stage, before the workdir is touched."""

from pathlib import Path

import jax

from cct_jax import run_inputs, runtime
from cct_jax.config import RunConfig
from cct_jax.data import windows
from cct_jax.data.datasets import Dataset, open_dataset
from cct_jax.errors import require
from cct_jax.metrics import protocol
from cct_jax.sampling import require_frames_fit
from cct_jax.training import start
from cct_jax.workdir import Workdir


def check_and_open(config: RunConfig, workdir: Workdir, modes: set[str]) -> Dataset | None:
    """The dataset, if any of `modes` reads it."""
    workdir.require_fits(config)
    steps = workdir.checkpoint_steps()
    trains = "train" in modes and config.train.steps not in steps
    if trains:
        require(config.train.steps, "train.steps is 0, and there is no imported checkpoint")
        start.require_devices_fit(config)
        if config.train.init_from and not steps:
            start.require_source_fits(config)
    if modes == {"report"}:
        workdir.saved_values()
    if "rollout" in modes:
        _check_rollout(config, workdir, steps + [config.train.steps] * trains)

    held_out_rollout = "rollout" in modes and not config.rollout.video
    if not (modes & {"prepare", "train"} or held_out_rollout or ("probe" in modes and steps)):
        return None
    dataset = open_dataset(config.data)
    if held_out_rollout:
        frames = config.data.context + config.rollout.horizon
        windows.require_held_out(dataset, config.data, config.rollout.num_clips, frames)
    if trains and config.model.actions and not dataset.has_actions:
        runtime.say("warning: this data has no actions, so the model will learn to follow none")
    if trains and "evaluate" in modes and runtime.is_lead():
        for metric, reason in protocol.missing_weights(config.eval).items():
            runtime.say(f"warning: {metric} will not be scored: {reason}")
    return dataset


def _check_rollout(config: RunConfig, workdir: Workdir, steps: list[int]) -> None:
    """`steps` are the checkpoints that there will be once training has ended."""
    rollout = config.rollout
    require(steps, f"{workdir.root} has no checkpoint; train it first, with --mode=train")
    require(
        rollout.checkpoint in (-1, *steps),
        f"rollout.checkpoint is {rollout.checkpoint}; choose from {steps}",
    )
    clips = 1 if rollout.video else rollout.num_clips
    at_once = min(clips, rollout.batch_size * jax.local_device_count())
    require_frames_fit(config, at_once, "lower rollout.batch_size or rollout.horizon")
    if rollout.video:
        run_inputs.read_opening(Path(rollout.video), config)
