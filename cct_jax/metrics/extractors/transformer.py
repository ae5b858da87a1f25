"""The pre-norm vision transformer that V-JEPA and DINOv2 share."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float

from cct_jax.metrics.extractors import Pixels, Tensors, Videos, from_torch, resize, unit_range

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
EPSILON = 1e-6
# 128 frames at 224x224 are 12,544 tokens, whose attention matrices would take 10 GB at once.
QUERY_CHUNK = 2048

Tokens = Float[Array, "batch _tokens width"]


def normalise(videos: Videos, resolution: int) -> Pixels:
    pixels = resize(unit_range(videos), resolution) if resolution else unit_range(videos)
    return (pixels - IMAGENET_MEAN) / IMAGENET_STD


def layer_norm(x: Tokens, name: str, epsilon: float = EPSILON) -> Tokens:
    # The fast variance, E[x^2] - E[x]^2, loses digits on the large activations of these models.
    return nn.LayerNorm(epsilon, use_fast_variance=False, name=name)(x)


def mlp(x: Tokens) -> Tokens:
    hidden = nn.gelu(nn.Dense(4 * x.shape[-1], name="fc1")(x), approximate=False)
    return nn.Dense(x.shape[-1], name="fc2")(hidden)


def attend(queries: Tokens, keys: Tokens, values: Tokens, heads: int) -> Tokens:
    q, k, v = (rearrange(x, "b n (h d) -> b h n d", h=heads) for x in (queries, keys, values))

    def chunk(q: Array) -> Array:
        return nn.softmax(q * q.shape[-1] ** -0.5 @ k.mT) @ v

    count = q.shape[2]
    chunks = -(-count // QUERY_CHUNK)
    q = jnp.pad(q, ((0, 0), (0, 0), (0, -count % chunks), (0, 0)))
    out = jax.lax.map(chunk, rearrange(q, "b h (c n) d -> c b h n d", c=chunks))
    return rearrange(out, "c b h n d -> b (c n) (h d)")[:, :count]


class Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: Tokens, _: None) -> tuple[Tokens, None]:
        width = x.shape[-1]
        q, k, v = jnp.split(nn.Dense(3 * width, name="qkv")(layer_norm(x, "norm1")), 3, axis=-1)
        x += nn.Dense(width, name="proj")(attend(q, k, v, self.heads))
        return x + mlp(layer_norm(x, "norm2")), None


def encode(x: Tokens, depth: int, heads: int) -> Tokens:
    """The blocks, scanned so that depth costs no compile time, and the final norm."""
    blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=depth)
    return layer_norm(blocks(heads, name="blocks")(x, None)[0], "norm")


def layers(tensors: Tensors, prefix: str, names: dict[str, str]) -> dict[str, np.ndarray]:
    """Flax parameters of PyTorch norms, dense layers and convolutions, by our name to theirs."""
    params = {}
    for name, source in names.items():
        weight = tensors[f"{prefix}{source}.weight"]
        params[f"{name}/bias"] = tensors[f"{prefix}{source}.bias"]
        if weight.ndim == 1:
            params[f"{name}/scale"] = weight
        else:
            params[f"{name}/kernel"] = from_torch(weight)
    return params


def stack_blocks(block: Callable[[int], Tensors], depth: int) -> dict[str, np.ndarray]:
    blocks = [block(i) for i in range(depth)]
    # `np.array` lays the result out in C order, where `np.stack` would need a second copy.
    return {f"blocks/{name}": np.array([each[name] for each in blocks]) for name in blocks[0]}
