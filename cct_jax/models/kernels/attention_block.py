"""The U-Net's attention block, from LayerNorm to residual.

Its blocks all run at once, keep the weights and loop over tiles. The backward kernel recomputes
everything from the block's input, so training stores nothing else. It is launched once for each
pair of heads, since a thread's registers hold only one pair's weight gradients.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array

from cct_jax.models.attention import LogitBias, Tokens
from cct_jax.models.dispatch import Card, for_training, need
from cct_jax.models.kernels import head_pairs, tiles
from cct_jax.models.kernels.head_pairs import PAIR
from cct_jax.models.kernels.launch import NARROW, Scratch, buffer, launch, resident_blocks
from cct_jax.models.kernels.sublayer import sublayer
from cct_jax.models.kernels.tiles import BF16, F32, ROWS, Ref, Tile, transposed
from cct_jax.models.kernels.tiling import Tiling
from cct_jax.models.ops import UNET_EPS, Layer, MatrixIn, MatrixOut, Vector

MAX_WIDTH = 96
MAX_SUMMED_WIDTH = 48  # past this, registers cannot hold the weight gradients, and XLA sums them


class Parameters(NamedTuple):
    scale: Vector
    shift: Vector
    w_qkv: MatrixIn
    w_out: MatrixOut
    b_out: Vector


def attention_block(card: Card, x: Tokens, *arrays: Any, heads: int) -> Tokens:
    params, width = Parameters(*arrays[:-1]), x.shape[-1]
    head_pairs.count(len(params.w_out), heads)
    if width > MAX_WIDTH and not for_training():
        return _as_sublayer(card, x, params, arrays[-1], heads)
    need(width % NARROW == 0 and width <= MAX_WIDTH, f"a multiple of 16 up to {MAX_WIDTH} as width")
    return _block(card, x, params, arrays[-1])


def _as_sublayer(
    card: Card, x: Tokens, params: Parameters, logit_bias: LogitBias | None, heads: int
) -> Tokens:
    """The DiT's kernel streams its weights, and so fits wider blocks, but has no gradient."""
    vectors = [params.shift, params.scale - 1, jnp.ones_like(params.scale)]
    vectors = [jnp.broadcast_to(vector, (*x.shape[:2], len(vector))) for vector in vectors]
    layer = Layer(params.w_qkv, jnp.zeros(params.w_qkv.shape[1]), params.w_out, params.b_out)
    return sublayer(card, x, *layer, *vectors, logit_bias, heads=heads, eps=UNET_EPS)


@functools.partial(jax.jit, static_argnums=0)
def _forward(card: Card, x: Tokens, params: Parameters, logit_bias: LogitBias | None) -> Tokens:
    tiling, given = _arranged(x, params, logit_bias)
    pairs, width = len(given["matrices"]), x.shape[-1]
    scratch = _buffers(tiling, width, pairs, ["x"], ["result"])
    scratch["kv"] = buffer(2, ROWS, PAIR, columns=NARROW)
    blocks = _blocks(card, tiling, scratch)

    def body(given: Any, results: Any, shared: Any) -> None:
        def work(tile: Array, release: Callable[[], None], _: None) -> None:
            x = tiles.read(shared.x)
            y = _normalised(x, given).astype(BF16)
            release()

            def add_pair(pair: Array, out: Tile) -> Tile:
                *w_qkv, w_out = (shared.matrices.at[4 * pair + i] for i in range(4))
                q, k, v = tiles.matmuls(*[(y, transposed(w)) for w in w_qkv])
                keys, values = shared.kv.at[0], shared.kv.at[1]
                tiles.write((keys, head_pairs.rotate(k, given.tables)), (values, v))
                q = head_pairs.rotate(q, given.tables)
                mixed = head_pairs.attend(q, keys, values, given.tables)
                return tiles.add_matmuls((out, (mixed, w_out)))[0]

            out = lax.fori_loop(0, pairs, add_pair, x + tiles.per_column(given.b_out))
            tiles.await_sends()
            tiles.write((shared.result, out))
            tiling.send(tile, shared.result, results.out)

        _for_each_tile(tiling, blocks, given, shared, ["x"], work, None)

    given["matrices"] = lax.collapse(given["matrices"], 0, 2)
    found = launch(card, body, {"block": blocks}, given, {"out": tiling.result(width)}, scratch)
    return tiling.tokens(found.out)


