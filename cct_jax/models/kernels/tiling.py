"""How the temporal block is cut into tiles, and whether its kernels can run on them."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from cct_jax.models.config import UNetConfig

OLDEST_JAX = (0, 11, 2)  # earlier versions cannot concatenate registers
ROWS = 64  # of one tensor-core matmul

# Hopper's shared memory, in bytes.
SHARED_PER_MULTIPROCESSOR = 228 * 1024
RESERVED_PER_BLOCK = 1024  # by the driver
REDUCTION_SCRATCH = 2048
ALIGNMENT = 1024  # of each buffer, and of the barriers

MAX_WIDTH = 96  # past this, the backward kernel outgrows a thread's 255 registers
MAX_RESIDENT = 2  # blocks of 128 such threads fill a multiprocessor's registers

Buffers = dict[str, jax.ShapeDtypeStruct]  # the arrays in a block's shared memory


def _bf16(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def hopper_multiprocessors() -> int:
    """The default device's count, or 0 unless it is an H100, H200 or GH200."""
    device = jax.local_devices()[0]
    return device.core_count if getattr(device, "compute_capability", None) == "9.0" else 0


def shared_bytes(buffers: Buffers) -> int:
    sizes = [buffer.size * buffer.dtype.itemsize for buffer in buffers.values()]
    return sum(-(-size // ALIGNMENT) * ALIGNMENT for size in sizes) + REDUCTION_SCRATCH + ALIGNMENT


def resident_blocks(buffers: Buffers) -> int:
    """How many blocks run at once on a multiprocessor; 0 if even one would overflow it."""
    fitting = SHARED_PER_MULTIPROCESSOR // (shared_bytes(buffers) + RESERVED_PER_BLOCK)
    return min(fitting, MAX_RESIDENT)


@dataclass(frozen=True)
class Tiling:
    """A tile is ROWS tokens: every frame of a few neighbouring pixels, one pixel after another."""

    batch: int
    frames: int
    pixels: int
    width: int
    heads: int
    head_dim: int
    multiprocessors: int

    @property
    def pixels_per_tile(self) -> int:
        return ROWS // self.frames

    @property
    def tiles(self) -> int:
        return self.batch * self.pixels // self.pixels_per_tile

    def blocks(self, buffers: Buffers) -> int:
        """The grid. Its blocks all run at once, keep the weights and loop over tiles."""
        return min(self.tiles, self.multiprocessors * resident_blocks(buffers))

    @property
    def forward_buffers(self) -> Buffers:
        return {
            "w_qkv": _bf16(self.heads, self.width, 3 * self.head_dim),
            "w_out": _bf16(self.heads, self.head_dim, self.width),
            "x": _bf16(ROWS, self.width),
            "qkv": _bf16(ROWS, 3 * self.head_dim),
            "result": _bf16(ROWS, self.width),
        }

    @property
    def backward_buffers(self) -> Buffers:
        return self.forward_buffers | {
            "y": _bf16(ROWS, self.width),
            "d_out": _bf16(ROWS, self.width),
            "mixed": _bf16(ROWS, self.head_dim),
            "weights": _bf16(ROWS, ROWS),
            "d_logits": _bf16(ROWS, ROWS),
            "sums": jax.ShapeDtypeStruct((3, self.width), jnp.float32),
        }

    def obstacle(self, dtype: DTypeLike) -> str | None:
        """Why XLA must run this block, or None if the kernels can."""
        needs = {
            "a Hopper GPU": self.multiprocessors > 0,
            f"jax {'.'.join(map(str, OLDEST_JAX))} or later": jax.__version_info__ >= OLDEST_JAX,
            "bf16": dtype == jnp.bfloat16,
            "a window of 8, 16, 32 or 64": self.frames in (8, 16, 32, 64),
            "whole tiles": self.frames * self.pixels % ROWS == 0,
            "heads of 32": self.head_dim == 32,
            "a width that is a multiple of 16": self.width % 16 == 0,
            "more shared memory": resident_blocks(self.backward_buffers) > 0,
            "more registers": self.width <= MAX_WIDTH,
        }
        return next((f"the kernel needs {need}" for need, met in needs.items() if not met), None)


def on_this_device(shape: tuple[int, ...], sizes: UNetConfig) -> Tiling:
    batch, frames, pixels, width = shape
    multiprocessors = hopper_multiprocessors()
    return Tiling(batch, frames, pixels, width, sizes.heads, sizes.head_dim, multiprocessors)
