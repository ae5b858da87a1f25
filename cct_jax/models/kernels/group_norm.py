"""GroupNorm's sums over pixels, forward and backward. XLA does its other passes well."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from cct_jax.models import norms
from cct_jax.models.convolution import FeatureMaps
from cct_jax.models.dispatch import Card, need
from cct_jax.models.kernels import tiles
from cct_jax.models.kernels.launch import launch
from cct_jax.models.kernels.tiles import F32, FOR_STREAMING, ROWS, Tile
from cct_jax.models.norms import PerFrame

MAX_TILES = 16  # that one block sums
IN_FLIGHT = 4  # tiles loaded before the first is used, which hides the memory's latency


def group_norm_silu(card: Card, x: FeatureMaps, *rest: Any, across_frames: bool) -> FeatureMaps:
    need(math.prod(x.shape[2:4]) % ROWS == 0, f"frames of a multiple of {ROWS} pixels")
    need(x.shape[-1] % 16 == 0, "a multiple of 16 channels")
    return _traced_once(card, across_frames, x, *rest)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _traced_once(card: Card, across_frames: bool, *arrays: Any) -> FeatureMaps:
    return norms.with_written_gradient(functools.partial(_sums, card), across_frames, *arrays)


def _sums(
    card: Card, terms: norms.Terms, features: Sequence[FeatureMaps], vectors: Sequence[PerFrame]
) -> list[PerFrame]:
    batch, time, height, width, channels = features[0].shape
    count = math.gcd(height * width // ROWS, MAX_TILES)
    at_once = math.gcd(count, IN_FLIGHT)
    step = next(step for step in (48, 32, 16) if channels % step == 0)
    grid = {
        "frame": batch * time,
        "part": height * width // ROWS // count,
        "step": channels // step,
    }

    def body(given: Any, results: Any, shared: Any) -> None:
        place = frame, part, _ = tuple(map(lax.axis_index, grid))
        columns = tiles.span(lax.axis_index("step"), step)
        spread = [tiles.per_column(v.at[frame, columns], FOR_STREAMING) for v in given.vectors]

        def add(index: Any, totals: list[Tile]) -> list[Tile]:
            rows = [tiles.span(part * count + index * at_once + i, ROWS) for i in range(at_once)]
            loaded = [
                [tiles.read_global(x.at[frame, r, columns], FOR_STREAMING) for x in given.features]
                for r in rows
            ]
            for arrays in loaded:
                more = terms(*[array.astype(F32) for array in arrays], *spread)
                totals = [total + term for total, term in zip(totals, more, strict=True)]
            return totals

        totals = lax.fori_loop(0, count // at_once, add, [tiles.zeros(step, FOR_STREAMING)] * 2)
        for result, total in zip((results.first, results.second), totals, strict=True):
            result[place] = tiles.padded_sums(total, FOR_STREAMING)

    inputs = {
        "features": [x.reshape(batch * time, -1, channels) for x in features],
        "vectors": [vector.reshape(-1, channels) for vector in vectors],
    }
    sums = jax.ShapeDtypeStruct((*grid.values(), tiles.in_whole_lines(step)), F32)
    found = launch(card, body, grid, inputs, {"first": sums, "second": sums}, {})
    return [
        part[..., :step].sum(1).reshape(batch, time, channels)
        for part in (found.first, found.second)
    ]
