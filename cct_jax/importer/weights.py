"""Reads the sizes of Diffusion Forcing's `Unet3D` from its tensors, and renames them to ours."""

import re
from collections.abc import Mapping

import numpy as np
from flax import traverse_util

from cct_jax._support.errors import InputError, require
from cct_jax.assembly import build_model
from cct_jax.config import RunConfig
from cct_jax.models.config import UNetConfig
from cct_jax.models.embeddings import frequencies
from cct_jax.specs import Params

PREFIX = "diffusion_model.model.module."
Tensors = Mapping[str, np.ndarray]

# Applied in order to one of our parameter paths. `up` stages are numbered beforehand.
_RENAMES = [
    (r"^level(\d)/", r"noise_level_pos_embedding.1.linear_\1/"),
    (r"^stem/", "init_conv/"),
    (r"^stem_time/", "init_temporal_attn.wrapper.module.attn_block/"),
    (r"^downsample(\d+)/", r"down_blocks.\1.1.conv/"),
    (r"^upsample(\d+)/", r"up_blocks.\1.4.conv/"),
    (r"^down(\d+)/", r"down_blocks.\1.0/"),
    (r"^up(\d+)/", r"up_blocks.\1/"),
    (r"^middle_block1/", "mid_block.0/"),
    (r"^middle_space/", "mid_block.1.wrapper.module/"),
    (r"^middle_time/", "mid_block.2.wrapper.module.attn_block/"),
    (r"^middle_block2/", "mid_block.3/"),
    (r"^head_block/", "out.0/"),
    (r"^head/", "out.1/"),
    ("/block1/", "/0/"),
    ("/block2/", "/1/"),
    ("/space/", "/2.wrapper.module/"),
    ("/time/", "/3.wrapper.module.attn_block/"),
    ("/norm1/", "/in_layers.0/"),
    ("/conv1/", "/in_layers.2/"),
    ("/norm2/", "/out_layers.0/"),
    ("/conv2/", "/out_layers.2/"),
    ("/modulation/", "/emb_layers.1/"),
    ("/skip/", "/skip_conv/"),
    (r"/norm_(\w+)$", r"/norm/\1"),
    (r"/(qkv|out)_(kernel|bias)$", r"/attn.to_\1/\2"),
    (r"/(kernel|scale)$", "/weight"),
    ("/", "."),
]


def reference_name(path: str, levels: int) -> str:
    """The reference numbers its `up` stages from the lowest resolution, and we from the highest."""
    path = re.sub(r"^(up|upsample)(\d+)", lambda m: f"{m[1]}{levels - 1 - int(m[2])}", path)
    for pattern, replacement in _RENAMES:
        path = re.sub(pattern, replacement, path)
    return PREFIX + path


def infer_sizes(tensors: Tensors) -> UNetConfig:
    def rows(name: str) -> int:
        return len(_tensor(tensors, PREFIX + name))

    def has(start: str) -> bool:
        return any(name.startswith(PREFIX + start) for name in tensors)

    width = rows("init_conv.weight")
    levels = range(next(level for level in range(1, 99) if not has(f"down_blocks.{level}.")))
    rotary = [name for name in tensors if name.endswith(".freqs")]
    head_dim = 2 * len(
        _tensor(tensors, (rotary or [PREFIX + "rotary_time_pos_embedding.freqs"])[0])
    )
    for name in rotary:
        expected = frequencies(head_dim)
        require(
            tensors[name].shape == expected.shape
            and np.allclose(tensors[name], expected, rtol=1e-2),
            f"{name} does not hold the rotary frequencies of base 10,000",
        )
    return UNetConfig(
        width=width,
        multipliers=tuple(rows(f"down_blocks.{i}.0.0.in_layers.2.weight") // width for i in levels),
        heads=rows("mid_block.1.wrapper.module.attn.to_qkv.weight") // (3 * head_dim),
        head_dim=head_dim,
        levels_without_attention=tuple(i for i in levels if not has(f"down_blocks.{i}.0.2.")),
        stem_attention=has("init_temporal_attn."),
    )


def convert(tensors: Tensors, config: RunConfig) -> Params:
    """Float32 parameters. Every tensor under `PREFIX` must be used, and none may be missing."""
    wanted = traverse_util.flatten_dict(build_model(config).param_shapes(), sep="/")
    names = {path: reference_name(path, len(config.model.unet.multipliers)) for path in wanted}
    unused = {name for name in tensors if name.startswith(PREFIX) and not name.endswith(".freqs")}
    params = {}
    for path, name in names.items():
        value = np.asarray(_tensor(tensors, name), np.float32)
        unused.remove(name)
        ours = _in_flax_order(value, wanted[path].ndim)
        require(
            ours.shape == wanted[path].shape,
            f"{name} has shape {value.shape}, which does not fit the other tensors",
        )
        require(np.isfinite(value).all(), f"{name} holds non-finite values")
        if path.endswith("time/qkv_kernel"):
            ours = _pairs_to_halves(ours, config.model.unet.head_dim)
        params[path] = np.ascontiguousarray(ours)
    require(not unused, f"unexpected tensor {', '.join(sorted(unused)[:5])}")
    return traverse_util.unflatten_dict(params, sep="/")


def _tensor(tensors: Tensors, name: str) -> np.ndarray:
    if name not in tensors:
        raise InputError(f"the checkpoint lacks the tensor {name}")
    return tensors[name]


def _in_flax_order(value: np.ndarray, axes: int) -> np.ndarray:
    """(out, in, 1, h, w) to (h, w, in, out); a 1x1 convolution or a Linear to (in, out)."""
    if value.ndim == 5 and axes == 4 and value.shape[2] == 1:
        return value[:, :, 0].transpose(2, 3, 1, 0)
    return value.reshape(len(value), -1).T if axes == 2 else value


def _pairs_to_halves(w_qkv: np.ndarray, head_dim: int) -> np.ndarray:
    """The reference rotates features (2i, 2i + 1), and we (i, i + dim / 2).

    Permuting a head's features alike in q and k leaves their products unchanged.
    """
    qk, v = np.split(w_qkv, [2 * w_qkv.shape[1] // 3], axis=1)
    halves = qk.reshape(len(qk), -1, head_dim // 2, 2).swapaxes(2, 3).reshape(qk.shape)
    return np.concatenate([halves, v], axis=1)
