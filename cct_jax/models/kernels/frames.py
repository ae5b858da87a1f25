"""Streams a frame's tiles past matrices that stay in shared memory."""

import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array, Float

from cct_jax.models.dispatch import Card
from cct_jax.models.kernels import tiles
from cct_jax.models.kernels.launch import NARROW, buffer, launch
from cct_jax.models.kernels.tiles import BF16, F32, ROWS, Tile

Frames = Float[Array, "frames pixels width"]

MAX_TILES = 32  # in one block's part of a frame
STAGES = 2  # tiles on their way in


class Pass(NamedTuple):
    """One block's part of a frame."""

    given: Any
    results: Any
    shared: Any
    streams: list[str]
    length: int  # in tiles
    frame: Array
    part: Array

    def fold(self, work: Callable[[Any, Any], Any], carry: Any) -> Any:
        """Folds `work(tile, carry)`; a tile has each stream's buffer under its name."""

        def step(index: Array, carry: Any) -> Any:
            gpu.barrier_wait(self.shared.ready.at[lax.rem(index, STAGES)])
            carry = work(SimpleNamespace(index=index, **self._buffers(index)), carry)
            gpu.commit_smem()
            pl.when(index + STAGES < self.length)(lambda: self.fetch(index + STAGES))
            return carry

        return lax.fori_loop(0, self.length, step, carry)

    def fetch(self, index: Array) -> None:
        ready = self.shared.ready.at[lax.rem(index, STAGES)]
        for name, near in self._buffers(index).items():
            gpu.copy_gmem_to_smem(getattr(self.given, name).at[self._place(index)], near, ready)

    def emit(self, tile: Any, value: Tile) -> None:
        tiles.await_sends()
        tiles.write((self.shared.out, value))
        gpu.copy_smem_to_gmem(self.shared.out, self.results.out.at[self._place(tile.index)])

    def store(self, index: Array | int, sums: Mapping[str, Array]) -> None:
        """Writes the `index`th run of rows of each of this block's sums."""
        for name, value in sums.items():
            getattr(self.results, name)[self.frame, self.part, tiles.span(index, ROWS)] = value

    def _buffers(self, index: Array) -> dict[str, Any]:
        return {
            name: getattr(self.shared, name).at[lax.rem(index, STAGES)] for name in self.streams
        }

    def _place(self, index: Array) -> tuple[Array, Any]:
        return self.frame, tiles.span(self.part * self.length + index, ROWS)


def over_frames(
    card: Card,
    program: Callable[[Pass], None],
    streams: Mapping[str, Frames],
    matrices: Mapping[str, Float[Array, "frames_or_1 rows width"]],
    vectors: Mapping[str, Array],
    sums: Mapping[str, tuple[int, ...]],
    scratch: Mapping[str, int] | None = None,
    shares: int = 1,
    emits: bool = False,
) -> Any:
    """Returns each of `sums` as [frames, parts, *shape], and what `program` `emits` as `out`.

    `scratch` gives the columns of further buffers. With `shares`, as many blocks see each tile.
    """
    frames, pixels, width = shape = streams["x"].shape
    count = math.gcd(pixels // ROWS, MAX_TILES)
    parts = pixels // ROWS // count

    def body(given: Any, results: Any, shared: Any) -> None:
        frame, part = lax.axis_index("frame"), lax.axis_index("part")
        at = Pass(given, results, shared, list(streams), count, frame, part)
        for name, matrix in matrices.items():
            far = getattr(given, name).at[frame if len(matrix) > 1 else 0]
            gpu.copy_gmem_to_smem(far, getattr(shared, name), shared.matrices_ready)
        for index in range(min(STAGES, count)):
            at.fetch(jnp.int32(index))
        gpu.barrier_wait(shared.matrices_ready)
        program(at)

    results = {name: jax.ShapeDtypeStruct((frames, parts, *s), F32) for name, s in sums.items()}
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(streams, (STAGES, ROWS, width))
    shapes |= {name: matrix.shape[1:] for name, matrix in matrices.items()}
    shapes |= {name: (ROWS, columns) for name, columns in (scratch or {}).items()}
    if emits:
        results["out"], shapes["out"] = jax.ShapeDtypeStruct(shape, BF16), (ROWS, width)
    shared = {name: buffer(*sizes, columns=NARROW) for name, sizes in shapes.items()}
    shared["ready"] = gpu.Barrier(num_arrivals=len(streams), num_barriers=STAGES)
    shared["matrices_ready"] = gpu.Barrier(num_arrivals=len(matrices))
    inputs = {**streams, **{name: m.astype(BF16) for name, m in matrices.items()}, **vectors}
    return launch(
        card, body, {"frame": frames, "part": parts, "share": shares}, inputs, results, shared
    )
