"""Attention over at most 64 tokens, in space or in time, from packed qkv of any width.

A block takes one tile and one pair of heads. It adds the bias of qkv and sums that bias's
gradient, which XLA would do in passes of their own.
"""

import functools
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as gpu

from cct_jax.models.attention import LogitBias, Packed, Tokens
from cct_jax.models.dispatch import Card
from cct_jax.models.kernels import head_pairs, tiles
from cct_jax.models.kernels.head_pairs import DIM, PAIR
from cct_jax.models.kernels.launch import buffer, launch
from cct_jax.models.kernels.tiles import F32, ROWS, Ref
from cct_jax.models.kernels.tiling import Tiling
from cct_jax.models.ops import Hidden

Inputs = tuple[Packed, Hidden | None, LogitBias | None]


def attend(card: Card, *inputs: Any, heads: int) -> Tokens:
    head_pairs.count(inputs[0].shape[-1] // 3, heads)
    return _attend(card, inputs)


@functools.partial(jax.jit, static_argnums=0)
def _forward(card: Card, inputs: Inputs) -> Tokens:
    tiling, inner, grid, given = _arranged(*inputs)

    def body(given: Any, results: Any, shared: Any) -> None:
        q, k, v = _fetch_qkv(tiling, inner, given, shared)
        tiles.write((q, head_pairs.attend(tiles.read(q), k, v, given.tables)))
        tiling.send(lax.axis_index("tile"), q, results.mixed, lax.axis_index("pair") * PAIR)

    scratch = {
        "qkv": buffer(3, ROWS, PAIR, columns=DIM),
        "ready": gpu.Barrier(num_arrivals=3 * tiling.copies),
    }
    found = launch(card, body, grid, given, {"mixed": tiling.result(inner)}, scratch)
    return tiling.tokens(found.mixed)


@functools.partial(jax.jit, static_argnums=0)
def _backward(card: Card, inputs: Inputs, d_mixed: Tokens) -> tuple[Inputs]:
    tiling, inner, grid, given = _arranged(*inputs)
    biased = given["b_qkv"] is not None

    def body(given: Any, results: Any, shared: Any) -> None:
        tile, pair = map(lax.axis_index, grid)
        tiling.fetch(tile, given.d_mixed, shared.d_mixed, shared.ready, pair * PAIR)
        qkv = _fetch_qkv(tiling, inner, given, shared)
        for head in range(2):
            grads = head_pairs.gradients(head, shared, given.tables)
            tiles.write(*zip(head_pairs.of_head(head, *qkv), grads, strict=True))
            for i, grad in enumerate(grads if biased else ()):
                results.sums[tile, i, tiles.span(2 * pair + head, DIM)] = grad.sum(0)
        for i, d_part in enumerate(qkv):
            tiling.send(tile, d_part, results.d_qkv, i * inner + pair * PAIR)

    results = {"d_qkv": tiling.result(3 * inner)}
    if biased:
        results["sums"] = jax.ShapeDtypeStruct((tiling.tiles, 3, inner), F32)
    scratch = head_pairs.gradient_buffers(DIM)
    scratch["ready"] = gpu.Barrier(num_arrivals=4 * tiling.copies)
    found = launch(card, body, grid, given | {"d_mixed": tiling.view(d_mixed)}, results, scratch)
    return ((tiling.tokens(found.d_qkv), found.sums.sum(0).ravel() if biased else None, None),)


_attend = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_attend.defvjp(lambda card, inputs: (_forward(card, inputs), inputs), _backward)


def _arranged(
    qkv: Packed, b_qkv: Hidden | None, logit_bias: LogitBias | None
) -> tuple[Tiling, int, dict[str, int], dict[str, Any]]:
    tiling, inner = Tiling.of(qkv, temporal=logit_bias is not None), qkv.shape[-1] // 3
    tables = head_pairs.make_tables(tiling, logit_bias)
    given = {"qkv": tiling.view(qkv), "b_qkv": b_qkv, "tables": tables}
    return tiling, inner, {"tile": tiling.tiles, "pair": inner // PAIR}, given


def _fetch_qkv(tiling: Tiling, inner: int, given: Any, shared: Any) -> list[Ref]:
    """The block's q, k and v in shared memory, with their biases and rotations."""
    parts = [shared.qkv.at[i] for i in range(3)]
    places = [i * inner // PAIR + lax.axis_index("pair") for i in range(3)]
    for part, place in zip(parts, places, strict=True):
        tiling.fetch(lax.axis_index("tile"), given.qkv, part, shared.ready, place * PAIR)
    gpu.barrier_wait(shared.ready)
    for i, (part, place) in enumerate(zip(parts, places, strict=True)):
        values = tiles.read(part)
        if given.b_qkv is not None:
            values += tiles.per_column(given.b_qkv.at[tiles.span(place, PAIR)])
        tiles.write((part, values if i == 2 else head_pairs.rotate(values, given.tables)))
    return parts
