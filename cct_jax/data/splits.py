"""Decides which stored frames are trained on and which are held out."""

import logging
import unicodedata
from collections.abc import Iterable
from pathlib import PurePosixPath

from cct_jax.data.builder import summarise
from cct_jax.data.clips import Dataset, span
from cct_jax.data.config import DataConfig
from cct_jax.data.store import Recording, Store, StoredClips
from cct_jax.data.stored_dataset import StoredDataset
from cct_jax.data.videos import ARRAY_SUFFIXES, VIDEO_SUFFIXES, natural_key
from cct_jax.errors import require
from cct_jax.files import digest

log = logging.getLogger(__name__)

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing", "val", "valid", "validation"], "test"),
}
LONG_RECORDING = 3000  # frames; from here on a recording gives its end, not its whole
SHORTEST_END = 300  # frames, enough for the paper's rollout

Sides = tuple[list[Recording], list[Recording]]  # train, held out


def named_split(parts: Iterable[str]) -> str:
    """The split that the outermost folder such as `train` or `val` puts a path in."""
    return next((SPLIT_NAMES[p.lower()] for p in parts if p.lower() in SPLIT_NAMES), "train")


def split_dataset(store: Store, config: DataConfig) -> Dataset:
    recordings = sorted(store.recordings, key=lambda recording: natural_key(recording.name))
    needed = span(config.window, config.frame_skip)
    train = [recording for recording in recordings if recording.split == "train"]
    held_out = [recording for recording in recordings if recording.split == "test"]
    if train and held_out:
        trained = {recording.digest for recording in train}
        if leaked := [recording.name for recording in held_out if recording.digest in trained]:
            log.warning("%d test clip(s) are also training clips%s", len(leaked), summarise(leaked))
    else:
        train, held_out = _choose(_without_copies(recordings), config.held_out_fraction, needed)

    short = [f"{r.name}: {r.length:,} frames to train on" for r in train if r.length < needed]
    window = (
        f"the {needed:,} frames that data.window={config.window} spans at "
        f"data.frame_skip={config.frame_skip}"
    )
    require(
        len(short) < len(train),
        f"no training clip has {window}; lower either, or add longer clips{summarise(short)}",
    )
    if short:
        log.warning("skipped %d clip(s) shorter than %s%s", len(short), window, summarise(short))

    sides = StoredClips(store, train, config.memory_gb), StoredClips(store, held_out)
    log.info("training on %s; holding out %s", sides[0].describe(), sides[1].describe())
    contents = [[(r.digest, r.start, r.length) for r in side] for side in (train, held_out)]
    return StoredDataset(*sides, store.has_actions, digest([store.resolution, contents]))


def _choose(recordings: list[Recording], fraction: float, needed: int) -> Sides:
    """Each recording's side follows from its own name and length, unless that empties a side."""
    train, held_out = [], []
    for recording in recordings:
        if recording.length >= LONG_RECORDING:
            beginning, end = _cut(recording, fraction)
            train.append(beginning)
            held_out.append(end)
        else:
            (held_out if _lot(recording) < fraction else train).append(recording)
    if all(any(r.length >= needed for r in side) for side in (train, held_out)):
        return train, held_out
    usable = [recording for recording in recordings if recording.length >= needed]
    if not usable:
        return recordings, []

    chosen = min(usable, key=_lot)
    train = [recording for recording in recordings if recording is not chosen]
    if len(usable) == 1:
        beginning, chosen = _cut(chosen, fraction)
        train.append(beginning)
    log.warning(
        "too few clips to split by name, so frames %d to %d of %s are held out. Adding clips can "
        "change this; train/ and test/ folders fix it",
        *(chosen.start, chosen.start + chosen.length - 1, chosen.name),
    )
    return train, [chosen]


def _cut(recording: Recording, fraction: float) -> tuple[Recording, Recording]:
    length = recording.length
    end = max(int(fraction * length), min(SHORTEST_END, length // 2))
    beginning = recording._replace(length=length - end)
    return beginning, recording._replace(start=length - end, length=end)


def _lot(recording: Recording) -> float:
    """A number in [0, 1) that survives saving the clip in another format or on another system."""
    path = PurePosixPath(unicodedata.normalize("NFC", recording.name))
    if path.suffix.lower() in VIDEO_SUFFIXES | ARRAY_SUFFIXES:
        path = path.with_suffix("")
    return int(digest(str(path))[:8], 16) / 16**8


def _without_copies(recordings: list[Recording]) -> list[Recording]:
    """A copy under another name could land on the other side of the split."""
    originals: dict[str, Recording] = {}
    for recording in sorted(recordings, key=lambda recording: len(recording.name)):
        originals.setdefault(recording.digest, recording)
    if copies := [r.name for r in recordings if originals[r.digest] is not r]:
        log.warning("skipped %d exact copies of other clips%s", len(copies), summarise(copies))
    return [recording for recording in recordings if originals[recording.digest] is recording]
