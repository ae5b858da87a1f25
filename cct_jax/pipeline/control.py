"""Does a model follow its actions? Rollouts under the true ones, and under another clip's."""

from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Float

from cct_jax._support import files
from cct_jax.data import windows
from cct_jax.data.config import DataConfig
from cct_jax.data.datasets import Dataset
from cct_jax.diffusion.config import MAX_SEED
from cct_jax.inference.run import Run
from cct_jax.metrics.extractors.pixels import finite_psnr
from cct_jax.metrics.recordings import Recordings
from cct_jax.report.control import PICTURES, RECORD
from cct_jax.specs import KEY, Actions, ActionSpace, Pixels, Stored
from cct_jax.workdir import records
from cct_jax.workdir.formats import Record

FRAMES = 4  # Later ones have drifted, whatever the actions.
MAX_SHOWN = 12


def write_control(run: Run, rollout: Path, dataset: Dataset) -> Record:
    """The score and its picture are kept in the folder of the rollout that has their settings."""
    path, config = rollout / RECORD, run.config
    data, clips = config.data, config.rollout.num_clips
    frames = min(FRAMES, config.rollout.horizon)
    origin = Recordings.named(windows.recordings_of(dataset, data, clips, data.context + frames))
    if not records.damaged_files(path, "control"):
        saved = records.read(path, "control")["score"]
        if saved.get("recordings", clips) == origin.count:
            return saved

    batch = min(clips, config.rollout.batch_size * jax.local_device_count())
    psnr, show = np.empty((2, clips)), run.model.codec.show
    for first in range(0, clips, batch):
        # Every batch is full, so that nothing is compiled again.
        rows = (first + np.arange(batch)) % clips
        video, actions = windows.held_out_clips(
            dataset, data, rows.tolist(), data.context + frames, among=clips
        )
        context, before = video[:, : data.context], actions[:, : data.context]
        others = _other_actions(dataset, data, np.random.default_rng(first), batch, frames)
        truth = show(video[:, data.context :])
        seed = (config.rollout.seed + first) % MAX_SEED
        for found, given in zip(psnr, (actions[:, data.context :], others), strict=True):
            made = run.rollout(context, frames, seed, _unknown_as_none(given), before)
            found[first : first + batch] = _psnr(show(made), truth)[: clips - first]
        if first == 0:
            labels = _draw(run, rollout / PICTURES, context, before)
    score = origin.mean(psnr[0] - psnr[1]) | {
        "true": origin.mean(psnr[0]),
        "other": origin.mean(psnr[1]),
        "clips": clips,
        "recordings": origin.count,
        "frames": frames,
    }
    records.write(path, {"score": score, "labels": labels}, [rollout / PICTURES])
    return score


def _other_actions(
    dataset: Dataset, data: DataConfig, rng: np.random.Generator, clips: int, frames: int
) -> Actions:
    """Of training windows, joined if one is too short.

    They are drawn independently, whereas a swap between two scored clips would tie their scores.
    """
    each = min(frames, max(data.window - 1, 1))
    shape = (min(each + 1, data.window), data.frame_skip)
    starts = dataset.train.random_starts(rng, clips * -(-frames // each), *shape)
    actions = dataset.train.read(starts, *shape).actions[:, -each:]
    return actions.reshape(clips, -1, *actions.shape[2:])[:, :frames]


def _unknown_as_none(actions: Actions) -> np.ndarray:
    spelled = np.array(actions, object)
    spelled[np.isnan(np.asarray(actions))] = None
    return spelled


def _psnr(made: Pixels, truth: Pixels) -> Float[np.ndarray, " batch"]:
    pair = (np.float32(video).reshape(-1, *video.shape[2:]) / 255 for video in (made, truth))
    return np.asarray(finite_psnr(*map(jax.numpy.asarray, pair))).reshape(len(made), -1).mean(1)


def _draw(run: Run, path: Path, context: Stored, before: np.ndarray) -> list[str]:
    """Saves the first clip's last context frame, and what follows as each action is held."""
    assert run.model.actions
    examples = dict(list(_examples(run.model.actions))[:MAX_SHOWN])
    batch, held = len(context), [[action] * FRAMES for action in examples.values()]
    same = np.zeros(batch, int)
    made = [
        run.rollout(context[same], FRAMES, None, (held[i:] + held * batch)[:batch], before[same])
        for i in range(0, len(held), batch)
    ]
    opening = context[np.zeros(len(held), int), -1:]
    strips = np.concatenate([opening, np.concatenate(made)[: len(held)]], axis=1)
    with files.atomic_path(path) as scratch:
        np.save(scratch, run.model.codec.show(strips))
    return list(examples)


def _examples(space: ActionSpace) -> Iterator[tuple[str, dict[str, float]]]:
    """One part at a time, with the others at rest."""
    if not space.takes_ids:
        yield "at rest", {}
    for part in space.parts:
        if not part.choices:
            for value in (part.mean - 2 * part.spread, part.mean + 2 * part.spread):
                value = min(max(value, part.low), part.high)
                yield f"{part.name} = {value:.3g}", {part.name: value}
        for index, choice in enumerate(part.choices):
            if space.takes_ids:
                yield choice, {part.name: index}
            elif index:
                label = part.name if part.choices == KEY else f"{part.name} = {choice}"
                yield label, {part.name: index}
