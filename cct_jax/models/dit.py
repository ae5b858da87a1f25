"""A diffusion transformer with factorised attention and AdaLN-Zero conditioning per frame."""

import flax.linen as nn
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float, Int

from cct_jax.models.attention import Timeline, Tokens, attend_in_space, attend_with_cache
from cct_jax.models.config import ModelConfig
from cct_jax.models.embeddings import action_codes, grid_positions, sinusoids
from cct_jax.models.norms import layer_norm

LEVEL_FEATURES = 256
XAVIER = nn.initializers.xavier_uniform()
SMALL = nn.initializers.normal(0.02)
ZEROS = nn.initializers.zeros


def dense(x: Array, features: int, name: str, init: nn.initializers.Initializer = XAVIER) -> Array:
    return nn.Dense(features, dtype=x.dtype, kernel_init=init, name=name)(x)


def modulate(x: Tokens, shift: Array, scale: Array) -> Tokens:
    return layer_norm(x, 1 + scale.astype(jnp.float32), shift, eps=1e-6)


class SpatialAttention(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, y: Tokens, timeline: Timeline) -> Tokens:
        qkv = dense(y, 3 * y.shape[-1], "qkv")
        return dense(attend_in_space(qkv, self.heads), y.shape[-1], "out")


class TemporalAttention(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, y: Tokens, timeline: Timeline) -> Tokens:
        qkv = dense(y, 3 * y.shape[-1], "qkv")
        return dense(attend_with_cache(self, qkv, self.heads, timeline.bias), y.shape[-1], "out")


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, y: Tokens, timeline: Timeline) -> Tokens:
        hidden = nn.gelu(dense(y, 4 * y.shape[-1], "widen"), approximate=True)
        return dense(hidden, y.shape[-1], "narrow")


class DiT(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch time height width 3"],
        levels: Int[Array, "batch time"],
        actions: Int[Array, "batch time skip"] | None,
        timeline: Timeline,
    ) -> Float[Array, "batch time height width 3"]:
        sizes = self.config.dit
        width, patch = sizes.width, sizes.patch
        rows, columns = x.shape[2] // patch, x.shape[3] // patch

        embedding = sinusoids(levels, LEVEL_FEATURES).astype(x.dtype)
        embedding = dense(embedding, 4 * width, "level1", SMALL)
        embedding = dense(nn.silu(embedding), width, "level2", SMALL)
        if actions is not None:
            embedding += dense(action_codes(actions).astype(x.dtype), width, "actions")
        # One matmul gives every layer its shift, scale and gate, and the head its shift and scale.
        count = 9 * sizes.depth + 2
        modulation = dense(nn.silu(embedding), count * width, "modulation", ZEROS)
        vectors = iter(jnp.split(modulation[:, :, None], count, axis=-1))

        patches = rearrange(x, "b t (r i) (c j) rgb -> b t (r c) (i j rgb)", i=patch, j=patch)
        h = dense(patches, width, "patches") + grid_positions(rows, columns, width).astype(x.dtype)
        for block in range(sizes.depth):
            for layer in (
                SpatialAttention(sizes.heads, name=f"space{block}"),
                TemporalAttention(sizes.heads, name=f"time{block}"),
                Mlp(name=f"mlp{block}"),
            ):
                shift, scale, gate = next(vectors), next(vectors), next(vectors)
                h += gate * layer(modulate(h, shift, scale), timeline)

        h = dense(modulate(h, *vectors), patches.shape[-1], "head", ZEROS)
        return rearrange(h, "b t (r c) (i j rgb) -> b t (r i) (c j) rgb", r=rows, i=patch, j=patch)
