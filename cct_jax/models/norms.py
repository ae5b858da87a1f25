"""Normalisation, with statistics in float32."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from cct_jax.models.config import NORM_GROUPS


def layer_norm(
    x: Float[Array, "*rows width"], scale: Array, shift: Array, eps: float
) -> Float[Array, "*rows width"]:
    return (jax.nn.standardize(x.astype(jnp.float32), epsilon=eps) * scale + shift).astype(x.dtype)


class GroupNorm(nn.Module):
    """GroupNorm, `* (1 + scale) + shift` if given, and SiLU.

    With `across_frames` the statistics are pooled over the window's valid frames, so that
    later frames move earlier ones. This is the leak that the paper studies.
    """

    across_frames: bool

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch time height width channels"],
        valid: Bool[Array, " time"] | None,
        modulation: Float[Array, "batch time 2*channels"] | None = None,
    ) -> Float[Array, "batch time height width channels"]:
        gain = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        if modulation is not None:
            scale, shift = jnp.split(modulation.astype(jnp.float32), 2, axis=-1)
            gain, bias = gain * (1 + scale), bias * (1 + scale) + shift
        return _group_norm_silu(self.across_frames, x, gain, bias, valid)


@functools.partial(jax.checkpoint, static_argnums=0)
def _group_norm_silu(
    across_frames: bool, x: Array, gain: Array, bias: Array, valid: Array | None
) -> Array:
    """Reduces to per-channel moments first, so that pixels see one multiply-add."""
    batch, time, *_, channels = x.shape
    wide = x.astype(jnp.float32)
    moments = jnp.stack([wide.mean((2, 3)), jnp.square(wide).mean((2, 3))])
    moments = moments.reshape(2, batch, time, NORM_GROUPS, -1).mean(-1)
    if across_frames:
        moments = moments.mean(2, keepdims=True, where=None if valid is None else valid[:, None])
    mean, mean_square = jnp.repeat(moments, channels // NORM_GROUPS, axis=-1)
    slope = gain * jax.lax.rsqrt(jnp.maximum(mean_square - jnp.square(mean), 0) + 1e-6)
    offset = bias - mean * slope
    return nn.silu(wide * slope[:, :, None, None] + offset[:, :, None, None]).astype(x.dtype)
