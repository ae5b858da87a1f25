"""The DiT's MLP. Training stores its activations and their slopes; sampling stores nothing."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array

from cct_jax.models.attention import Tokens
from cct_jax.models.dispatch import Card
from cct_jax.models.kernels import tiles
from cct_jax.models.kernels.launch import buffer
from cct_jax.models.kernels.sandwich import CHUNK, WORKERS, Filling, Worker, sandwich
from cct_jax.models.kernels.tiles import BF16, F32, ROWS, Tile
from cct_jax.models.kernels.tiling import Tiling
from cct_jax.models.ops import Hidden, MatrixIn, MatrixOut

LINEAR = math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR


class Gelu(Filling):
    def __init__(self, b_in: Hidden) -> None:
        self.inputs = {"b_in": b_in}

    def middle(self, worker: Worker, chunk: Array, product: Callable[[], Tile]) -> Tile:
        x = product() + tiles.per_column(worker.given.b_in.at[tiles.span(chunk, CHUNK)])
        tanh = jnp.tanh(x * (LINEAR + CUBIC * x * x))
        share = 0.5 + 0.5 * tanh
        slope = share + x * (1 - tanh * tanh) * (0.5 * LINEAR + 1.5 * CUBIC * x * x)
        self.keep(worker, chunk, x * share, slope)
        return x * share

    def keep(self, worker: Worker, chunk: Array, hidden: Tile, slope: Tile) -> None:
        pass


class _SavedGelu(Gelu):
    def __init__(self, tiling: Tiling, b_in: Hidden) -> None:
        super().__init__(b_in)
        self.tiling = tiling
        self.results = dict.fromkeys(("hidden", "slope"), tiling.result(len(b_in)))
        self.scratch = dict.fromkeys(self.results, buffer(WORKERS, ROWS, CHUNK))

    def keep(self, worker: Worker, chunk: Array, hidden: Tile, slope: Tile) -> None:
        tile, _, _, results, shared = worker
        tiles.await_sends()
        tiles.write((shared.hidden, hidden), (shared.slope, slope))
        self.tiling.send(tile, shared.hidden, results.hidden, chunk * CHUNK)
        self.tiling.send(tile, shared.slope, results.slope, chunk * CHUNK)


class _ThroughGelu(Filling):
    def __init__(self, tiling: Tiling, slope: Array) -> None:
        self.tiling = tiling
        self.inputs = {"slope": slope}
        self.results = {
            "d_wide": tiling.result(slope.shape[1]),
            "d_b_in": jax.ShapeDtypeStruct((tiling.tiles, slope.shape[1]), F32),
        }
        self.scratch = dict.fromkeys(("slope", "d_wide"), buffer(WORKERS, ROWS, CHUNK))

    def start(self, worker: Worker) -> None:
        self._fetch_slope(worker, 0)

    def middle(self, worker: Worker, chunk: Array, product: Callable[[], Tile]) -> Tile:
        tile, _, _, results, shared = worker
        d_hidden = product()
        gpu.barrier_wait(shared.ready)
        d_wide = d_hidden * tiles.read(shared.slope)
        tiles.await_sends()
        tiles.write((shared.d_wide, d_wide))
        self.tiling.send(tile, shared.d_wide, results.d_wide, chunk * CHUNK)
        pl.when(chunk + 1 < worker.chunks)(lambda: self._fetch_slope(worker, chunk + 1))
        results.d_b_in[tile, tiles.span(chunk, CHUNK)] = tiles.column_sums(shared.d_wide)
        return d_wide

    def _fetch_slope(self, worker: Worker, chunk: Array | int) -> None:
        tile, _, given, _, shared = worker
        self.tiling.fetch(tile, given.slope, shared.slope, shared.ready, chunk * CHUNK)


@functools.partial(jax.jit, static_argnums=0)
def _forward(card: Card, y: Tokens, w_in: MatrixIn, b_in: Hidden, w_out: MatrixOut) -> Tokens:
    tiling = Tiling.of(y)
    return tiling.tokens(sandwich(card, tiling, y, (w_in, w_out), Gelu(b_in)).out)


@functools.partial(jax.jit, static_argnums=0)
def _saving(card: Card, y: Tokens, w_in: MatrixIn, b_in: Hidden, w_out: MatrixOut) -> tuple:
    tiling, matrices = Tiling.of(y), (w_in.astype(BF16), w_out.astype(BF16))
    found = sandwich(card, tiling, y, matrices, _SavedGelu(tiling, b_in))
    return tiling.tokens(found.out), (y, *matrices, found.hidden, found.slope)


@functools.partial(jax.jit, static_argnums=0)
def _backward(
    card: Card, saved: tuple, d_out: Tokens
) -> tuple[Tokens, MatrixIn, Hidden, MatrixOut]:
    y, w_in, w_out, hidden, slope = saved
    tiling = Tiling.of(y)
    found = sandwich(
        card, tiling, d_out, (w_out, w_in), _ThroughGelu(tiling, slope), transposed=True
    )
    d_w_in, d_w_out = tiling.summed_outer(y, found.d_wide), tiling.summed_outer(hidden, d_out)
    return tiling.tokens(found.out), d_w_in, found.d_b_in.sum(0), d_w_out


mlp = jax.custom_vjp(_forward, nondiff_argnums=(0,))
mlp.defvjp(_saving, _backward)
