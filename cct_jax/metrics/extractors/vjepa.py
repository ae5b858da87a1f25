"""V-JEPA's ViT-H/16 with its Something-Something-v2 attentive probe: the features of JEDi."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from cct_jax.metrics.config import EvalConfig
from cct_jax.metrics.extractors import Extractor, Tensors, Videos, WeightFile
from cct_jax.metrics.extractors import transformer as vit

PATCH = (2, 16, 16)
GRID = (8, 14, 14)  # of the stored position table: 16 frames of 224x224
PROBE_EPSILON = 1e-5


class Probe(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: vit.Tokens) -> Float[Array, "batch width"]:
        batch, _, width = x.shape
        query = self.param("query", nn.initializers.zeros, (1, 1, width)).repeat(batch, axis=0)
        pair = nn.Dense(2 * width, name="kv")(vit.layer_norm(x, "norm1", PROBE_EPSILON))
        keys, values = jnp.split(pair, 2, axis=-1)
        pooled = vit.attend(nn.Dense(width, name="q")(query), keys, values, self.heads)
        # Meta's later code skips `proj`. JEDi was released on the version that applies it.
        query += nn.Dense(width, name="proj")(pooled)
        return (query + vit.mlp(vit.layer_norm(query, "norm2", PROBE_EPSILON)))[:, 0]


class VJEPA(nn.Module):
    resolution: int = 224
    width: int = 1280
    depth: int = 32
    heads: int = 16

    @nn.compact
    def __call__(self, videos: Videos) -> Float[Array, "batch features"]:
        pixels = vit.normalise(videos, self.resolution)
        x = nn.Conv(self.width, PATCH, PATCH, "VALID", name="patches")(pixels)
        positions = self.param("positions", nn.initializers.zeros, (*GRID, self.width))
        x += jax.image.resize(positions, x.shape[1:], "trilinear", antialias=False)
        x = vit.encode(x.reshape(len(x), -1, self.width), self.depth, self.heads)
        return Probe(self.heads, name="probe")(x)


def convert(depth: int, tensors: Tensors) -> Tensors:
    encoder, pooler = "target_encoder.module.backbone.", "classifier.module.pooler."
    shared = {"norm1": "norm1", "norm2": "norm2", "fc1": "mlp.fc1", "fc2": "mlp.fc2"}
    block = shared | {"qkv": "attn.qkv", "proj": "attn.proj"}
    probe = shared | {name: f"xattn.{name}" for name in ("q", "kv", "proj")}
    probe = {f"probe/{name}": source for name, source in probe.items()}
    return {
        "positions": tensors[f"{encoder}pos_embed"].reshape(*GRID, -1),
        **vit.layers(tensors, encoder, {"patches": "patch_embed.proj", "norm": "norm"}),
        **vit.stack_blocks(lambda i: vit.layers(tensors, f"{encoder}blocks.{i}.", block), depth),
        "probe/query": tensors[f"{pooler}query_tokens"],
        **vit.layers(tensors, f"{pooler}cross_attention_block.", probe),
    }


# Meta publishes no checksums for these. The hashes of the files used are recorded with each score.
FILES = tuple(
    WeightFile(
        (name,),
        (f"https://dl.fbaipublicfiles.com/jepa/vith16/{name}",),
        None,
        size,
        "CC BY-NC 4.0 (non-commercial use only)",
    )
    for name, size in (("vith16.pth.tar", "about 10 GB"), ("ssv2-probe.pth.tar", "under 1 GB"))
)


def from_module(module: VJEPA) -> Extractor:
    size = module.resolution
    return Extractor(
        "vjepa-vith16-ssv2",
        module,
        "ImageNet statistics, " + (f"bilinear to {size}x{size}" if size else "own size"),
        min_frames=PATCH[0],
        min_size=1 if size else PATCH[1],
        files=FILES,
        convert=functools.partial(convert, module.depth),
    )


def huge(config: EvalConfig) -> Extractor:
    return from_module(VJEPA(config.jedi_resolution))
