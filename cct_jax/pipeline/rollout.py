"""`--mode=rollout`: held-out clips continued by the model, stored losslessly a clip at a time."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm

from cct_jax import runtime
from cct_jax._support import files, part_names, settings
from cct_jax.config import RunConfig, as_flat
from cct_jax.data import windows
from cct_jax.data.datasets import Dataset
from cct_jax.inference import run_inputs
from cct_jax.inference.run import Run
from cct_jax.inference.sampling import Sampler
from cct_jax.metrics.recordings import Recordings
from cct_jax.report.draw.animation import CLIPS_SHOWN, write_preview
from cct_jax.specs import Actions, AnyArray, Stored
from cct_jax.workdir import NETWORK_KEYS, Workdir, keys, records
from cct_jax.workdir.formats import Record
from cct_jax.workdir.lineage import NO_DATASET, Unseen

RECORD = "rollout.json"  # written last, so it marks a finished folder
BATCH_RECORDS = "batch-*.json"  # vouch for the clips of a folder that is not finished
KINDS = ("real", "generated")
LATENTS = "latents"  # a latent model's clips before they were decoded
CLIP_SETTINGS = ("name", "resolution", "channels", "frame_skip", "window", "context")


def clip_path(folder: Path, kind: str, index: int) -> Path:
    return folder / kind / f"{index:05d}.npy"


def kinds_of(config: RunConfig) -> tuple[str, ...]:
    return KINDS if config.model.codec == "pixels" else (*KINDS, LATENTS)


def has_floor(config: RunConfig, dataset: Dataset) -> bool:
    """Whether there are as many held-out clips again as are rolled out."""
    frames = config.data.context + config.rollout.horizon
    return windows.count_held_out(dataset, config.data, frames) >= 2 * config.rollout.num_clips


def held_out_clips(config: RunConfig, dataset: Dataset, indices: range) -> windows.Batch:
    """The clips that are rolled out and, after them, those of the floor. None overlaps another."""
    among, frames = _set_of_clips(config, dataset)
    return windows.held_out_clips(dataset, config.data, indices, frames, among)


def recordings_of(config: RunConfig, dataset: Dataset) -> Recordings:
    """Those of the clips that are rolled out."""
    names = windows.recordings_of(dataset, config.data, *_set_of_clips(config, dataset))
    return Recordings.named(names[: config.rollout.num_clips])


def _set_of_clips(config: RunConfig, dataset: Dataset) -> tuple[int, int]:
    """How many there are with the floor's, and their frames."""
    among = config.rollout.num_clips * (2 if has_floor(config, dataset) else 1)
    return among, config.data.context + config.rollout.horizon


