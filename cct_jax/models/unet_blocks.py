"""The U-Net's residual and attention blocks, initialised as PyTorch initialises them."""

import math
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from cct_jax.models import attention
from cct_jax.models.attention import Timeline
from cct_jax.models.config import ModelConfig
from cct_jax.models.kernels import tiling
from cct_jax.models.norms import GroupNorm, layer_norm

Features = Float[Array, "batch time height width channels"]

NORM_EPS = 1e-5


def uniform(fan_in: int) -> nn.initializers.Initializer:
    bound = fan_in**-0.5

    def initialize(key: Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> Array:
        flat = jax.random.uniform(key, (math.prod(shape),), dtype, -bound, bound)
        return flat.reshape(shape)  # a flat draw compiles several times faster

    return initialize


def dense(x: Array, features: int, name: str) -> Array:
    init = uniform(x.shape[-1])
    return nn.Dense(features, dtype=x.dtype, kernel_init=init, bias_init=init, name=name)(x)


def conv(x: Features, features: int, name: str, size: int = 3, stride: int = 1) -> Features:
    init = uniform(x.shape[-1] * size**2)
    return nn.Conv(
        features,
        (size, size),
        stride,
        padding=size // 2,  # not SAME, which pads one side only at stride 2
        dtype=x.dtype,
        kernel_init=init,
        bias_init=init,
        name=name,
    )(x)


class ResidualBlock(nn.Module):
    config: ModelConfig
    features: int

    @nn.compact
    def __call__(
        self, x: Features, embedding: Float[Array, "batch time dim"] | None, timeline: Timeline
    ) -> Features:
        across_frames = self.config.norm == "temporal"
        modulation = None
        if embedding is not None:
            modulation = dense(nn.silu(embedding), 2 * self.features, "modulation")
        h = GroupNorm(across_frames, name="norm1")(x, timeline.valid)
        h = conv(h, self.features, "conv1")
        h = GroupNorm(across_frames, name="norm2")(h, timeline.valid, modulation)
        h = conv(h, self.features, "conv2")
        return h + (x if x.shape[-1] == self.features else dense(x, self.features, "skip"))


class AttentionBlock(nn.Module):
    """`x + out(attend(qkv(LayerNorm(x))))`; the three kinds have the same parameters."""

    config: ModelConfig
    kind: Literal["temporal", "spatial", "linear"]

    @nn.compact
    def __call__(self, x: Features, timeline: Timeline) -> Features:
        width, heads = x.shape[-1], self.config.unet.heads
        inner = heads * self.config.unet.head_dim
        scale = self.param("norm_scale", nn.initializers.ones, (width,))
        shift = self.param("norm_bias", nn.initializers.zeros, (width,))
        w_qkv = self.param("qkv_kernel", uniform(width), (width, 3 * inner)).astype(x.dtype)
        w_out = self.param("out_kernel", uniform(inner), (inner, width)).astype(x.dtype)
        b_out = self.param("out_bias", uniform(inner), (width,)).astype(x.dtype)

        tokens = x.reshape(*x.shape[:2], -1, width)
        if tiles := self._fused_tiling(tokens):
            from cct_jax.models.kernels.temporal import Parameters, temporal_block

            params = Parameters(scale, shift, w_qkv, w_out, b_out)
            return temporal_block(tiles, NORM_EPS, tokens, params, timeline.bias).reshape(x.shape)

        y = layer_norm(tokens, scale, shift, NORM_EPS)
        if self.kind == "linear":
            update = attention.attend_linearly(y, w_qkv, w_out, heads)
        elif self.kind == "spatial":
            update = attention.attend_in_space(y @ w_qkv, heads) @ w_out
        else:
            update = attention.attend_with_cache(self, y @ w_qkv, heads, timeline.bias) @ w_out
        return (tokens + update + b_out).reshape(x.shape)

    def _fused_tiling(self, tokens: attention.Tokens) -> tiling.Tiling | None:
        """How the fused kernel would run this call, or None where XLA must."""
        cache = attention.CACHE
        uses_cache = self.has_variable(cache, "past") or self.is_mutable_collection(cache)
        if not self.config.fused_kernels or self.kind != "temporal" or uses_cache:
            return None
        tiles = tiling.on_this_device(tokens.shape, self.config.unet)
        return None if tiles.obstacle(tokens.dtype) else tiles
