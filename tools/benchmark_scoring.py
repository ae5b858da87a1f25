"""Times each extractor beside its PyTorch oracle: python tools/benchmark_scoring.py [NAME ...]

Both sides get the same uint8 clip from the host and the same weights, and work in full float32.
The weights are random except DINOv2's, which come from the hub. Needs tests/oracles.txt.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # for the oracles in tests/
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU

from cct_jax._support.isolation import take_turn

NAMES = ("i3d", "lpips", "lpips_vgg", "dinov2", "vjepa")


def benchmark(
    names: Sequence[str] = NAMES, frames: int = 16, resolution: int = 224, repeats: int = 3
) -> dict[str, dict[str, float]]:
    """Seconds for one clip of 64x64 frames, which V-JEPA and DINOv2 see at `resolution`."""
    return {name: _compare(name, frames, resolution, repeats) for name in names}


def _compare(name: str, frames: int, resolution: int, repeats: int) -> dict[str, float]:
    import numpy as np
    import torch
    from flax.traverse_util import unflatten_dict
    from huggingface_hub import hf_hub_download

    from cct_jax._support.tensor_files import read_tensors
    from cct_jax.metrics import batching, weights
    from cct_jax.metrics.config import EvalConfig
    from cct_jax.metrics.extractors import extractor_for
    from tests.metrics import oracles
    from tests.metrics.helpers import blotches

    torch.backends.cudnn.allow_tf32 = False
    hub = "facebook/dinov2-small"
    metric, shape, build = {
        "i3d": ("fvd", (1, frames), lambda: oracles.randomise(oracles.I3D())),
        "lpips": ("lpips", (frames, 2), lambda: oracles.LPIPS("alex")),
        "lpips_vgg": ("lpips_vgg", (frames, 2), lambda: oracles.LPIPS("vgg")),
        "dinov2": ("identity", (frames, 1), lambda: oracles.DINOv2(resolution, hub)),
        "vjepa": ("jedi", (1, frames), lambda: oracles.VJEPA(resolution)),
    }[name]
    config = EvalConfig(jedi_resolution=resolution, dinov2_resolution=resolution)
    port, oracle, videos = extractor_for(metric, config), build(), blotches(*shape, 64, 64)
    if name == "dinov2":
        tensors = read_tensors(hf_hub_download(hub, "model.safetensors"))
    else:
        tensors = oracle.checkpoint()
    params = batching.replicate(unflatten_dict(weights.to_parameters(port, tensors), sep="/"))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    oracle.to(device)
    ours, found = _time(
        lambda: batching.run(port.module, params, videos, len(videos), videos.size), repeats
    )
    theirs, expected = _time(lambda: oracle(videos, device).cpu().numpy(), repeats)
    return {
        "jax_seconds": ours[0],
        "torch_seconds": theirs[0],
        "speedup": theirs[0] / ours[0],
        "jax_cpu_seconds": ours[1],
        "torch_cpu_seconds": theirs[1],
        "relative_error": float(np.abs(found - expected).max() / np.abs(expected).max()),
    }


def _time(call: Callable[[], Any], repeats: int) -> tuple[tuple[float, float], Any]:
    """The best wall and CPU time after a first call, which compiles, and that call's result."""
    result, times = call(), []
    take_turn()  # as a row of tools/benchmark.py
    for _ in range(repeats):
        wall, cpu = time.perf_counter(), time.process_time()
        call()
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    return min(times), result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help=f"some of {', '.join(NAMES)}")
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--resolution", type=int, default=224, help="a multiple of 112")
    parser.add_argument("--repeats", type=int, default=3)
    print(json.dumps(benchmark(**vars(parser.parse_args())), indent=2))


if __name__ == "__main__":
    main()
