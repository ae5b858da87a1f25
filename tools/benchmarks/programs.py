"""Whole commands, timed once from start to exit, and the benchmarks of scoring and data."""

import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file

from cct_jax._support import settings
from cct_jax._support.errors import CctError
from cct_jax._support.isolation import take_turn
from cct_jax.data.datasets import open_dataset
from cct_jax.data.video.video_writer import save_video
from cct_jax.data.windows import held_out_clips
from cct_jax.importer import weights
from cct_jax.models.embeddings import frequencies
from cct_jax.workdir import Workdir
from tools import benchmark_data, benchmark_scoring
from tools.benchmarks.measure import RESIDENT_UNIT, Bench, Figures
from tools.benchmarks.steps import random_weights
from tools.benchmarks.table import duration

SCORED_CLIPS, SCORED_FRAMES = 32, 128
PIXEL_METRICS = ("psnr", "psnr_pooled", "ssim", "ssim_signed")  # the others download weights
SCORED_NOTE = f"PSNR and SSIM of {SCORED_CLIPS} clips of {SCORED_FRAMES} frames"
SCORING = {
    "rollout": {"horizon": SCORED_FRAMES, "steps": 1},
    "rollout.num_clips": SCORED_CLIPS,  # by its full key, to replace that of a short run
    "eval.metrics": PIXEL_METRICS,
}
TOY_MODEL = {"model.dit": {"width": 16, "depth": 1, "heads": 2}}

# A child starts with its parent's peak memory as its own, so a small process stands between.
STOPWATCH = """
import resource, subprocess, sys, time
start = time.perf_counter()
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)
"""


def _timed(bench: Bench, module: str, *flags: object) -> Figures:
    take_turn()
    return _command(bench, module, *flags)


def _command(bench: Bench, module: str, *flags: object) -> Figures:
    command = [sys.executable, "-c", STOPWATCH, sys.executable, "-m", f"cct_jax.{module}", *flags]
    environment = os.environ | {"CCT_CACHE_DIR": str(bench.folder / "cache")}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise CctError(f"{module} exited with {done.returncode}: {last_line}")
    seconds, resident = done.stdout.split()
    return {"seconds": float(seconds), "peak_bytes": int(resident) * RESIDENT_UNIT}


def _new_run(bench: Bench, name: str, changes: Mapping[str, Any] = {}) -> str:
    """The flag that names a workdir set to one step and one batch of rollouts."""
    workdir = Workdir(bench.folder / name)
    short = {"train.steps": 1, "rollout.num_clips": bench.config.train.batch_size}
    workdir.save_config(settings.replace(bench.config, {**short, **changes}))
    return f"--workdir={workdir.root}"


def train(bench: Bench, warm: bool) -> Figures:
    if warm:
        _command(bench, "main", _new_run(bench, "earlier"), "--mode=train")
    figures = _timed(bench, "main", _new_run(bench, "run"), "--mode=train")
    return figures | {"note": "one step and its checkpoint"}


def rollout(bench: Bench, warm: bool) -> Figures:
    run = _new_run(bench, "run")
    _command(bench, "main", run, "--mode=train")
    if warm:
        other_seed = f"--config.rollout.seed={bench.config.rollout.seed + 1}"
        _command(bench, "main", run, "--mode=rollout", other_seed)
    return _timed(bench, "main", run, "--mode=rollout") | {"note": "one batch"}


def evaluate(bench: Bench) -> Figures:
    """Of a finished rollout, whose model is cut down since the scores take no longer for it."""
    run = _new_run(bench, "run", TOY_MODEL | SCORING)
    _command(bench, "main", run, "--mode=train")
    _command(bench, "main", run, "--mode=evaluate", "--config.eval.resamples=20")
    return _timed(bench, "main", run, "--mode=evaluate") | {"note": SCORED_NOTE}


def score(bench: Bench, suffix: str) -> Figures:
    data = bench.config.data
    clips = held_out_clips(open_dataset(data), data, range(2 * SCORED_CLIPS), SCORED_FRAMES).video
    for name, videos in zip(("generated", "real"), np.split(clips, 2), strict=True):
        (bench.folder / name).mkdir()
        for index, video in enumerate(videos):
            write = np.save if suffix == "npy" else save_video
            write(bench.folder / name / f"{index}.{suffix}", video)
    flags = [f"--{name}={bench.folder / name}" for name in ("generated", "real")]
    flags.append(f"--metrics={','.join(PIXEL_METRICS)}")
    return _timed(bench, "cli.score", *flags) | {"note": SCORED_NOTE}


def show_help(bench: Bench) -> Figures:
    return _timed(bench, "main", "--help")


def import_checkpoint(bench: Bench) -> Figures:
    sizes, path = bench.config.model.unet, bench.folder / "unet.safetensors"
    tensors = {weights.PREFIX + "rotary_time_pos_embedding.freqs": frequencies(sizes.head_dim)}
    for name, value in flatten_dict(random_weights(bench.config), sep="/").items():
        theirs = value.transpose(3, 2, 0, 1)[:, :, None] if value.ndim == 4 else value.T
        tensors[weights.reference_name(name, len(sizes.multipliers))] = np.ascontiguousarray(theirs)
    save_file(tensors, path)
    data = settings.as_dict(bench.config.data)
    flags = [f"--config.data.{key}={data[key]}" for key in ("window", "context", "resolution")]
    figures = _timed(
        bench, "cli.import_checkpoint", path, f"--workdir={bench.folder / 'run'}", *flags
    )
    return figures | {"note": f"{path.stat().st_size / 1e6:.0f} MB"}


def extractor(bench: Bench, name: str) -> Figures:
    found = benchmark_scoring.benchmark([name])[name]
    return {"seconds": found["jax_seconds"], "note": f"PyTorch: {duration(found['torch_seconds'])}"}


def data(bench: Bench) -> Figures:
    take_turn()
    found = benchmark_data.benchmark(clips=10, batches=50)
    store, maze = found["100_clips"], found["maze"]
    return {
        "seconds": 1 / store["windows_per_second"],
        "peak_bytes": None,  # it would be that of this tool's imports; benchmark_data.py has it
        "note": f"rendering a maze: {duration(1 / maze['windows_per_second'])}",
    }
