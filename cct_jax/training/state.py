"""Everything that a train step changes, and its plain form for checkpoints."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int

from cct_jax.specs import Params
from cct_jax.training.config import TrainConfig

_ADAM_FIELDS = ("mu", "nu")
_COUNTERS = ("step", "skipped", "skipped_in_a_row", "loss_scale", "steps_at_scale")


class TrainState(NamedTuple):
    params: Params
    ema: Params | None
    optimizer: optax.OptState
    step: Int[Array, ""]  # batches seen, skipped ones included
    skipped: Int[Array, ""]
    skipped_in_a_row: Int[Array, ""]
    loss_scale: Float[Array, ""]
    steps_at_scale: Int[Array, ""]


def global_norm(grads: Params) -> Float[Array, ""]:
    """The many small vectors are joined first, so that a GPU sums them in one launch."""
    leaves = jax.tree.leaves(grads)
    vectors, _ = ravel_pytree([leaf for leaf in leaves if leaf.ndim == 1])
    return optax.tree.norm([vectors, *(leaf for leaf in leaves if leaf.ndim != 1)])


def make_optimizer(config: TrainConfig) -> optax.GradientTransformation:
    def learning_rate(updates: Array) -> Array:
        return config.learning_rate * jnp.minimum(1, (updates + 1) / max(config.warmup_steps, 1))

    def clip(grads: Params, params: Params) -> Params:
        """optax's own divides every value by the norm, which on a CPU is a pass of its own."""
        return optax.tree.scale(jnp.minimum(1, config.clip_norm / global_norm(grads)), grads)

    return optax.chain(
        optax.stateless(clip),
        optax.adamw(learning_rate, config.beta1, config.beta2, weight_decay=config.weight_decay),
    )


def fresh_items(params: Params, config: TrainConfig) -> dict[str, Any]:
    """The checkpoint items of a run that starts from `params`."""
    counters: dict[str, np.ndarray] = {name: np.zeros((), np.int32) for name in _COUNTERS}
    counters["loss_scale"] = np.array(2**15 if config.precision == "fp16" else 1, np.float32)
    moments = {name: jax.tree.map(np.zeros_like, params) for name in _ADAM_FIELDS}
    return {"params": params, "optimizer": moments | counters} | (
        {"ema": params} if config.ema_decay else {}
    )


def _of_optax(path: tuple, value: Any) -> bool:
    """A backbone may have a parameter that is named `mu` or `count` too."""
    return not any(isinstance(key, jax.tree_util.DictKey) for key in path)


def to_items(state: TrainState) -> dict[str, Any]:
    """Host copies under names of our own, which do not move when optax changes its classes."""
    find = functools.partial(optax.tree_utils.tree_get, state.optimizer, filtering=_of_optax)
    moments = {name: find(name) for name in _ADAM_FIELDS}
    counters = {name: getattr(state, name) for name in _COUNTERS}
    items = {"params": state.params, "ema": state.ema, "optimizer": moments | counters}
    # A real copy: on a CPU, device_get gives a view of memory that the next step reuses.
    return {name: jax.tree.map(np.array, jax.device_get(v)) for name, v in items.items() if v}


def from_items(items: dict[str, Any], config: TrainConfig) -> TrainState:
    saved = items["optimizer"]
    optimizer = optax.tree_utils.tree_set(
        jax.eval_shape(make_optimizer(config).init, items["params"]),
        _of_optax,
        count=saved["step"] - saved["skipped"],
        **{name: saved[name] for name in _ADAM_FIELDS},
    )
    counters = {name: saved[name] for name in _COUNTERS}
    state = TrainState(items["params"], items.get("ema"), optimizer, **counters)
    return jax.tree.map(np.array, state)  # no two leaves of a donated state may share memory
