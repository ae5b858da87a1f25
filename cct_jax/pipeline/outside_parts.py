"""Holds every outside part that some stages will run to its contract, before any of them starts."""

from collections.abc import Collection

from cct_jax._support import part_names
from cct_jax.assembly import check_parts
from cct_jax.config import RunConfig
from cct_jax.metrics.outside import check_metric


def check(config: RunConfig, modes: Collection[str]) -> None:
    training = "train" in modes
    if training or "rollout" in modes:
        check_parts(config, training)
    if "evaluate" in modes:
        frames = min(config.rollout.horizon, config.eval.segment)
        for name in config.eval.metrics:
            check_metric(name, resolution=min(config.data.frames[:2]), frames=frames)
    if training and part_names.is_outside(config.data.name):
        from cct_jax.data.sources.outside import check_dataset  # The store is slow to import.

        check_dataset(config.data.name, config=config.data)