@functools.partial(jax.jit, static_argnums=0)
def _backward(
    card: Card, saved: tuple[Tokens, Parameters, LogitBias | None], d_out: Tokens
) -> tuple[Tokens, Parameters, None]:
    tiling, given = _arranged(*saved)
    given["d_out"] = d_x = tiling.view(d_out)
    d_matrices, sums = [], []
    for matrices in given["matrices"]:
        inputs = given | {"matrices": matrices, "d_x": d_x}
        d_x, d_pair, pair_sums = _pair_gradients(card, tiling, inputs)
        d_matrices.append(d_pair)
        sums.append(pair_sums)
    d_w_qkv, d_w_out = jnp.split(jnp.stack(d_matrices), [3], axis=1)
    d_scale, d_shift, _ = jnp.stack(sums).sum(0)
    grads = Parameters(
        d_scale,
        d_shift,
        rearrange(d_w_qkv, "pair part i c -> c (part pair i)"),
        rearrange(d_w_out, "pair 1 i c -> (pair i) c"),
        sums[0][2],
    )
    return tiling.tokens(d_x), grads, None


_block = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_block.defvjp(lambda card, *arrays: (_forward(card, *arrays), arrays), _backward)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _pair_gradients(card: Card, tiling: Tiling, inputs: dict[str, Any]) -> tuple[Array, ...]:
    """`d_x` plus one pair's share, and the gradients of its matrices and of the three vectors."""
    width, fetched = inputs["matrices"].shape[-1], ["x", "d_out", "d_x"]
    summed = width <= MAX_SUMMED_WIDTH
    scratch = _buffers(tiling, width, 1, fetched, ["y"]) | head_pairs.gradient_buffers(NARROW)
    blocks = _blocks(card, tiling, scratch)

    def body(given: Any, results: Any, shared: Any) -> None:
        *w_qkv, w_out = (shared.matrices.at[i] for i in range(4))
        qkv = [shared.qkv.at[i] for i in range(3)]

        def work(tile: Array, release: Callable[[], None], totals: list[Tile]) -> list[Tile]:
            tiles.write((shared.y, _normalised(tiles.read(shared.x), given)))
            q, k = tiles.matmuls(*[(shared.y, transposed(w)) for w in w_qkv[:2]])
            q, k = (head_pairs.rotate(part, given.tables) for part in (q, k))
            tiles.write((qkv[0], q), (qkv[1], k))
            v, d_mixed = tiles.matmuls(
                (shared.y, transposed(w_qkv[2])), (shared.d_out, transposed(w_out))
            )
            tiles.write((qkv[2], v), (shared.d_mixed, d_mixed))

            @pl.loop(0, 2)
            def _(head: Array) -> None:
                grads = head_pairs.gradients(head, shared, given.tables)
                # Each of the head's four inputs gives its place to a result.
                places = head_pairs.of_head(head, *qkv, shared.d_mixed)
                tiles.write(*zip(places[:2], grads[:2], strict=True))
                (mixed,) = tiles.matmuls((shared.weights, places[2]))
                tiles.write((places[2], grads[2]), (places[3], mixed))

            outer = [*[(part, shared.y) for part in qkv], (shared.d_mixed, shared.d_out)]
            if summed:
                products = [(transposed(left), right) for left, right in outer]
                totals = tiles.add_matmuls(*zip(totals, products, strict=True))
            else:
                for i, part in enumerate(qkv):
                    tiling.send(tile, part, results.d_qkv, i * PAIR)
                tiling.send(tile, shared.d_mixed, results.mixed)
                tiling.send(tile, shared.y, results.y)
            (d_y,) = tiles.add_matmuls((tiles.zeros(width), *zip(qkv, w_qkv, strict=True)))
            _through_layer_norm(d_y, given, shared, results.sums.at[tile])
            tiling.send(tile, shared.d_x, results.d_x)
            tiles.await_sends()
            release()
            return totals

        totals = [tiles.zeros(width)] * 4 if summed else []
        totals = _for_each_tile(tiling, blocks, given, shared, fetched, work, totals)
        for i, total in enumerate(totals):
            results.matrices[lax.axis_index("block"), i] = total

    results = {
        "d_x": tiling.result(width),
        "sums": jax.ShapeDtypeStruct((tiling.tiles, 3, tiles.in_whole_lines(width)), F32),
    }
    if summed:
        results["matrices"] = jax.ShapeDtypeStruct((blocks, 4, PAIR, width), F32)
    else:
        sent = {"d_qkv": 3 * PAIR, "mixed": PAIR, "y": width}
        results |= {name: tiling.result(features) for name, features in sent.items()}
    found = launch(card, body, {"block": blocks}, inputs, results, scratch)
    sums = found.sums.sum(0)[:, :width]
    if summed:
        return found.d_x, found.matrices.sum(0), sums
    outer = [(found.d_qkv, found.y), (found.mixed, inputs["d_out"])]
    d_matrices = jnp.concatenate([tiling.summed_outer(*sides) for sides in outer])
    return found.d_x, d_matrices.reshape(4, PAIR, width), sums


