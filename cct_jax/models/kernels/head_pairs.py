"""Softmax attention among a tile's tokens, for two heads side by side."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from cct_jax.models.attention import HIDDEN, LogitBias
from cct_jax.models.dispatch import need
from cct_jax.models.embeddings import frequencies
from cct_jax.models.kernels import tiles
from cct_jax.models.kernels.launch import buffer
from cct_jax.models.kernels.tiles import BF16, F32, LOG2_E, ROWS, Ref, Tile, transposed
from cct_jax.models.kernels.tiling import Tiling

DIM = 32  # of a head
PAIR = 2 * DIM  # two heads fill the 64 rows of a transposed matmul
SCALE = DIM**-0.5


class Tables(NamedTuple):
    """What is the same for every tile. They are read at each use, to spare registers."""

    bias: Float[Array, "rows rows"] | None  # over SCALE; hides the tile's sequences from each other
    cos: Float[Array, "rows half"] | None  # None in space, which has no rotary positions
    sin: Float[Array, "rows half"] | None


def count(inner: int, heads: int) -> int:
    need(inner == heads * DIM and heads % 2 == 0, f"an even number of heads of {DIM}")
    return heads // 2


def make_tables(tiling: Tiling, bias: LogitBias | None) -> Tables:
    length = tiling.frames if tiling.temporal else tiling.pixels
    need(ROWS % length == 0, f"frames whose tokens divide {ROWS}")
    sequence, position = np.divmod(np.arange(ROWS), length)
    together = sequence[:, None] == sequence
    if bias is None:
        return Tables(None if together.all() else jnp.where(together, 0, F32(HIDDEN)), None, None)
    angles = position[:, None] * frequencies(DIM)
    return Tables(
        jnp.where(together, jnp.tile(bias, (tiling.copies,) * 2) / SCALE, HIDDEN),
        jnp.asarray(np.cos(angles), F32),
        jnp.asarray(np.sin(angles), F32),
    )


def rotate(x: Tile, tables: Tables, back: bool = False) -> Tile:
    """Of one head or several. A thread holds feature i with i + DIM / 2, so nothing is shuffled."""
    if tables.cos is None:
        return x
    cos, sin = tiles.read_global(tables.cos), tiles.read_global(tables.sin)
    sin = -sin if back else sin
    halves, rotated = tiles.split_columns(x, DIM // 2), []
    for first, second in zip(halves[::2], halves[1::2], strict=True):
        rotated += [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, axis=1)


def of_head(head: Array | int, *buffers: Ref) -> list[Ref]:
    return [buffer.at[:, tiles.span(head, DIM)] for buffer in buffers]


def _weights(q: Tile | Ref, k: Ref, tables: Tables) -> Tile:
    if tables.bias is None:
        (logits,) = tiles.matmuls((q, transposed(k)))
    else:  # the sum starts from the bias, which so takes no registers of its own
        (logits,) = tiles.add_matmuls((tiles.read_global(tables.bias), (q, transposed(k))))
    return tiles.softmax_base_2(logits * (LOG2_E * SCALE))


def attend(q: Tile, k: Ref, v: Ref, tables: Tables) -> Tile:
    """From rotated queries and keys."""
    mixed = []
    for head, query in enumerate(tiles.split_columns(q.astype(BF16), DIM)):
        key, value = of_head(head, k, v)
        weights = _weights(query, key, tables).astype(BF16)
        mixed.append(tiles.matmuls((weights, value))[0].astype(BF16))
    return jnp.concatenate(mixed, axis=1)


def gradient_buffers(columns: int) -> dict[str, Any]:
    square = buffer(ROWS, ROWS, columns=columns)
    qkv = buffer(3, ROWS, PAIR, columns=columns)
    return {"qkv": qkv, "d_mixed": square, "weights": square, "d_logits": square}


def gradients(head: Array | int, shared: Any, tables: Tables) -> list[Tile]:
    """One head's gradients for q and k before their rotation, and for v.

    `shared` has the `gradient_buffers`, with `qkv` rotated and `d_mixed` filled. The head's
    attention weights are left in `weights`.
    """
    q, k, v, d_mixed = of_head(head, *[shared.qkv.at[i] for i in range(3)], shared.d_mixed)
    weights = _weights(q, k, tables)
    (d_weights,) = tiles.matmuls((d_mixed, transposed(v)))
    d_logits = tiles.through_softmax(d_weights, weights) * SCALE
    tiles.write((shared.weights, weights), (shared.d_logits, d_logits))
    d_q, d_k, d_v = tiles.matmuls(
        (shared.d_logits, k),
        (transposed(shared.d_logits), q),
        (transposed(shared.weights), d_mixed),
    )
    return [rotate(d_q, tables, back=True), rotate(d_k, tables, back=True), d_v]
