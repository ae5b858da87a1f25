"""The U-Net's temporal attention block as one kernel forward and one backward.

The backward kernel recomputes the block from its input, so training stores nothing else.
"""

import functools
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import lax
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array, Float

from cct_jax.models.attention import HIDDEN, Tokens
from cct_jax.models.embeddings import frequencies
from cct_jax.models.kernels import tile_ops as ops
from cct_jax.models.kernels.tile_ops import BF16, F32, Ref, Tile
from cct_jax.models.kernels.tiling import ROWS, Tiling

LOG2_E = math.log2(math.e)  # the hardware's exponential has base 2
Bias = Float[Array, "time time"]


class Parameters(NamedTuple):
    scale: Float[Array, " width"]
    shift: Float[Array, " width"]
    w_qkv: Float[Array, "width 3*inner"]
    w_out: Float[Array, "inner width"]
    b_out: Float[Array, " width"]


class Constants(NamedTuple):
    """What every tile reads."""

    parameters: Parameters  # with the matrices in bf16, one for each head
    bias: Float[Array, "rows rows"]  # hides the tile's pixels from each other
    cos: Float[Array, "rows half"]
    sin: Float[Array, "rows half"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def temporal_block(tiling: Tiling, eps: float, x: Tokens, params: Parameters, bias: Bias) -> Tokens:
    """`x + out(attend(qkv(LayerNorm(x))))`. `bias` is a constant, and gets no gradient."""
    return _forward(tiling, eps, x, params, bias)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward(tiling: Tiling, eps: float, x: Tokens, params: Parameters, bias: Bias) -> Tokens:
    buffers = tiling.forward_buffers

    def body(x_ref: Ref, constants: Any, out_ref: Ref, shared: SimpleNamespace) -> None:
        scale, shift, w_qkv, w_out, b_out = constants.parameters
        bias, cos, sin = map(ops.read_table, constants[1:])
        q, k, v = ops.split_qkv(shared.qkv)
        ops.fetch_weights(w_qkv, w_out, shared)

        def work(tile: Array, release: Any) -> None:
            x = ops.read(shared.x)
            normal, _ = ops.standardize(x, eps)
            y = (normal * ops.per_column(scale) + ops.per_column(shift)).astype(BF16)
            release()

            def add_head(head: Array, out: Tile) -> Tile:
                (qkv,) = ops.matmuls((y, shared.w_qkv.at[head]))
                shared.qkv[...] = ops.rotate_queries_and_keys(qkv, cos, sin)
                gpu.commit_smem()
                (logits,) = ops.matmuls((q, ops.transposed(k)))
                weights = ops.softmax_base_2(logits * (LOG2_E * tiling.head_dim**-0.5) + bias)
                (mixed,) = ops.matmuls((weights.astype(BF16), v))
                return ops.add_matmul(out, mixed.astype(BF16), shared.w_out.at[head])

            out = lax.fori_loop(0, tiling.heads, add_head, x + ops.per_column(b_out))
            ops.await_sends()
            shared.result[...] = out.astype(BF16)
            gpu.commit_smem()
            ops.send(tiling, tile, shared.result, out_ref)

        ops.for_each_tile(tiling, buffers, [(x_ref, shared.x)], shared.tile_ready, work)

    kernel = ops.launch(body, tiling, buffers, 1, _per_token(tiling, tiling.width))
    return kernel(_flat(x), _constants(tiling, params, bias)).reshape(x.shape)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(
    tiling: Tiling, eps: float, saved: tuple[Tokens, Parameters, Bias], d_out: Tokens
) -> tuple[Tokens, Parameters, None]:
    x, params, bias = saved
    buffers, logit_scale = tiling.backward_buffers, tiling.head_dim**-0.5

    def body(x_ref: Ref, d_out_ref: Ref, constants: Any, *refs: Any) -> None:
        d_x_ref, y_ref, d_qkv_ref, mixed_ref, sums_ref, shared = refs
        scale, shift, w_qkv, w_out, _ = constants.parameters
        cos, sin = ops.read_table(constants.cos), ops.read_table(constants.sin)
        q, k, v = ops.split_qkv(shared.qkv)
        ops.fetch_weights(w_qkv, w_out, shared)

        def work(tile: Array, release: Any) -> None:
            normal, _ = ops.standardize(ops.read(shared.x), eps)
            # The last tile's y has left: each of its heads awaited earlier sends.
            shared.y[...] = (normal * ops.per_column(scale) + ops.per_column(shift)).astype(BF16)
            gpu.commit_smem()
            ops.send(tiling, tile, shared.y, y_ref)

            def add_head(head: Array, d_y: Tile) -> Tile:
                qkv, d_mixed = ops.matmuls(
                    (shared.y, shared.w_qkv.at[head]),
                    (shared.d_out, ops.transposed(shared.w_out.at[head])),
                )
                ops.await_sends()
                shared.qkv[...] = ops.rotate_queries_and_keys(qkv, cos, sin)
                shared.mixed[...] = d_mixed.astype(BF16)
                gpu.commit_smem()

                logits, d_weights = ops.matmuls(
                    (q, ops.transposed(k)), (shared.mixed, ops.transposed(v))
                )
                bias = ops.read_table(constants.bias)  # no registers are left to keep it in
                weights = ops.softmax_base_2(logits * (LOG2_E * logit_scale) + bias)
                d_weights -= ops.per_row((weights * d_weights).sum(1), weights)
                shared.weights[...] = weights.astype(BF16)
                shared.d_logits[...] = (weights * d_weights * logit_scale).astype(BF16)
                gpu.commit_smem()

                mixed, *d_rotated = ops.matmuls(
                    (shared.weights, v),
                    (shared.d_logits, k),
                    (ops.transposed(shared.d_logits), q),
                    (ops.transposed(shared.weights), shared.mixed),
                )
                # Both buffers are now free to carry results out.
                d_qkv = jnp.concatenate(d_rotated, axis=1)
                shared.qkv[...] = ops.rotate_queries_and_keys(d_qkv, cos, -sin)
                shared.mixed[...] = mixed.astype(BF16)
                gpu.commit_smem()
                ops.send(tiling, tile, shared.qkv, d_qkv_ref, head)
                ops.send(tiling, tile, shared.mixed, mixed_ref, head)
                return ops.add_matmul(d_y, shared.qkv, ops.transposed(shared.w_qkv.at[head]))

            zeros = gpu.layout_cast(jnp.zeros((ROWS, tiling.width), F32), ops.LAYOUT)
            d_y = lax.fori_loop(0, tiling.heads, add_head, zeros)

            # Standardizing again is cheaper than holding its registers through the heads.
            normal, factor = ops.standardize(ops.read(shared.x), eps)
            for index, terms in enumerate((d_y * normal, d_y)):
                shared.sums[index] = terms.sum(0)
            d_normal = d_y * ops.per_column(scale)
            d_x = d_normal - ops.row_mean(d_normal) - normal * ops.row_mean(d_normal * normal)
            d_out = ops.read(shared.d_out)
            shared.sums[2] = d_out.sum(0)
            shared.result[...] = (d_out + d_x * factor).astype(BF16)
            gpu.commit_smem()
            ops.send(tiling, tile, shared.result, d_x_ref)
            gpu.copy_smem_to_gmem(shared.sums, sums_ref.at[tile])
            release()

        inputs = [(x_ref, shared.x), (d_out_ref, shared.d_out)]
        ops.for_each_tile(tiling, buffers, inputs, shared.tile_ready, work)

    width, inner = tiling.width, tiling.heads * tiling.head_dim
    results = [_per_token(tiling, features) for features in (width, width, 3 * inner, inner)]
    results.append(jax.ShapeDtypeStruct((tiling.tiles, 3, width), F32))
    kernel = ops.launch(body, tiling, buffers, 2, results)
    d_x, y, d_qkv, mixed, sums = kernel(_flat(x), _flat(d_out), _constants(tiling, params, bias))

    # The matrices' gradients would take 4 * width registers a thread, so XLA sums them.
    def summed_outer(left: Array, right: Array) -> Array:
        left, right = (side.reshape(tiling.tiles * ROWS, -1) for side in (left, right))
        return jnp.matmul(left.T, right, preferred_element_type=F32)

    d_w_qkv = rearrange(summed_outer(y, d_qkv), "c (h n d) -> c (n h d)", n=3, h=tiling.heads)
    d_scale, d_shift, d_b_out = sums.sum(0)
    grads = Parameters(d_scale, d_shift, d_w_qkv, summed_outer(mixed, d_out), d_b_out)
    return d_x.reshape(x.shape), jax.tree.map(lambda g, p: g.astype(p.dtype), grads, params), None


temporal_block.defvjp(lambda *args: (_forward(*args), args[2:]), _backward)


def _constants(tiling: Tiling, params: Parameters, bias: Bias) -> Constants:
    pixel, frame = np.divmod(np.arange(ROWS), tiling.frames)
    angles = frame[:, None] * frequencies(tiling.head_dim)
    tile_bias = jnp.tile(bias, (tiling.pixels_per_tile,) * 2)
    by_head = Parameters(
        params.scale.astype(F32),
        params.shift.astype(F32),
        rearrange(params.w_qkv.astype(BF16), "c (n h d) -> h c (n d)", n=3, h=tiling.heads),
        rearrange(params.w_out.astype(BF16), "(h d) c -> h d c", h=tiling.heads),
        params.b_out.astype(F32),
    )
    return Constants(
        by_head,
        jnp.where(pixel[:, None] == pixel, LOG2_E * tile_bias, HIDDEN),
        jnp.asarray(np.cos(angles), F32),
        jnp.asarray(np.sin(angles), F32),
    )


def _flat(x: Tokens) -> Float[Array, "batch time pixels*width"]:
    return x.reshape(*x.shape[:2], -1)


def _per_token(tiling: Tiling, features: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((tiling.batch, tiling.frames, tiling.pixels * features), BF16)
