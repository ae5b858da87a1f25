"""The fused temporal block against XLA: error and time."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from cct_jax.errors import CctError
from cct_jax.models.attention import Timeline, timeline
from cct_jax.models.config import ModelConfig
from cct_jax.models.kernels import tiling
from cct_jax.models.unet_blocks import AttentionBlock
from tools.benchmarks.measure import Bench, Figures, peak_bytes
from tools.benchmarks.table import duration

TOLERANCE = 1.25  # times the error of XLA in bf16


def random_inputs(model: ModelConfig, shape: tuple[int, ...], seed: int = 0) -> tuple[Any, ...]:
    """Parameters, an input and the gradient of the output."""
    rng, width = np.random.default_rng(seed), shape[-1]
    inner = model.unet.heads * model.unet.head_dim

    def normal(*shape: int) -> Array:
        return jnp.asarray(rng.standard_normal(shape, np.float32))

    params = {
        "norm_scale": 1 + normal(width) / 4,
        "norm_bias": normal(width) / 4,
        "qkv_kernel": normal(width, 3 * inner) / width**0.5,
        "out_kernel": normal(inner, width) / inner**0.5,
        "out_bias": normal(width) / 4,
    }
    return params, (normal(*shape) + 0.5).astype(jnp.bfloat16), normal(*shape).astype(jnp.bfloat16)


def forward(model: ModelConfig, frames: Timeline) -> Callable[..., Array]:
    block = AttentionBlock(model, "temporal")
    return jax.jit(lambda params, x: block.apply({"params": params}, x, frames))


def with_gradients(model: ModelConfig, frames: Timeline) -> Callable[..., dict[str, Array]]:
    def run(params: Any, x: Array, d_out: Array) -> dict[str, Array]:
        out, pull_back = jax.vjp(forward(model, frames), params, x)
        d_params, d_x = pull_back(d_out)
        return d_params | {"out": out, "x": d_x}

    return jax.jit(run)


def errors(model: ModelConfig, frames: Timeline, inputs: Any) -> dict[str, tuple[float, float]]:
    """The relative errors of `model` and of XLA against float32, for the output and each gradient.

    They are relative to what the block adds, since the residual would hide them.
    """
    plain = with_gradients(replace(model, fused_kernels=False), frames)
    wide = jax.tree.map(lambda array: array.astype(jnp.float32), inputs)
    with jax.default_matmul_precision("highest"):
        exact = plain(*wide)
    residuals = {"out": wide[1], "x": wide[2]}
    ours, xla = with_gradients(model, frames)(*inputs), plain(*inputs)

    def error(name: str, found: Array) -> float:
        size = jnp.linalg.norm((exact[name] - residuals.get(name, 0)).ravel())
        return float(jnp.linalg.norm((found - exact[name]).ravel()) / size)

    return {name: (error(name, ours[name]), error(name, xla[name])) for name in exact}


def block(bench: Bench, level: int) -> Figures:
    model, window = bench.config.model, bench.config.data.window
    width, size = model.unet.width * 2**level, bench.config.data.resolution // 2**level
    shape = (bench.config.train.batch_size, window, size**2, width)
    obstacle = tiling.on_this_device(shape, model.unet).obstacle(jnp.bfloat16)
    if obstacle and model.fused_kernels:
        raise CctError(obstacle)

    frames, inputs = timeline(window, 0, None, model.causal, 0.0), random_inputs(model, shape)
    one_way, both_ways = forward(model, frames), with_gradients(model, frames)
    figures = bench.time(lambda: both_ways(*inputs))
    figures["forward_seconds"] = bench.time(lambda: one_way(*inputs[:2]))["seconds"]
    figures["peak_bytes"] = peak_bytes()  # before the float32 pass raises it
    figures["errors"] = found = errors(model, frames, inputs)
    for name, (ours, xla) in found.items():
        if not ours <= TOLERANCE * xla:
            raise CctError(f"the error in {name} is {ours:.2g}, and XLA's is {xla:.2g}")
    return figures | {
        "note": f"width {width}; forward {duration(figures['forward_seconds'])}; error "
        f"{found['out'][0]:.4f}, and {found['x'][0]:.4f} in the input's gradient"
    }
