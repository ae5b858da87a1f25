"""What must hold before training, and the state that it starts from."""

import functools
import os
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from cct_jax import runtime
from cct_jax._support.errors import InputError, require
from cct_jax._support.wording import counted
from cct_jax.assembly import build_model, build_stepper
from cct_jax.config import RunConfig, as_flat
from cct_jax.data.datasets import Dataset
from cct_jax.inference import kernel_choice
from cct_jax.training.memory import require_state_fits
from cct_jax.training.optimizer import require_optimizer
from cct_jax.training.sharding import made_in_place, sharding_of, starting_items
from cct_jax.training.step import INIT, Stepper, stream_key
from cct_jax.workdir import NETWORK_KEYS, Workdir, checkpoints, lineage
from cct_jax.workdir.lineage import Lineage
from cct_jax.workdir.records import DamagedError


def require_devices_fit(config: RunConfig) -> None:
    train, devices = config.train, jax.device_count()
    parts = devices * train.accumulation
    require(
        train.batch_size % parts == 0,
        f"train.batch_size ({train.batch_size}) does not split over {counted(devices, 'device')} "
        f"and train.accumulation={train.accumulation}; use a multiple of {parts}",
    )
    require(
        not train.deterministic or runtime.DETERMINISTIC_FLAG in os.environ.get("XLA_FLAGS", ""),
        f"train.deterministic from Python needs XLA_FLAGS={runtime.DETERMINISTIC_FLAG}, "
        "set before JAX starts",
    )
    params = build_model(config).param_shapes()
    if train.optimizer != "adamw":
        require_optimizer(train, params)
    require_state_fits(params, train)


def require_source_fits(config: RunConfig) -> None:
    """`train.init_from` must hold a checkpoint of the same network and noise schedule."""
    source = lineage.source_of(config)
    action_layer = ("data.frame_skip",) if config.model.actions else ()
    # These choose which times are trained on. A shortcut model's steps also depend on the shift.
    drawn = ["diffusion.times", "diffusion.bootstrap_share"]
    drawn += ["diffusion.shift"] if config.diffusion.process == "flow" else []
    network = (*NETWORK_KEYS, *action_layer, "data.latent_channels")
    fixed = tuple(key for key in as_flat(config) if key.startswith(network) and key not in drawn)
    changes = source.differences(config, fixed)
    require(not changes, f"train.init_from={source.root} holds another model: {changes}")


def require_same_origin(config: RunConfig, workdir: Workdir) -> None:
    """A run that has begun cannot take other starting weights, though they may have moved."""
    saved, wanted = workdir.load_config(), config.train.init_from
    if wanted and workdir.checkpoint_steps() == [0]:
        raise InputError(f"{workdir.root} starts from imported weights; unset train.init_from")
    same = wanted == saved.train.init_from
    if not same and wanted and saved.train.init_from:
        source = lineage.source_of(config)
        there = {record["checksums"]["params"] for record in source.checkpoint_records()}
        respelled = source.root.resolve() == lineage.source_of(saved).root.resolve()
        same = respelled or lineage.of_run(workdir).origin in there
    require(
        same,
        f"{workdir.root} holds a run with a different config: train.init_from is "
        f"{saved.train.init_from!r} there and {wanted!r} here. Choose another --workdir, or set "
        "train.init_from as it is there",
    )


def stepper_with_kernels(config: RunConfig, workdir: Workdir | None = None) -> Stepper:
    stepper = build_stepper(config)
    clips = config.train.batch_size // (jax.device_count() * config.train.accumulation)
    calls = functools.partial(stepper.model.calls, clips, config.data.window)
    if config.train.sharding == "fsdp":
        model, summary = kernel_choice.choose_split(
            stepper.model, config.model.kernels, calls, workdir
        )
    else:
        model, summary = kernel_choice.choose(stepper.model, config.model.kernels, calls, workdir)
    runtime.say(f"Kernels for training: {summary}")
    return replace(stepper, model=model)


def starting_point(
    config: RunConfig, workdir: Workdir, dataset: Dataset
) -> tuple[dict[str, Any], Lineage]:
    """The newest checkpoint, or a fresh optimizer on imported, borrowed or random weights."""
    place = sharding_of(config.train).place
    if workdir.checkpoint_steps():
        newest, before = checkpoints.restore_newest(workdir, place=place), lineage.of_run(workdir)
        if newest.step > 0:
            _require_same_clips(newest.record["data_fingerprint"], config, workdir, dataset)
            return newest.items, before
        params = newest.items["params"]
    elif config.train.init_from:
        step, before = lineage.newest_of_source(config)
        try:
            source = checkpoints.restore(lineage.source_of(config), step, ["params"], place)
        except DamagedError as error:
            raise lineage.damaged_source(config, error) from error
        params = source.items["params"]
    else:
        model, before = build_model(config), Lineage(workdir.seen)
        seed = np.int32(config.seed)
        params = made_in_place(config.train, lambda seed: model.init(stream_key(seed, INIT)), seed)
    return starting_items(params, config.train), before.trained_on(dataset)


def _require_same_clips(
    fingerprint: str, config: RunConfig, workdir: Workdir, dataset: Dataset
) -> None:
    require(
        fingerprint == dataset.fingerprint,
        f"{workdir.root} was trained on other clips than data.name={config.data.name} "
        f"data.path={config.data.path!r} holds now. To train further on these, choose another "
        f"--workdir and set train.init_from={workdir.root}; to use the model as it is, give "
        "--mode=rollout or --mode=evaluate",
    )
