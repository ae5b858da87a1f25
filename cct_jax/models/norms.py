"""Normalisation, with statistics in float32."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from cct_jax.models.config import NORM_GROUPS
from cct_jax.models.convolution import FeatureMaps

PerFrame = Float[Array, "batch time channels"]
Terms = Callable[..., tuple[Array, Array]]
# The sums over each frame's pixels of `terms(*features, *vectors)`
SumOverPixels = Callable[[Terms, Sequence[FeatureMaps], Sequence[PerFrame]], Sequence[PerFrame]]

GROUP_EPS = 1e-6


def layer_norm(
    x: Float[Array, "*rows width"], scale: Array, shift: Array, eps: float
) -> Float[Array, "*rows width"]:
    return (jax.nn.standardize(x.astype(jnp.float32), epsilon=eps) * scale + shift).astype(x.dtype)


def sum_over_pixels(
    terms: Terms, features: Sequence[FeatureMaps], vectors: Sequence[PerFrame]
) -> list[PerFrame]:
    return [term.sum((2, 3)) for term in _at_pixels(terms, features, vectors)]


def group_norm_silu(
    sums: SumOverPixels, across_frames: bool, x: FeatureMaps, *rest: Any
) -> FeatureMaps:
    """Reduces to per-channel moments first, so that pixels see one multiply-add.

    `rest` is the last four arguments of `_slope_and_offset`.
    """
    return _forward(sums, across_frames, x, *rest)[0]


def _forward(sums: SumOverPixels, across_frames: bool, x: FeatureMaps, *rest: Any) -> tuple:
    moments = sums(lambda x: (x, x * x), [x], [])
    # Without the barrier, XLA would work the two vectors out again at every pixel.
    vectors = lax.optimization_barrier(_slope_and_offset(across_frames, x.shape, moments, *rest))
    z = _at_pixels(lambda x, slope, offset: x * slope + offset, [x], vectors)
    return (z * _sigmoid(z)).astype(x.dtype), (x, vectors, moments, rest)


def _backward(sums: SumOverPixels, across_frames: bool, saved: tuple, d_out: FeatureMaps) -> tuple:
    """One pass for two sums and one for the result, where autodiff stores float32 pixels."""
    # The barriers keep XLA from sharing work between passes, which it would do through memory.
    (x, vectors, moments, (*learned, valid)), d_out = lax.optimization_barrier((saved, d_out))

    def terms(x: Array, *others: Array) -> tuple[Array, Array]:
        d_z = _through_silu(x, *others)
        return d_z * x, d_z

    affine = functools.partial(_slope_and_offset, across_frames, x.shape, valid=valid)
    pull_back = jax.vjp(affine, moments, *learned)[1]
    (d_sum, d_squares), *d_learned = pull_back(tuple(sums(terms, [x, d_out], vectors)))

    def d_pixel(x: Array, d_out: Array, slope: Array, offset: Array, *line: Array) -> Array:
        return _through_silu(x, d_out, slope, offset) * slope + line[0] + line[1] * x

    last_pass = lax.optimization_barrier(([x, d_out], [*vectors, d_sum, 2 * d_squares]))
    return _at_pixels(d_pixel, *last_pass).astype(x.dtype), *d_learned, None


with_written_gradient = jax.custom_vjp(group_norm_silu, nondiff_argnums=(0, 1))
with_written_gradient.defvjp(_forward, _backward)


def _slope_and_offset(
    across_frames: bool,
    shape: tuple[int, ...],
    sums: Sequence[PerFrame],
    b_x: Float[Array, " channels"] | None,
    gain: Float[Array, "*frames channels"],
    bias: Float[Array, "*frames channels"],
    valid: Bool[Array, " time"] | None,
) -> tuple[PerFrame, PerFrame]:
    """What turns a pixel into `GroupNorm(x + b_x) * gain + bias`, from the sums of x and x * x."""
    batch, time, height, width, channels = shape
    mean, square = (total / (height * width) for total in sums)
    if b_x is not None:
        mean, square = mean + b_x, square + b_x * (2 * mean + b_x)

    def pooled(moment: PerFrame) -> PerFrame:
        groups = moment.reshape(batch, time, NORM_GROUPS, channels // NORM_GROUPS)
        where = None if valid is None else valid[:, None, None]
        pool = groups.mean((1, 3) if across_frames else 3, keepdims=True, where=where)
        return jnp.broadcast_to(pool, groups.shape).reshape(moment.shape)

    mean, square = pooled(mean), pooled(square)
    variance = jnp.maximum(square - mean * mean, 0) + GROUP_EPS
    spread, mean = variance * lax.rsqrt(variance), mean if b_x is None else mean - b_x
    # Both end in a division, which XLA on a CPU will not repeat at every pixel.
    return gain / spread, (bias * spread - mean * gain) / spread


def _at_pixels(
    function: Callable[..., Any], features: Sequence[FeatureMaps], vectors: Sequence[PerFrame]
) -> Any:
    wide = [array.astype(jnp.float32) for array in features]
    return function(*wide, *[vector[:, :, None, None] for vector in vectors])


def _sigmoid(z: Array) -> Array:
    return 0.5 + 0.5 * jnp.tanh(0.5 * z)  # one instruction on a GPU, and no division


def _through_silu(x: Array, d_out: Array, slope: Array, offset: Array) -> Array:
    z = x * slope + offset
    sigmoid = _sigmoid(z)
    return d_out * sigmoid * (1 + z * (1 - sigmoid))
