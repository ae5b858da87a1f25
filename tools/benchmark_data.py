"""Measures the data pipeline on a DMLab-format tar: speed, size on disk and peak memory.

    python tools/benchmark_data.py --episode dmlab/test/49/624.npz

The tar repeats one episode. Without --episode it is a maze, which compresses better than DMLab.
"""

import argparse
import contextlib
import io
import itertools
import json
import multiprocessing
import os
import resource
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from cct_jax.data.config import DataConfig
from cct_jax.data.datasets import Dataset, open_dataset
from cct_jax.data.windows import held_out_clips, train_batches

BATCH_SIZE = 32


def benchmark(episode: Path | None = None, clips: int = 50, batches: int = 200) -> dict[str, dict]:
    """Figures for `clips` and for ten times as many, each in a fresh process, and for the maze."""
    maze = DataConfig()
    video = np.load(episode)["video"] if episode else _maze_episode()
    figures = {}
    for count in (clips, 10 * clips):
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            _write_tar(Path(folder) / "dmlab.tar", video, count)
            job = process.submit(_measure_store, Path(folder), count, batches)
            figures[f"{count}_clips"] = job.result()
    return figures | {"maze": _window_rate(open_dataset(maze), maze, max(2, batches // 10))}


def _maze_episode() -> np.ndarray:
    config = DataConfig(frame_skip=1)
    return held_out_clips(open_dataset(config), config, [0], 300).video[0]


def _write_tar(path: Path, video: np.ndarray, count: int) -> None:
    with tarfile.open(path, "w") as tar:
        for split, frames, copies in [("train", video, count - 1), ("test", video[::-1], 1)]:
            npz = io.BytesIO()
            np.savez_compressed(npz, video=frames, actions=np.zeros(len(frames), int))
            for number in range(copies):
                member = tarfile.TarInfo(f"dmlab/{split}/0/{number}.npz")
                member.size = len(npz.getvalue())
                tar.addfile(member, io.BytesIO(npz.getvalue()))


def _measure_store(folder: Path, count: int, batches: int) -> dict[str, float]:
    os.environ["CCT_CACHE_DIR"] = str(folder / "cache")
    config = DataConfig(name="dmlab", path=str(folder), memory_gb=0)
    start = time.process_time()
    dataset = open_dataset(config)
    seconds = time.process_time() - start
    stored = sum(path.stat().st_size for path in (folder / "cache").rglob("*") if path.is_file())
    figures = _window_rate(dataset, config, batches)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return figures | {
        "clips_prepared_per_cpu_second": round(count / seconds, 1),
        "stored_over_download": round(stored / (folder / "dmlab.tar").stat().st_size, 2),
        "peak_memory_mb": round(peak / (1e6 if sys.platform == "darwin" else 1e3)),
    }


def _window_rate(dataset: Dataset, config: DataConfig, batches: int) -> dict[str, float]:
    with contextlib.closing(train_batches(dataset, config, seed=0, batch_size=BATCH_SIZE)) as warm:
        next(warm)
    wall, cpu = time.perf_counter(), time.process_time()
    with contextlib.closing(train_batches(dataset, config, seed=1, batch_size=BATCH_SIZE)) as timed:
        windows = sum(len(batch.video) for batch in itertools.islice(timed, batches))
        return {
            "windows_per_second": round(windows / (time.perf_counter() - wall)),
            "windows_per_cpu_second": round(windows / (time.process_time() - cpu)),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episode", type=Path, help="one npz of TECO's DMLab")
    parser.add_argument("--clips", type=int, default=50)
    parser.add_argument("--batches", type=int, default=200)
    print(json.dumps(benchmark(**vars(parser.parse_args())), indent=2))


if __name__ == "__main__":
    main()
