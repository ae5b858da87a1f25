"""Runs a module over a stream of videos, a batch at a time, on this process's devices."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

FULL_FRAME = 224 * 224  # a larger frame counts as several against `batch_frames`


def replicate(params: Any) -> Any:
    return jax.device_put(params, NamedSharding(_mesh(), PartitionSpec()))


def run(
    module: nn.Module,
    params: Any,
    videos: Iterable[np.ndarray],
    count: int,
    batch_frames: int,
    label: str | None = None,
) -> np.ndarray:
    """The module's output for each of `count` videos of one shape. Holds two batches at most."""
    videos = iter(videos)
    first = next(videos)
    videos = itertools.chain([first], videos)
    frames, height, width, _ = first.shape
    most = max(1, int(batch_frames / (frames * max(1, height * width / FULL_FRAME))))
    devices = jax.local_device_count()
    # Equal batches compile once; the smallest size that needs no extra call wastes least.
    calls = math.ceil(count / (most * devices))
    size = math.ceil(count / (calls * devices)) * devices
    sharding = NamedSharding(_mesh(), PartitionSpec("videos"))
    outputs: list[Any] = []
    with tqdm(total=count, desc=label, disable=None if label else True, leave=False) as progress:
        while batch := list(itertools.islice(videos, size)):
            padded = np.stack(batch + batch[-1:] * (size - len(batch)))
            outputs.append(_compiled(module)(params, jax.device_put(padded, sharding)))
            if len(outputs) > 1:  # wait for the previous batch, while this one runs
                outputs[-2] = np.array(outputs[-2])
                progress.update(size)
        return np.concatenate(outputs)[:count]


def _mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), ("videos",))


@functools.cache
def _compiled(module: nn.Module) -> Callable:
    def apply(params: Any, videos: jax.Array) -> Any:
        # A GPU's default of TF32, or a TPU's of bfloat16, would show in a published score.
        with jax.default_matmul_precision("highest"):
            return module.apply({"params": params}, videos)

    split = PartitionSpec("videos")
    specs = (PartitionSpec(), split)
    return jax.jit(
        jax.shard_map(apply, mesh=_mesh(), in_specs=specs, out_specs=split, check_vma=False)
    )
