"""A whole DiT sub-layer in one launch, for sampling: it reads the stream and writes it back."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array

from cct_jax.models.attention import LogitBias, Tokens
from cct_jax.models.dispatch import Card, need
from cct_jax.models.kernels import head_pairs, tiles
from cct_jax.models.kernels.head_pairs import DIM, PAIR
from cct_jax.models.kernels.launch import buffer
from cct_jax.models.kernels.mlp import Gelu
from cct_jax.models.kernels.sandwich import WORKERS, Filling, Worker, sandwich
from cct_jax.models.kernels.tiles import F32, ROWS, STEP, Tile
from cct_jax.models.kernels.tiling import Tiling
from cct_jax.models.norms import PerFrame
from cct_jax.models.ops import DIT_EPS, Hidden, MatrixIn, MatrixOut, Vector

SHIFT, SCALE, GATE = range(3)


@functools.partial(jax.jit, static_argnames=("card", "heads", "eps"))
def sublayer(
    card: Card,
    h: Tokens,
    w_in: MatrixIn,
    b_in: Hidden,
    w_out: MatrixOut,
    b_out: Vector,
    shift: PerFrame,
    scale: PerFrame,
    gate: PerFrame,
    logit_bias: LogitBias | None,
    *,
    heads: int,
    eps: float = DIT_EPS,
) -> Tokens:
    tiling = Tiling.of(h, temporal=logit_bias is not None)
    core = _Attention(tiling, b_in, logit_bias, heads) if heads else Gelu(b_in)
    vectors = jnp.concatenate([shift, scale, gate], axis=-1)
    filling = _Modulated(tiling, core, b_out, vectors, eps)
    return tiling.tokens(sandwich(card, tiling, h, (w_in, w_out), filling).out)


class _Attention(Filling):
    """A chunk is a pair of heads."""

    parts = 3

    def __init__(
        self, tiling: Tiling, b_qkv: Hidden, logit_bias: LogitBias | None, heads: int
    ) -> None:
        self.pairs = head_pairs.count(len(b_qkv) // 3, heads)
        self.inputs = {"b_qkv": b_qkv, "tables": head_pairs.make_tables(tiling, logit_bias)}
        self.scratch = dict.fromkeys("kv", buffer(WORKERS, ROWS, PAIR, columns=DIM))

    def middle(self, worker: Worker, chunk: Array, product: Callable[[], Tile]) -> Tile:
        given, shared = worker.given, worker.shared

        def part(index: int) -> Tile:
            columns = tiles.span(index * self.pairs + chunk, PAIR)
            return product() + tiles.per_column(given.b_qkv.at[columns])

        tiles.write((shared.v, part(2)))
        tiles.write((shared.k, head_pairs.rotate(part(1), given.tables)))
        q = head_pairs.rotate(part(0), given.tables)
        return head_pairs.attend(q, shared.k, shared.v, given.tables)


class _Modulated(Filling):
    """`h + gate * (core(modulate(h)) + b_out)`."""

    def __init__(
        self, tiling: Tiling, core: Filling, b_out: Vector, vectors: PerFrame, eps: float
    ) -> None:
        self.tiling, self.width, self.eps = tiling, len(b_out), eps
        self.parts, self.scratch, self.core = core.parts, core.scratch, core
        if tiling.temporal:  # a row for each of a tile's tokens
            vectors = jnp.tile(vectors, (1, tiling.copies, 1))
        else:
            need(tiling.pixels % ROWS == 0, f"frames of a multiple of {ROWS} tokens")
        self.inputs = {"b_out": b_out, "vectors": lax.collapse(vectors, 0, 2), **core.inputs}

    def start(self, worker: Worker) -> None:
        def columns(step: Array | int) -> Tile:
            return tiles.read(worker.shared.y.at[:, tiles.span(step, STEP)])

        standardized, _ = tiles.standardize_in_steps(columns, self.width, self.eps)
        for step in range(self.width // STEP):
            scale, shift = (self._vector(worker, which, step) for which in (SCALE, SHIFT))
            y = standardized(columns(step)) * (1 + scale) + shift
            tiles.write((worker.shared.y.at[:, tiles.span(step, STEP)], y))

    def middle(self, worker: Worker, chunk: Array, product: Callable[[], Tile]) -> Tile:
        return self.core.middle(worker, chunk, product)

    def finish(self, worker: Worker, total: Tile) -> Iterator[Tile]:
        # The residual comes back from the L2 cache; fetching it inside the loop would spill.
        self.tiling.fetch(worker.tile, worker.given.y, worker.shared.y, worker.shared.ready)
        gpu.barrier_wait(worker.shared.ready)
        for step, part in enumerate(tiles.split_columns(total, STEP)):
            columns = tiles.span(step, STEP)
            change = part + tiles.per_column(worker.given.b_out.at[columns])
            yield (
                tiles.read(worker.shared.y.at[:, columns])
                + self._vector(worker, GATE, step) * change
            )

    def _vector(self, worker: Worker, which: int, step: int) -> Tile:
        """A step of SHIFT, SCALE or GATE, for the frame of each of the tile's tokens."""
        tiling, vectors = self.tiling, worker.given.vectors
        columns = tiles.span(which * self.width // STEP + step, STEP)
        if not tiling.temporal:
            return tiles.per_column(
                vectors.at[lax.div(worker.tile, tiling.pixels // ROWS), columns]
            )
        clip = lax.div(worker.tile, tiling.tiles // tiling.batch)
        return tiles.read_global(vectors.at[tiles.span(clip, ROWS), columns]).astype(F32)
