"""Synthetic scenes: a reference identity and a target for each frame, all unit vectors."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from cct_jax.metrics.temporal import unit

MOTIONS = ("smooth", "abrupt", "oscillatory")
AMPLITUDE = 0.3
JITTER = 0.02


class Scene(NamedTuple):
    reference: Float[Array, " dim"]
    targets: Float[Array, "time dim"]


def make_scene(key: PRNGKeyArray, motion: Int[Array, ""] | int, frames: int, dim: int) -> Scene:
    """`motion` indexes MOTIONS."""
    draws = jax.random.normal(key, (2 + 2 * frames, dim))
    reference, direction = unit(draws[:2])
    jitter, jumps = JITTER * draws[2 : 2 + frames], draws[2 + frames :]
    progress = jnp.linspace(0, 1, frames)[:, None]
    smooth = reference + AMPLITUDE * progress * (direction - reference) + jitter
    paths = {
        "smooth": smooth,
        "abrupt": jnp.where(jnp.arange(frames)[:, None] < frames // 2, smooth, jumps),
        "oscillatory": reference + AMPLITUDE * jnp.sin(2 * jnp.pi * progress) * direction + jitter,
    }
    return Scene(reference, unit(jnp.stack([paths[name] for name in MOTIONS])[motion]))
