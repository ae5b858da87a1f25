"""Which frames of stored recordings a model has seen."""

from collections.abc import Sequence

import numpy as np

from cct_jax.data.seen import Seen
from cct_jax.data.signatures import sign
from cct_jax.data.store import Recording, Store, StoredClips


def seen_in(store: Store, recordings: Sequence[Recording]) -> Seen:
    clips = StoredClips(store, recordings)
    videos = (clips.read(np.array([[i, 0]]), n, 1).video[0] for i, n in enumerate(clips.lengths))
    return Seen.of([recording.piece for recording in recordings], map(sign, videos))


def unseen_pieces(store: Store, recordings: Sequence[Recording], seen: Seen) -> list[Recording]:
    found = []
    for recording in recordings:
        unseen = np.ones(recording.start + recording.length, bool)
        unseen[: recording.start] = False
        for _, start, length, _ in seen.pieces[seen.pieces["digest"] == recording.digest.encode()]:
            unseen[start : start + length] = False
        edges = np.flatnonzero(np.diff(np.r_[False, unseen, False])).reshape(-1, 2).tolist()
        found += [recording._replace(start=start, length=stop - start) for start, stop in edges]
    return found
