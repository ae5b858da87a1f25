"""The U-Net's residual and attention blocks, initialised as PyTorch initialises them."""

import functools
import math
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from cct_jax.models import ops
from cct_jax.models.attention import Timeline, cache_of
from cct_jax.models.config import ModelConfig
from cct_jax.models.convolution import FeatureMaps, convolve


def uniform(fan_in: int) -> nn.initializers.Initializer:
    bound = fan_in**-0.5

    def initialize(key: Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> Array:
        flat = jax.random.uniform(key, (math.prod(shape),), dtype, -bound, bound)
        return flat.reshape(shape)  # a flat draw compiles several times faster

    return initialize


class Weights(nn.Module):
    """The parameters of a dense layer or a convolution. Callers add the bias where it is free."""

    @nn.compact
    def __call__(self, *shape: int) -> tuple[Float[Array, "*inputs outputs"], ops.Vector]:
        init = uniform(math.prod(shape[:-1]))
        return self.param("kernel", init, shape), self.param("bias", init, shape[-1:])


def dense(x: Array, features: int, name: str) -> Array:
    return ops.project(x, *Weights(name=name)(x.shape[-1], features))


def conv(x: FeatureMaps, features: int, name: str, size: int = 3, stride: int = 1) -> FeatureMaps:
    return convolve(x, *Weights(name=name)(size, size, x.shape[-1], features), stride)


class GroupNorm(nn.Module):
    """GroupNorm of `x + b_x`, `* (1 + scale) + shift` if given, and SiLU.

    With `across_frames` the statistics are pooled over the window's valid frames, so that
    later frames move earlier ones. This is the leak that the paper studies.
    """

    across_frames: bool

    @nn.compact
    def __call__(
        self,
        x: FeatureMaps,
        valid: Bool[Array, " keys"] | None,
        modulation: Float[Array, "batch time scales_and_shifts"] | None = None,
        b_x: ops.Vector | None = None,
    ) -> FeatureMaps:
        gain = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        if modulation is not None:
            scale, shift = jnp.split(modulation.astype(jnp.float32), 2, axis=-1)
            gain, bias = gain * (1 + scale), bias * (1 + scale) + shift
        valid = valid if self.across_frames else None
        return ops.group_norm_silu(x, b_x, gain, bias, valid, across_frames=self.across_frames)


class ResidualBlock(nn.Module):
    config: ModelConfig
    features: int

    @nn.compact
    def __call__(
        self,
        x: FeatureMaps,
        embedding: Float[Array, "batch time dim"] | None,
        timeline: Timeline,
        head: tuple[ops.Matrix, ops.Vector] | None = None,
    ) -> FeatureMaps:
        """A `head` is a dense layer to apply last. It needs a block that changes the width."""
        channels, features, across_frames = (
            x.shape[-1],
            self.features,
            self.config.norm == "temporal",
        )
        modulation = None
        if embedding is not None:
            modulation = dense(nn.silu(embedding), 2 * features, "modulation")
        kernel, bias = Weights(name="conv1")(3, 3, channels, features)
        h = convolve(GroupNorm(across_frames, name="norm1")(x, timeline.valid), kernel)
        h = GroupNorm(across_frames, name="norm2")(h, timeline.valid, modulation, bias)

        kernel, bias = Weights(name="conv2")(3, 3, features, features)
        if channels == features:
            return convolve(h, kernel, bias, residual=x)
        w_skip, b_skip = Weights(name="skip")(channels, features)
        bias += b_skip
        if head:  # folded into the weights, so that the wide sum is never made
            fold = functools.partial(jnp.einsum, "io,...i->...o", head[0], precision="highest")
            kernel, w_skip, bias = fold(kernel), fold(w_skip), fold(bias) + head[1]
        return convolve(h, kernel, bias, residual=ops.project(x, w_skip))


class AttentionBlock(nn.Module):
    """`x + out(attend(qkv(LayerNorm(x))))`; the three kinds have the same parameters."""

    config: ModelConfig
    kind: Literal["temporal", "spatial", "linear"]

    @nn.compact
    def __call__(self, x: FeatureMaps, timeline: Timeline) -> FeatureMaps:
        width, heads = x.shape[-1], self.config.unet.heads
        inner = heads * self.config.unet.head_dim
        inputs = (
            x.reshape(*x.shape[:2], -1, width),
            self.param("norm_scale", nn.initializers.ones, (width,)),
            self.param("norm_bias", nn.initializers.zeros, (width,)),
            self.param("qkv_kernel", uniform(width), (width, 3 * inner)),
            self.param("out_kernel", uniform(inner), (inner, width)),
            self.param("out_bias", uniform(inner), (width,)),
        )
        if self.kind == "linear":
            tokens = ops.linear_block(*inputs, heads=heads)
        elif self.kind == "spatial":
            tokens = ops.attention_block(*inputs, None, heads=heads)
        else:
            tokens = ops.attention_block(*inputs, timeline.bias, heads=heads, cache=cache_of(self))
        return tokens.reshape(x.shape)
