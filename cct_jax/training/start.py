"""What must hold before training, and the state that it starts from."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cct_jax import runtime, settings
from cct_jax.config import RunConfig
from cct_jax.data.datasets import Dataset
from cct_jax.errors import require
from cct_jax.models.network import Network, Params
from cct_jax.training import checkpoints
from cct_jax.training.state import fresh_items
from cct_jax.training.step import INIT, make_stepper, stream_key
from cct_jax.workdir import Workdir


def require_devices_fit(config: RunConfig) -> None:
    train, devices = config.train, jax.device_count()
    parts = devices * train.accumulation
    require(
        train.batch_size % parts == 0,
        f"train.batch_size ({train.batch_size}) does not split over {devices} device(s) and "
        f"train.accumulation={train.accumulation}; use a multiple of {parts}",
    )
    require(
        not train.deterministic or runtime.DETERMINISTIC_FLAG in os.environ.get("XLA_FLAGS", ""),
        f"train.deterministic from Python needs XLA_FLAGS={runtime.DETERMINISTIC_FLAG}, "
        "set before JAX starts",
    )


def starting_items(config: RunConfig, workdir: Workdir, dataset: Dataset) -> dict[str, Any]:
    """The newest checkpoint, or a fresh optimizer on imported, borrowed or random weights."""
    network = make_stepper(config).network
    if workdir.checkpoint_steps():
        newest = checkpoints.restore_newest(workdir)
        if newest.step == 0:
            return fresh_items(newest.items["params"], config.train)
        require(
            newest.data_fingerprint == dataset.fingerprint,
            f"{workdir.root} was trained on other clips than data.name={config.data.name} "
            f"data.path={config.data.path!r} holds now. To train further on these, choose another "
            f"--workdir and set train.init_from={workdir.root}; to use the model as it is, give "
            "--mode=rollout or --mode=evaluate",
        )
        return newest.items
    if config.train.init_from:
        return fresh_items(
            _borrowed(Workdir(Path(config.train.init_from)), config, network), config.train
        )
    return fresh_items(
        jax.device_get(jax.jit(network.init)(stream_key(config.seed, INIT))), config.train
    )


def _borrowed(source: Workdir, config: RunConfig, network: Network) -> Params:
    require(
        source.load_config().diffusion.alpha_bar == config.diffusion.alpha_bar,
        f"train.init_from={source.root} has another noise schedule (diffusion.alpha_bar)",
    )
    params = checkpoints.restore_newest(source).items["params"]
    found, wanted = (
        {name: np.shape(leaf) for name, leaf in settings.flatten(tree).items()}
        for tree in (params, jax.eval_shape(network.init, jax.random.key(0)))
    )
    for name in sorted(found.keys() | wanted.keys()):
        require(
            found.get(name) == wanted.get(name),
            f"train.init_from={source.root} holds another model: {name} is "
            f"{found.get(name, 'absent')} there and {wanted.get(name, 'absent')} here",
        )
    return params
