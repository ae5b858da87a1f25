"""`--mode=rollout`: held-out clips continued by the model, stored losslessly a clip at a time."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from cct_jax import files, run_inputs, runtime, settings
from cct_jax.config import RunConfig
from cct_jax.data import windows
from cct_jax.data.datasets import Dataset
from cct_jax.formats import write_record
from cct_jax.run import Run
from cct_jax.sampling import ActionIds, ChunkGenerator, Pixels, Sampler, chunk_generator
from cct_jax.stages.preview import PREVIEW_CLIPS, write_preview
from cct_jax.training import checkpoints
from cct_jax.workdir import Workdir

RECORD = "rollout.json"  # written last, so it marks a finished folder


def clip_path(folder: Path, kind: str, index: int) -> Path:
    return folder / kind / f"{index:05d}.npy"


def held_out_clips(config: RunConfig, dataset: Dataset, indices: range) -> windows.Batch:
    frames = config.data.context + config.rollout.horizon
    return windows.held_out_clips(dataset, config.data, indices, frames)


def write_rollouts(run: Run, workdir: Workdir, dataset: Dataset | None) -> Path:
    """Rolls out `dataset`'s held-out clips, or without one, `rollout.video`. Returns the folder."""
    config, rollout = run.config, run.config.rollout
    if dataset:
        count, source = rollout.num_clips, dataset.fingerprint
    else:
        footage = run_inputs.read_opening(Path(rollout.video), config, rollout.horizon)[None]
        count, source = 1, hashlib.sha256(footage.tobytes()).hexdigest()[:12]

    def read(rows: range) -> tuple[Pixels, ActionIds | None]:
        return held_out_clips(config, dataset, rows) if dataset else (footage, None)

    sampler = Sampler(config, run.params, -(-count // jax.process_count()), workdir=workdir)
    record = _describe(run, sampler.generator, source, count)
    name = (
        f"step{run.step}-{rollout.protocol}-{rollout.solver}{rollout.steps}-{files.digest(record)}"
    )
    folder = workdir.rollouts / name
    finished = (folder / RECORD).exists()
    runtime.wait_for_peers("rollout looked for")
    if finished:
        return folder

    checkpoints.keep(workdir, run.step)
    _roll_out_share(run, sampler, folder, count, read)
    runtime.wait_for_peers("rollout written")
    if runtime.is_lead():
        real_clips, generated_clips = (
            [np.load(clip_path(folder, kind, i), "r") for i in range(min(count, PREVIEW_CLIPS))]
            for kind in ("real", "generated")
        )
        write_preview(folder, real_clips, generated_clips, config.data.context)
        calls = sampler.generator.window.network_calls
        plain = chunk_generator(settings.replace(config, {"rollout.refine_passes": 0})).window
        record |= {
            "name": name,
            "data_path": config.data.path,
            "other_data": run.trained_on_other(dataset),
            "network_calls": calls(rollout.horizon),
            "refinement_calls": calls(rollout.horizon) - plain.network_calls(rollout.horizon),
        }
        write_record(folder / RECORD, record)
    return folder


def _roll_out_share(
    run: Run,
    sampler: Sampler,
    folder: Path,
    count: int,
    read: Callable[[range], tuple[Pixels, ActionIds | None]],
) -> None:
    """This process's clips, but for the batches that an earlier attempt finished."""
    rollout, process, processes = run.config.rollout, jax.process_index(), jax.process_count()
    share = range(count * process // processes, count * (process + 1) // processes)
    batches = [share[i : i + sampler.batch_size] for i in range(0, len(share), sampler.batch_size)]
    done = set(folder.glob("generated/*.npy"))
    batches = [rows for rows in batches if {clip_path(folder, "generated", i) for i in rows} - done]
    frames = sum(map(len, batches)) * rollout.horizon
    with tqdm(
        desc="rollout", total=frames, unit="frame", mininterval=1, disable=process > 0
    ) as bar:
        for rows in batches:
            real, actions = read(rows)
            pieces = [real[:, : run.config.data.context]]
            for chunk in sampler.chunks(pieces[0], rollout.horizon, rollout.seed, rows[0], actions):
                pieces.append(chunk)
                bar.update(len(rows) * chunk.shape[1])
            for row, index in enumerate(rows):
                generated = np.concatenate([piece[row] for piece in pieces])
                _save(clip_path(folder, "real", index), real[row])
                _save(clip_path(folder, "generated", index), generated)


def _describe(run: Run, generator: ChunkGenerator, source: str, count: int) -> dict[str, Any]:
    """Everything that the frames depend on, with each "auto" as it was resolved."""
    data = run.config.data
    chosen = settings.as_dict(run.config.rollout) | {
        "num_clips": count,
        "precision": generator.network.precision,
        "cache": "on" if generator.cached else "off",
    }
    for name in ("batch_size", "checkpoint", "weights"):
        del chosen[name]
    return {
        "step": run.step,
        "weights": run.weights,
        "checksum": run.checksum,
        "source": source,
        "data": {
            key: getattr(data, key)
            for key in ("name", "resolution", "frame_skip", "window", "context")
        },
        "fused_kernels": bool(generator.network.plan.approved),
        "settings": chosen,
    }


def _save(path: Path, clip: np.ndarray) -> None:
    with files.atomic_path(path) as scratch:
        np.save(scratch, clip)
