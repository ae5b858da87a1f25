"""Decides which stored frames are trained on and which are held out."""

import logging

from cct_jax._support.errors import require
from cct_jax._support.files import digest
from cct_jax._support.wording import counted
from cct_jax.data.clips import span
from cct_jax.data.config import DataConfig
from cct_jax.data.sources.layout import TEST, TRAIN
from cct_jax.data.store import Store, StoredClips
from cct_jax.data.store.builder import summarise
from cct_jax.data.store.overlap import find_among, without
from cct_jax.data.store.own_split import choose_sides, top_up
from cct_jax.data.store.recording import in_order, stretches_of
from cct_jax.data.store.stored_dataset import StoredDataset

log = logging.getLogger(__name__)


def split_dataset(store: Store, config: DataConfig, least_held_out: int = 0) -> StoredDataset:
    recordings = in_order(store.recordings)
    needed = span(config.window, config.frame_skip)
    train = [recording for recording in recordings if recording.split == TRAIN]
    held_out = [recording for recording in recordings if recording.split == TEST]
    require(train, f"no readable training clip was found{summarise(store.skipped)}")
    require(not store.lost_sides, f"no held-out clip could be read{summarise(store.skipped)}")
    if not held_out:
        train, held_out = choose_sides(store, recordings, config.held_out_fraction, needed)
    train, held_out = top_up((train, held_out), least_held_out)
    train, held_out = stretches_of(train), stretches_of(held_out)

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
        log.warning(
            "skipped %s shorter than %s%s", counted(len(short), "clip"), window, summarise(short)
        )

    matches = find_among(store, held_out, train)
    sides = (
        StoredClips(store, train, config.memory_gb),
        StoredClips(store, without(held_out, matches)),
    )
    left_out = sum(recording.length for recording in held_out) - int(sides[1].lengths.sum())
    if left_out:
        names = [r.name for r, found in zip(held_out, matches, strict=True) if found]
        log.warning(
            "left out %s held-out frames that the training clips also hold, in%s",
            *(f"{left_out:,}", summarise(names)),
        )
    log.info("training on %s; holding out %s", sides[0].describe(), sides[1].describe())
    contents = [[recording.piece for recording in side] for side in (train, held_out)]
    fingerprint = digest([store.frames.resolution, contents])
    return StoredDataset(*sides, store.has_actions, fingerprint, left_out)
