"""A dataset on a prepared store, whose held-out side can leave out what a model has seen."""

import dataclasses
from dataclasses import dataclass

from cct_jax._support.errors import require
from cct_jax.data.clips import Dataset, Starts, span
from cct_jax.data.copies.seen import Seen
from cct_jax.data.store import StoredClips
from cct_jax.data.store.overlap import find_seen, seen_in, without


@dataclass(frozen=True)
class StoredDataset(Dataset):
    train: StoredClips
    held_out: StoredClips

    def seen(self) -> Seen:
        return seen_in(self.train.store, self.train.recordings)

    def unseen_by(self, seen: Seen) -> "StoredDataset":
        # Opening the dataset has already left out what its own training side covers.
        seen = seen.apart_from(recording.piece for recording in self.train.recordings)
        if not len(seen.pieces):
            return self
        store, recordings = self.held_out.store, self.held_out.recordings
        held_out = StoredClips(store, without(recordings, find_seen(store, recordings, seen)))
        lost = int(self.held_out.lengths.sum() - held_out.lengths.sum())
        return dataclasses.replace(self, held_out=held_out, left_out=self.left_out + lost)

    def count_held_out(self, frames: int, skip: int) -> int:
        return int((self.held_out.lengths // span(frames, skip)).sum())

    def held_out_starts(self, count: int, frames: int, skip: int) -> Starts:
        return self.held_out.fixed_starts(frames, skip, count)

    def require_usable_actions(self) -> None:
        problem = self.train.store.action_problem()
        require(not problem, problem)

    def _held_out_content(self) -> object:
        return self.held_out.store.resolution, [r.piece for r in self.held_out.recordings]
