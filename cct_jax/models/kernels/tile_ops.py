"""What one block of 128 threads does to a tile. Arrays here live in registers."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as gpu
from jaxtyping import Array, Float

from cct_jax.models.kernels.tiling import REDUCTION_SCRATCH, ROWS, Buffers, Tiling

Ref = Any  # an array in global or shared memory
Tile = Float[Array, "rows columns"]
BF16, F32 = jnp.bfloat16, jnp.float32
LAYOUT = gpu.Layout.WGMMA
load: Callable[..., Array] = gpu.load  # jax 0.10, which never runs this, has another signature


def launch(
    body: Callable[..., None], tiling: Tiling, buffers: Buffers, inputs: int, out_type: Any
) -> Callable[..., Any]:
    """`body(*operands, *results, shared)` as a kernel that fetches `inputs` arrays for a tile."""
    # The 32-byte swizzle is the only one that divides a width of 48.
    for_matmuls = (gpu.TilingTransform((8, 16)), gpu.SwizzleTransform(32))  # type: ignore[abstract]
    scratch: dict[str, Any] = {
        name: gpu.SMEM(b.shape, b.dtype, transforms=for_matmuls if b.dtype == BF16 else ())
        for name, b in buffers.items()
    }
    scratch["weights_ready"] = gpu.Barrier(num_arrivals=2)
    scratch["tile_ready"] = gpu.Barrier(num_arrivals=inputs * tiling.pixels_per_tile)
    return gpu.kernel(
        lambda *refs, **shared: body(*refs, SimpleNamespace(**shared)),
        out_type=out_type,
        scratch_types=scratch,
        grid=(tiling.blocks(buffers),),
        grid_names=("block",),
        compiler_params=gpu.CompilerParams(
            approx_math=True,
            lowering_semantics=gpu.LoweringSemantics.Lane,
            reduction_scratch_bytes=REDUCTION_SCRATCH,
        ),
    )


def fetch_weights(w_qkv: Ref, w_out: Ref, shared: SimpleNamespace) -> None:
    gpu.copy_gmem_to_smem(w_qkv, shared.w_qkv, shared.weights_ready)
    gpu.copy_gmem_to_smem(w_out, shared.w_out, shared.weights_ready)
    gpu.barrier_wait(shared.weights_ready)


def for_each_tile(
    tiling: Tiling,
    buffers: Buffers,
    inputs: list[tuple[Ref, Ref]],
    ready: Ref,
    work: Callable[[Array, Callable[[], None]], None],
) -> None:
    """Calls `work(tile, release)` once each (array, buffer) of `inputs` holds the tile.

    `work` calls `release` when it has finished reading them, which starts the next fetch.
    """
    first, blocks = lax.axis_index("block"), tiling.blocks(buffers)

    def fetch(tile: Array) -> None:
        for array, buffer in inputs:
            for in_array, in_buffer in _pixels(tiling, tile, array, buffer):
                gpu.copy_gmem_to_smem(in_array, in_buffer, ready)

    fetch(first)

    @pl.loop(0, lax.div(tiling.tiles - first + blocks - 1, blocks))
    def _(step: Array) -> None:
        tile = first + step * blocks

        def release() -> None:
            gpu.commit_smem()
            pl.when(tile + blocks < tiling.tiles)(lambda: fetch(tile + blocks))

        gpu.barrier_wait(ready)
        work(tile, release)

    gpu.wait_smem_to_gmem(0)


def send(tiling: Tiling, tile: Array, buffer: Ref, array: Ref, head: Array | int = 0) -> None:
    """Starts copying a committed buffer out. Call `await_sends` before writing to it again."""
    for in_array, in_buffer in _pixels(tiling, tile, array, buffer, head):
        gpu.copy_smem_to_gmem(in_buffer, in_array)


def await_sends() -> None:
    gpu.wait_smem_to_gmem(0, wait_read_only=True)


def _pixels(
    tiling: Tiling, tile: Array, array: Ref, buffer: Ref, head: Array | int = 0
) -> list[tuple[Ref, Ref]]:
    """Each pixel's place in `array`, [batch, time, pixels * features], and in `buffer`.

    The copy engine gathers a pixel's frames, so the video is never transposed.
    """
    count, frames, columns = tiling.pixels_per_tile, tiling.frames, buffer.shape[1]
    clip, first = lax.div(tile * count, tiling.pixels), lax.rem(tile * count, tiling.pixels)
    features = array.shape[2] // tiling.pixels
    return [
        (
            array.at[clip, :, pl.ds((first + i) * features + head * columns, columns)],
            buffer.at[pl.ds(i * frames, frames)],
        )
        for i in range(count)
    ]


def read(buffer: Ref) -> Tile:
    return load(buffer, layout=LAYOUT).astype(F32)


def read_table(table: Ref) -> Tile:
    return load(table, layout=LAYOUT, optimized=False)


def per_column(vector: Ref) -> Tile:
    values = load(vector, layout=LAYOUT.reduce(0), optimized=False)
    return gpu.layout_cast(lax.broadcast_in_dim(values, (ROWS, *vector.shape), [1]), LAYOUT)


def per_row(values: Float[Array, " rows"], like: Tile) -> Tile:
    return gpu.layout_cast(lax.broadcast_in_dim(values, like.shape, [0]), LAYOUT)


def row_mean(x: Tile) -> Tile:
    return per_row(x.sum(1) * (1 / x.shape[1]), x)


def transposed(buffer: Ref) -> Ref:
    return buffer.transpose((1, 0))


def matmuls(*pairs: tuple[Tile | Ref, Ref]) -> list[Tile]:
    """The float32 product of each pair. All are issued before any is awaited."""

    def issue(*accumulators: Ref) -> list[Tile]:
        for accumulator, pair in zip(accumulators, pairs, strict=True):
            gpu.wgmma(accumulator, *pair)
        return [accumulator[...] for accumulator in accumulators]

    return pl.run_scoped(issue, *[gpu.ACC((ROWS, right.shape[1]), F32) for _, right in pairs])


def add_matmul(total: Tile, left: Tile | Ref, right: Ref) -> Tile:
    return pl.run_state(lambda into: gpu.wgmma(into, left, right))(gpu.ACC.init(total))


def standardize(x: Tile, eps: float) -> tuple[Tile, Tile]:
    """Rows of mean 0 and variance 1, and the factor that scaled each."""
    centred = x - row_mean(x)
    factor = per_row(lax.rsqrt((centred * centred).sum(1) * (1 / x.shape[1]) + eps), x)
    return centred * factor, factor


def rotate_queries_and_keys(qkv: Tile, cos: Tile, sin: Tile) -> Tile:
    """One head's q, k and v, in bf16. A thread holds feature i with i + dim / 2: no shuffle."""
    half = cos.shape[1]
    q1, q2, k1, k2 = (qkv[:, i * half : (i + 1) * half] for i in range(4))
    rotated = [q1 * cos - q2 * sin, q2 * cos + q1 * sin, k1 * cos - k2 * sin, k2 * cos + k1 * sin]
    return jnp.concatenate([part.astype(BF16) for part in (*rotated, qkv[:, 4 * half :])], axis=1)


def split_qkv(buffer: Ref) -> list[Ref]:
    dim = buffer.shape[1] // 3
    return [buffer.at[:, pl.ds(i * dim, dim)] for i in range(3)]


def softmax_base_2(logits: Tile) -> Tile:
    powers = jnp.exp2(logits - per_row(logits.max(1), logits))
    return powers * per_row(1 / powers.sum(1), powers)
