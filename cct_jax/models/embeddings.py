"""Sinusoids for noise levels and for positions in space and time."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real


def frequencies(features: int) -> Float[np.ndarray, " half"]:
    half = features // 2
    return 1e4 ** (-np.arange(half) / half)


def sinusoids(positions: Real[Array, "*shape"], features: int) -> Float[Array, "*shape features"]:
    angles = positions.astype(jnp.float32)[..., None] * frequencies(features).astype(np.float32)
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)


def grid_positions(rows: int, columns: int, features: int) -> Float[Array, "cells features"]:
    cells = jnp.arange(rows * columns)
    return jnp.concatenate(
        [sinusoids(axis, features // 2) for axis in divmod(cells, columns)], axis=-1
    )


def rotate(
    x: Float[Array, "*rows time dim"], first_position: int = 0
) -> Float[Array, "*rows time dim"]:
    """Rotary positions in time. Feature i pairs with i + dim / 2, which needs no shuffle."""
    positions = first_position + np.arange(x.shape[-2])
    angles = positions[:, None] * frequencies(x.shape[-1])
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    first, second = jnp.split(x, 2, axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)
