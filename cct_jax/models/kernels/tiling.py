"""How tokens shaped [batch, time, pixels, features] are cut into tiles, and copied in and out."""

from typing import NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array, Float

from cct_jax.models.attention import Tokens
from cct_jax.models.dispatch import need
from cct_jax.models.kernels.tiles import BF16, F32, ROWS, Ref, afresh, span


class Tiling(NamedTuple):
    """A tile is consecutive tokens, or if `temporal`, every frame of a few pixels in turn."""

    temporal: bool
    batch: int
    frames: int
    pixels: int

    @classmethod
    def of(cls, x: Tokens, temporal: bool = False) -> "Tiling":
        tiling = cls(temporal, *x.shape[:3])
        if temporal:
            need(tiling.frames in (8, 16, 32, 64), "a window of 8, 16, 32 or 64")
        tokens = tiling.frames * tiling.pixels * (1 if temporal else tiling.batch)
        need(tokens % ROWS == 0, f"whole tiles of {ROWS} tokens")
        return tiling

    @property
    def tiles(self) -> int:
        return self.batch * self.frames * self.pixels // ROWS

    @property
    def copies(self) -> int:
        """The copies that move one tile, and so the arrivals at a barrier that awaits it."""
        return ROWS // self.frames if self.temporal else 1

    def view(self, x: Tokens) -> Array:
        """`x` as kernels index it. No data moves."""
        return x.reshape(self.result(x.shape[-1]).shape)

    def result(self, features: int) -> jax.ShapeDtypeStruct:
        by_frame = (self.batch, self.frames, self.pixels * features)
        return jax.ShapeDtypeStruct(
            by_frame if self.temporal else (self.tiles * ROWS, features), BF16
        )

    def tokens(self, view: Array) -> Tokens:
        return view.reshape(self.batch, self.frames, self.pixels, -1)

    def summed_outer(self, left: Array, right: Array) -> Float[Array, "left right"]:
        """A matrix's gradient, by XLA: the sum over tokens of the outer product of two views."""
        left, right = (side.reshape(self.tiles * ROWS, -1) for side in (left, right))
        return lax.dot_general(left, right, (((0,), (0,)), ((), ())), preferred_element_type=F32)

    def fetch(
        self, tile: Array, view: Ref, buffer: Ref, ready: Ref, column: Array | int = 0
    ) -> None:
        for in_view, in_buffer in self._places(tile, view, buffer, column):
            gpu.copy_gmem_to_smem(in_view, in_buffer, ready)

    def send(self, tile: Array, buffer: Ref, view: Ref, column: Array | int = 0) -> None:
        for in_view, in_buffer in self._places(tile, view, buffer, column):
            gpu.copy_smem_to_gmem(in_buffer, in_view)

    def _places(
        self, tile: Array, view: Ref, buffer: Ref, column: Array | int
    ) -> list[tuple[Ref, Ref]]:
        """The copy engine gathers a pixel's frames, so the video is never transposed."""
        columns = buffer.shape[1]
        if not self.temporal:
            return [(view.at[span(tile, ROWS), pl.ds(column, columns)], buffer)]
        tile = lax.optimization_barrier(tile)  # as `afresh` does for the other side
        features, first = view.shape[2] // self.pixels, tile * self.copies
        clip, pixel = lax.div(first, self.pixels), lax.rem(first, self.pixels)
        return [
            (
                view.at[clip, :, pl.ds((pixel + i) * features + column, columns)],
                afresh(buffer).at[span(i, self.frames)],
            )
            for i in range(self.copies)
        ]
