"""Does a model use its context? The loss on one fixed frame, as the context changes."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int, UInt8

from cct_jax.diffusion.schedule import CLEAN, Schedule, to_signed
from cct_jax.metrics import statistics

CONDITIONS = ("true", "shuffled", "other_clip")
Clips = UInt8[np.ndarray, "batch window height width 3"]
Losses = Float[np.ndarray, "conditions lengths clips"]


def context_lengths(window: int) -> list[int]:
    """0, 1, 2, 4 and so on, up to all the frames before the target."""
    return sorted({0, window - 1, *(2**i for i in range((window - 1).bit_length()))} - {window})


def context_losses(
    denoise: Partial,
    schedule: Schedule,
    level: int,
    clips: Clips,
    other_clips: Clips,
    actions: Int[np.ndarray, "batch window skip"],
    indices: Iterable[int],
) -> Losses:
    """The loss on each clip's last frame. `denoise(x, levels, actions, valid)` predicts v.

    A clip's noise and shuffles come from its index, and are the same under every condition.
    """
    window = clips.shape[1]
    rngs = [np.random.default_rng(index) for index in indices]
    noise = np.stack([rng.standard_normal((1, *clips.shape[2:]), np.float32) for rng in rngs])
    losses = []
    for length in context_lengths(window):
        first = window - 1 - length
        orders = [[*range(first), *(first + _reordered(rng, length))] for rng in rngs]
        shuffled = np.stack([clip[order] for clip, order in zip(clips, orders, strict=True)])
        valid = np.arange(window) >= first
        losses.append(
            [
                _loss(schedule, denoise, context, clips[:, -1:], noise, level, actions, valid)
                for context in (clips[:, :-1], shuffled, other_clips[:, :-1])
            ]
        )
    return np.array(losses, float).swapaxes(0, 1)


def summarise(losses: Losses, window: int, level: int) -> dict[str, Any]:
    """Means over clips with 95% t intervals. Gaps to the true context are paired on clips."""
    by_condition = dict(zip(CONDITIONS, losses, strict=True))
    gaps = {name: by_condition[name] - by_condition["true"] for name in CONDITIONS[1:]}
    return {
        "clips": losses.shape[-1],
        "level": level,
        "context_frames": context_lengths(window),
        "loss": {name: list(map(_estimate, rows)) for name, rows in by_condition.items()},
        "gap_to_true": {name: list(map(_estimate, rows)) for name, rows in gaps.items()},
    }


def _estimate(values: Float[np.ndarray, " clips"]) -> dict[str, Any]:
    mean, clips = values.mean(), len(values)
    margin = statistics.margin(values.std(ddof=1) / clips**0.5, clips)
    return {"value": float(mean), "interval": [float(mean - margin), float(mean + margin)]}


def _reordered(rng: np.random.Generator, length: int) -> Int[np.ndarray, " length"]:
    """A permutation that is not the identity, where there is one."""
    order = rng.permutation(length)
    return order[::-1] if (order == np.arange(length)).all() else order


@jax.jit(static_argnums=0)
def _loss(
    schedule: Schedule,
    denoise: Partial,
    context: Array,
    target: Array,
    noise: Array,
    level: Int[Array, ""],
    actions: Array,
    valid: Bool[Array, " window"],
) -> Float[Array, " batch"]:
    target, levels = to_signed(target), jnp.full((len(target), 1), level)
    shown, shown_levels = schedule.stabilize(to_signed(context), jnp.full(context.shape[:2], CLEAN))
    x = jnp.concatenate([shown, schedule.add_noise(target, levels, noise)], axis=1)
    v = denoise(x, jnp.concatenate([shown_levels, levels], axis=1), actions, valid)[:, -1:]
    return jnp.square(v - schedule.velocity(target, levels, noise)).mean((1, 2, 3, 4))
