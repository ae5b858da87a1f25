"""A diffusion transformer with factorised attention and AdaLN-Zero conditioning per frame."""

import flax.linen as nn
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float, Int

from cct_jax.models import ops
from cct_jax.models.attention import Timeline, cache_of
from cct_jax.models.backbone import BuiltIn
from cct_jax.models.embeddings import grid_positions, sinusoids
from cct_jax.models.ops import Stream, Vectors
from cct_jax.specs import Conditioning

LEVEL_FEATURES = 256
XAVIER = nn.initializers.xavier_uniform()
SMALL = nn.initializers.normal(0.02)
ZEROS = nn.initializers.zeros


def dense(x: Array, features: int, name: str, init: nn.initializers.Initializer = XAVIER) -> Array:
    return nn.Dense(features, dtype=x.dtype, kernel_init=init, name=name)(x)


class Projection(nn.Module):
    """A dense layer's parameters."""

    @nn.compact
    def __call__(self, inputs: int, outputs: int) -> tuple[ops.Matrix, ops.Vector]:
        kernel = self.param("kernel", XAVIER, (inputs, outputs))
        return kernel, self.param("bias", ZEROS, (outputs,))


def attention_layer(width: int) -> ops.Layer:
    qkv, out = Projection(name="qkv"), Projection(name="out")
    return ops.Layer(*qkv(width, 3 * width), *out(width, width))


class SpatialAttention(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, stream: Stream, vectors: Vectors, timeline: Timeline) -> Stream:
        layer = attention_layer(stream.h.shape[-1])
        return ops.through_sublayer(stream, layer, vectors, heads=self.heads)


class TemporalAttention(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, stream: Stream, vectors: Vectors, timeline: Timeline) -> Stream:
        layer, cache = attention_layer(stream.h.shape[-1]), cache_of(self)
        return ops.through_sublayer(stream, layer, vectors, timeline.bias, self.heads, cache)


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, stream: Stream, vectors: Vectors, timeline: Timeline) -> Stream:
        width = stream.h.shape[-1]
        widen, narrow = Projection(name="widen"), Projection(name="narrow")
        layer = ops.Layer(*widen(width, 4 * width), *narrow(4 * width, width))
        return ops.through_sublayer(stream, layer, vectors)


class DiT(BuiltIn):
    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch time height width channels"],
        levels: Int[Array, "batch time"],
        conditioning: Conditioning,
        timeline: Timeline,
    ) -> Float[Array, "batch time height width channels"]:
        sizes = self.config.dit
        width, patch = sizes.width, sizes.patch
        rows, columns = x.shape[2] // patch, x.shape[3] // patch

        embedding = sinusoids(levels, LEVEL_FEATURES).astype(x.dtype)
        embedding = dense(embedding, 4 * width, "level1", SMALL)
        embedding = dense(nn.silu(embedding), width, "level2", SMALL)
        if (actions := conditioning.action_vector) is not None:
            embedding += dense(actions.astype(x.dtype), width, "actions")
        # One matmul gives every layer its shift, scale and gate, and the head its shift and scale.
        count = 9 * sizes.depth + 2
        modulation = dense(nn.silu(embedding), count * width, "modulation", ZEROS)
        vectors = jnp.split(modulation, count, axis=-1)

        patches = rearrange(x, "b t (r i) (c j) rgb -> b t (r c) (i j rgb)", i=patch, j=patch)
        h = dense(patches, width, "patches") + grid_positions(rows, columns, width).astype(x.dtype)
        stream = Stream(h, ops.modulate(h, *vectors[:2]))
        for block in range(sizes.depth):
            for layer in (
                SpatialAttention(sizes.heads, name=f"space{block}"),
                TemporalAttention(sizes.heads, name=f"time{block}"),
                Mlp(name=f"mlp{block}"),
            ):
                stream = layer(stream, Vectors(*vectors[:5]), timeline)
                vectors = vectors[3:]

        h = dense(stream.y, patches.shape[-1], "head", ZEROS)
        return rearrange(h, "b t (r c) (i j rgb) -> b t (r i) (c j) rgb", r=rows, i=patch, j=patch)