def write_rollouts(run: Run, workdir: Workdir, unseen: Unseen | None) -> Path:
    """Rolls out the held-out clips, or without any, `rollout.video`. Returns the folder."""
    config, rollout = run.config, run.config.rollout
    if unseen:
        count, facts = rollout.num_clips, unseen.facts
    else:
        footage = run_inputs.read_opening(Path(rollout.video), config, rollout.horizon)[None]
        source = hashlib.sha256(footage.tobytes()).hexdigest()[:12]
        count, facts = 1, NO_DATASET | {"source": source}

    def read(rows: range) -> tuple[Stored, Actions | None]:
        return held_out_clips(config, unseen.dataset, rows) if unseen else (footage, None)

    sampler = Sampler(config, run.params, -(-count // jax.process_count()), workdir=workdir)
    record = _describe(run, sampler, count) | facts
    key = _key(config, record)
    solver = part_names.title(rollout.solver)
    name = f"step{run.step}-{rollout.protocol}-{solver}{rollout.steps}-{files.digest(key)}"
    found = keys.find(key, workdir.rollouts.glob(f"*/{RECORD}"), "rollout")
    folder = next((path.parent for path in found), workdir.rollouts / name)
    finished = not records.damaged_files(folder / RECORD, "rollout")
    whole = set() if finished else _whole_files(folder)
    runtime.wait_for_peers("rollout looked for")
    if finished:
        return folder

    with contextlib.suppress(FileNotFoundError):  # A run that trains on may have rotated it out.
        workdir.keep_mark(run.step).touch()
    _roll_out_share(run, sampler, folder, count, read, whole)
    runtime.wait_for_peers("rollout written")
    if runtime.is_lead():
        _finish(folder, config, count, record | {"key": key, "name": folder.name})
    return folder


def _whole_files(folder: Path) -> set[Path]:
    batches = (records.whole_files(path, "batch") for path in folder.glob(BATCH_RECORDS))
    return records.whole_files(folder / RECORD, "rollout").union(*batches)


def _finish(folder: Path, config: RunConfig, count: int, record: Record) -> None:
    clips = [[clip_path(folder, kind, i) for i in range(count)] for kind in kinds_of(config)]
    shown = ([np.load(path, "r") for path in paths[:CLIPS_SHOWN]] for paths in clips)
    previews = write_preview(folder, next(shown), next(shown), config.data.context)
    records.write(folder / RECORD, record, [*itertools.chain(*clips), *previews])
    for path in folder.glob(BATCH_RECORDS):
        path.unlink()


def _roll_out_share(
    run: Run,
    sampler: Sampler,
    folder: Path,
    count: int,
    read: Callable[[range], tuple[Stored, Actions | None]],
    whole: set[Path],
) -> None:
    """This process's clips, but for the batches whose files are `whole`."""
    kinds, codec, context = kinds_of(run.config), run.model.codec, run.config.data.context

    def files_of(rows: range) -> list[Path]:
        return [clip_path(folder, kind, index) for kind in kinds for index in rows]

    rollout, process, processes = run.config.rollout, jax.process_index(), jax.process_count()
    share = range(count * process // processes, count * (process + 1) // processes)
    batches = [share[i : i + sampler.batch_size] for i in range(0, len(share), sampler.batch_size)]
    batches = [rows for rows in batches if not whole.issuperset(files_of(rows))]
    frames = sum(map(len, batches)) * rollout.horizon
    with tqdm(
        desc="rollout", total=frames, unit="frame", mininterval=1, disable=process > 0
    ) as bar:
        for rows in batches:
            real, actions = read(rows)
            pieces = [codec.store(real[:, :context])]
            for chunk in sampler.chunks(pieces[0], rollout.horizon, rollout.seed, rows[0], actions):
                pieces.append(chunk)
                bar.update(len(rows) * chunk.shape[1])
            for row, index in enumerate(rows):
                stored = np.concatenate([piece[row : row + 1] for piece in pieces], axis=1)
                true = codec.show(real[row : row + 1])
                generated = np.concatenate([true[:, :context], codec.show(stored[:, context:])], 1)
                for kind, clip in zip(kinds, (true, generated, stored), strict=False):
                    _save(clip_path(folder, kind, index), clip[0])
            records.write(folder / f"batch-{rows[0]}-{rows[-1]}.json", {}, files_of(rows))


def _describe(run: Run, sampler: Sampler, count: int) -> Record:
    """Its "settings" have each "auto" as it was resolved, and its "config" is as it was given."""
    config, horizon, window = run.config, run.config.rollout.horizon, sampler.window
    chosen = settings.as_dict(config.rollout) | {
        "num_clips": count,
        "precision": sampler.model.precision,
        "cache": "on" if window.cached else "off",
    }
    for name in ("batch_size", "checkpoint", "weights"):
        del chosen[name]
    calls = window.network_calls(sampler.model.process, horizon)
    plain = replace(window, config=replace(window.config, refine_passes=0))
    return {
        "step": run.step,
        "weights": run.weights,
        "checksum": run.checksum,
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(run.params)),
        "data": {key: getattr(config.data, key) for key in CLIP_SETTINGS},
        "data_path": config.data.path,
        "fused_kernels": bool(sampler.model.plan.approved),
        "settings": chosen,
        "network_calls": calls,
        "refinement_calls": calls - plain.network_calls(sampler.model.process, horizon),
        "config": as_flat(config),
    }


def _key(config: RunConfig, record: Record) -> keys.Key:
    """Everything that the frames depend on."""
    prefixes = (*NETWORK_KEYS, "rollout.", *(f"data.{name}" for name in CLIP_SETTINGS))
    resolved = {f"rollout.{n}": record["settings"][n] for n in ("num_clips", "precision", "cache")}
    contents = ("step", "weights", "checksum", "fused_kernels", "source", "windows")
    # What these three came to is among the contents.
    choices = ("model.kernels", "rollout.checkpoint", "rollout.weights")
    chosen = keys.settings_in(config, *prefixes, but=choices)
    return chosen | resolved | {name: record[name] for name in contents}


def _save(path: Path, clip: AnyArray) -> None:
    with files.atomic_path(path) as scratch:
        np.save(scratch, clip)
