"""What lies between two DiT sub-layers, at any width that is a multiple of 64.

A block takes 64 tokens of one frame. It keeps them in shared memory, and passes over them 64
columns at a time, so that its registers do not grow with the width.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array, Float

from cct_jax.models.attention import Tokens
from cct_jax.models.dispatch import Card, need
from cct_jax.models.kernels import tiles
from cct_jax.models.kernels.launch import buffer, launch
from cct_jax.models.kernels.tiles import F32, ROWS, STEP, Tile
from cct_jax.models.kernels.tiling import Tiling
from cct_jax.models.norms import PerFrame
from cct_jax.models.ops import DIT_EPS, Vector

Vectors = Float[Array, "batch time three_widths"]
GATE, SHIFT, SCALE = range(3)


def joint(
    card: Card, h: Tokens, update: Tokens, b_out: Vector, *vectors: PerFrame
) -> tuple[Tokens, Tokens]:
    need(h.shape[2] % ROWS == 0, f"frames of a multiple of {ROWS} tokens")
    need(h.shape[3] % STEP == 0, f"a multiple of {STEP} as width")
    return _joint(card, h, update, b_out, jnp.concatenate(vectors, axis=-1))


@functools.partial(jax.jit, static_argnums=0)
def _forward(
    card: Card, h: Tokens, update: Tokens, b_out: Vector, vectors: Vectors
) -> tuple[Tokens, Tokens]:
    tiling, width = Tiling.of(h), h.shape[-1]

    def body(given: Any, results: Any, shared: Any, vector: Callable[..., Tile]) -> None:
        tile = lax.axis_index("tile")

        def add_update(step: Array) -> Tile:
            change = tiles.read(shared.update.at[step]) + vector(None, step)
            shared.h[step] = (tiles.read(shared.h.at[step]) + vector(GATE, step) * change).astype(
                h.dtype
            )
            return tiles.read(shared.h.at[step])

        standardized = tiles.standardize_in_steps(add_update, width, DIT_EPS)[0]

        @pl.loop(0, width // STEP)
        def _(step: Array) -> None:
            normal = standardized(tiles.read(shared.h.at[step]))
            y = normal * (1 + vector(SCALE, step)) + vector(SHIFT, step)
            tiles.write((shared.update.at[step], y))
            tiling.send(tile, shared.h.at[step], results.h, step * STEP)
            tiling.send(tile, shared.update.at[step], results.y, step * STEP)

    results = dict.fromkeys(("h", "y"), tiling.result(width))
    found = _launch(card, body, {"h": h, "update": update}, {}, b_out, vectors, results)
    return tiling.tokens(found.h), tiling.tokens(found.y)


@functools.partial(jax.jit, static_argnums=0)
def _backward(card: Card, saved: tuple, grads: tuple[Tokens, Tokens]) -> tuple:
    (h, update, b_out, vectors), (d_h, d_y) = saved, grads
    tiling, width = Tiling.of(h), h.shape[-1]
    steps, tiles_a_frame = width // STEP, tiling.pixels // ROWS

    def body(given: Any, results: Any, shared: Any, vector: Callable[..., Tile]) -> None:
        tile = lax.axis_index("tile")
        standardized, factor = tiles.standardize_in_steps(
            lambda step: tiles.read(shared.h.at[step]), width, DIT_EPS
        )

        def terms(step: Array) -> tuple[Tile, Tile, Tile]:
            normal, d_y = (
                standardized(tiles.read(shared.h.at[step])),
                tiles.read(shared.d_y.at[step]),
            )
            return normal, d_y, d_y * (1 + vector(SCALE, step))

        def store_sum(which: int, step: Array, term: Tile) -> None:
            columns = tiles.span(which * steps + step, STEP)
            results.d_vectors[tile, columns] = term.sum(0)

        def through_modulation(step: Array) -> list[Tile]:
            normal, d_y, d_normal = terms(step)
            store_sum(SHIFT, step, d_y)
            store_sum(SCALE, step, d_y * normal)
            return [d_normal, d_normal * normal]

        plain, along = tiles.row_means_in_steps(through_modulation, width)

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            place = tiles.span(tile, ROWS), tiles.span(step, STEP)
            later, change = (tiles.read_global(x.at[place]) for x in (given.d_h, given.update))
            normal, _, d_normal = terms(step)
            d_h = later.astype(F32) + (d_normal - plain - normal * along) * factor
            d_update = d_h * vector(GATE, step)
            tiles.write((shared.h.at[step], d_h), (shared.d_y.at[step], d_update))
            tiling.send(tile, shared.h.at[step], results.d_h, step * STEP)
            tiling.send(tile, shared.d_y.at[step], results.d_update, step * STEP)
            store_sum(GATE, step, d_h * (change.astype(F32) + vector(None, step)))
            results.d_b_out[tile, place[1]] = d_update.sum(0)

    results = dict.fromkeys(("d_h", "d_update"), tiling.result(width)) | {
        "d_vectors": jax.ShapeDtypeStruct((tiling.tiles, 3 * width), F32),
        "d_b_out": jax.ShapeDtypeStruct((tiling.tiles, width), F32),
    }
    read_once = {"d_h": d_h, "update": update}
    found = _launch(card, body, {"h": h, "d_y": d_y}, read_once, b_out, vectors, results)
    d_vectors = found.d_vectors.reshape(*vectors.shape[:2], tiles_a_frame, -1).sum(2)
    d_tokens = map(tiling.tokens, (found.d_h, found.d_update))
    return *d_tokens, found.d_b_out.sum(0), d_vectors.astype(vectors.dtype)


def _saving(card: Card, h: Tokens, *rest: Array) -> tuple:
    h, y = _forward(card, h, *rest)
    return (h, y), (h, *rest)


_joint = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_joint.defvjp(_saving, _backward)


def _launch(
    card: Card,
    body: Callable[..., None],
    held: dict[str, Tokens],
    read_once: dict[str, Tokens],
    b_out: Vector,
    vectors: Vectors,
    results: dict[str, Any],
) -> Any:
    """Calls `body` once the `held` arrays are in shared memory, with a reader of the vectors."""
    tiling, steps = Tiling.of(held["h"]), len(b_out) // STEP

    def kernel(given: Any, results: Any, shared: Any) -> None:
        tile = lax.axis_index("tile")

        def vector(which: int | None, step: Array) -> Tile:
            """A step of GATE, SHIFT or SCALE, or of `b_out` for None."""
            if which is None:
                return tiles.per_column(given.b_out.at[tiles.span(step, STEP)])
            frame = lax.div(tile, tiling.pixels // ROWS)
            return tiles.per_column(given.vectors.at[frame, tiles.span(which * steps + step, STEP)])

        for name in held:
            for step in range(steps):
                near = getattr(shared, name).at[step]
                tiling.fetch(tile, getattr(given, name), near, shared.ready, step * STEP)
        gpu.barrier_wait(shared.ready)
        body(given, results, shared, vector)

    inputs = {name: tiling.view(x) for name, x in (held | read_once).items()}
    inputs |= {"b_out": b_out, "vectors": lax.collapse(vectors, 0, 2)}
    scratch = dict.fromkeys(held, buffer(steps, ROWS, STEP))
    scratch["ready"] = gpu.Barrier(num_arrivals=len(held) * steps)
    return launch(card, kernel, {"tile": tiling.tiles}, inputs, results, scratch)