def _normalised(x: Tile, given: Any) -> Tile:
    normal, _ = tiles.standardize(x, UNET_EPS)
    return normal * tiles.per_column(given.scale) + tiles.per_column(given.shift)


def _through_layer_norm(d_y: Tile, given: Any, shared: Any, sums: Ref) -> None:
    """Adds to `shared.d_x`, and sums the tile's gradients for the scale, shift and bias."""
    # Standardizing again is cheaper than holding its registers through the heads.
    normal, factor = tiles.standardize(tiles.read(shared.x), UNET_EPS)
    sums[0], sums[1] = tiles.padded_sums(d_y * normal), tiles.padded_sums(d_y)
    d_x = tiles.through_standardize(d_y * tiles.per_column(given.scale), normal, factor)
    tiles.write((shared.d_x, tiles.read(shared.d_x) + d_x))
    sums[2] = tiles.padded_sums(tiles.read(shared.d_out))


def _arranged(
    x: Tokens, params: Parameters, logit_bias: LogitBias | None
) -> tuple[Tiling, dict[str, Any]]:
    """`matrices` has each pair's q, k, v and output weights, all as [PAIR, width]."""
    tiling = Tiling.of(x, temporal=logit_bias is not None)
    stacked = jnp.concatenate([params.w_qkv.T, params.w_out]).astype(BF16)
    return tiling, {
        "x": tiling.view(x),
        "scale": params.scale,
        "shift": params.shift,
        "b_out": params.b_out,
        "matrices": rearrange(stacked, "(part pair i) c -> pair part i c", part=4, i=PAIR),
        "tables": head_pairs.make_tables(tiling, logit_bias),
    }


def _buffers(
    tiling: Tiling, width: int, pairs: int, fetched: list[str], others: list[str]
) -> dict[str, Any]:
    return {name: buffer(ROWS, width, columns=NARROW) for name in fetched + others} | {
        "matrices": buffer(4 * pairs, PAIR, width, columns=NARROW),
        "matrices_ready": gpu.Barrier(),
        "tile_ready": gpu.Barrier(num_arrivals=len(fetched) * tiling.copies),
    }


def _blocks(card: Card, tiling: Tiling, scratch: Scratch) -> int:
    return min(tiling.tiles, card.multiprocessors * resident_blocks(scratch))


def _for_each_tile(
    tiling: Tiling,
    blocks: int,
    given: Any,
    shared: Any,
    fetched: list[str],
    work: Callable[[Array, Callable[[], None], Any], Any],
    carry: Any,
) -> Any:
    """Folds `work(tile, release, carry)` over this block's tiles, as the `fetched` arrays arrive.

    `work` calls `release` when it has finished with them, which starts the next tile's copies.
    """
    first = lax.axis_index("block")

    def fetch(tile: Array) -> None:
        for name in fetched:
            tiling.fetch(tile, getattr(given, name), getattr(shared, name), shared.tile_ready)

    def step(index: Array, carry: Any) -> Any:
        tile = first + index * blocks

        def release() -> None:
            gpu.commit_smem()
            pl.when(tile + blocks < tiling.tiles)(lambda: fetch(tile + blocks))

        gpu.barrier_wait(shared.tile_ready)
        return work(tile, release, carry)

    gpu.copy_gmem_to_smem(given.matrices, shared.matrices, shared.matrices_ready)
    fetch(first)
    gpu.barrier_wait(shared.matrices_ready)
    return lax.fori_loop(0, lax.div(tiling.tiles - first + blocks - 1, blocks), step, carry)
