"""DINOv2-small, whose class token describes one frame for the consistency metrics."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from cct_jax.metrics import temporal
from cct_jax.metrics.config import EvalConfig
from cct_jax.metrics.extractors import (
    Extractor,
    SelfTest,
    Tensors,
    Videos,
    WeightFile,
    black_and_white,
)
from cct_jax.metrics.extractors import transformer as vit

WIDTH, DEPTH, HEADS, PATCH, GRID = 384, 12, 6, 14, 37


def bicubic_matrix(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """PyTorch's bicubic resize. JAX's has another kernel (a = -0.5) and another rule at edges."""
    a = -0.75
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres) + np.arange(-1, 3)
    d = np.abs(taps - centres)
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4))
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1).astype(int)])


class DINOv2(nn.Module):
    resolution: int = 224

    @nn.compact
    def __call__(self, videos: Videos) -> Float[Array, "batch features"]:
        frames = vit.normalise(videos, self.resolution)[:, 0]  # each video is one frame
        x = nn.Conv(WIDTH, (PATCH, PATCH), PATCH, "VALID", name="patches")(frames)
        positions = self.param("positions", nn.initializers.zeros, (GRID, GRID, WIDTH))
        shrink = bicubic_matrix(GRID, x.shape[1])
        x += jnp.einsum("ai,bj,ijc->abc", shrink, shrink, positions)
        token = self.param("class_token", nn.initializers.zeros, (1, 1, WIDTH))
        x = jnp.concatenate([token.repeat(len(x), axis=0), x.reshape(len(x), -1, WIDTH)], axis=1)
        return vit.encode(x, DEPTH, HEADS)[:, 0]


def convert(tensors: Tensors) -> Tensors:
    def block(i: int) -> Tensors:
        prefix = f"encoder.layer.{i}."
        names = {"norm1": "norm1", "norm2": "norm2", "fc1": "mlp.fc1", "fc2": "mlp.fc2"}
        params = vit.layers(tensors, prefix, names | {"proj": "attention.output.dense"})
        split = {name: f"attention.attention.{name}" for name in ("query", "key", "value")}
        parts = vit.layers(tensors, prefix, split)
        for kind in ("kernel", "bias"):
            params[f"qkv/{kind}"] = np.concatenate([parts[f"{n}/{kind}"] for n in split], axis=-1)
            # LayerScale multiplies a dense layer's output, so it folds into that layer.
            for name, scale in (("proj", "layer_scale1"), ("fc2", "layer_scale2")):
                key = f"{name}/{kind}"
                params[key] = params[key] * tensors[f"{prefix}{scale}.lambda1"]
        return params

    positions = tensors["embeddings.position_embeddings"]
    ends = {"patches": "embeddings.patch_embeddings.projection", "norm": "layernorm"}
    return {
        "class_token": tensors["embeddings.cls_token"] + positions[:, :1],
        "positions": positions[:, 1:].reshape(GRID, GRID, -1),
        **vit.layers(tensors, "", ends),
        **vit.stack_blocks(block, DEPTH),
    }


FILE = WeightFile(
    ("dinov2-small.safetensors",),
    ("hf:facebook/dinov2-small/model.safetensors",),
    "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    "88 MB",
    "Apache-2.0",
)
# The distance between a black and a white frame of 56x56, as `transformers` gives it.
SELF_TEST = SelfTest(
    lambda: black_and_white(1, 56),
    lambda out: np.sqrt(np.sum((out[0] - out[1]) ** 2)),
    36.21329,
    DINOv2(56),
)


def small(config: EvalConfig) -> Extractor:
    size = config.dinov2_resolution
    return Extractor(
        "dinov2-small",
        DINOv2(size),
        f"ImageNet statistics, bilinear to {size}x{size}; class token at unit length",
        min_frames=temporal.MIN_FRAMES,
        files=(FILE,),
        convert=convert,
        self_test=SELF_TEST,
    )
