"""Finds the runs of a clip's frames that are copies of seen footage.

A search for a few frames' motion proposes alignments with seen pieces, and each is then judged
along its whole length.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from cct_jax.data.copies.landmarks import Landmarks
from cct_jax.data.copies.likeness import LEAST_MOTION, unlikeness
from cct_jax.data.copies.seen import Match, Seen
from cct_jax.data.copies.signatures import COARSE, LOOK, Signatures, cuts, in_levels

MATCHER_VERSION = 2  # raise it whenever the same footage would give other matches
SPEEDS = (1, 2, 0.5)  # a copy may also have twice or half the frame rate
KEY_SAMPLES = 4
KEY_WIDTH = 12
NEIGHBOURS = 4
KEY_RADIUS = 0.4
# Only the likeliest alignments are judged, so repetitive footage costs no more.
FEWEST_ALIGNMENTS, FRAMES_PER_ALIGNMENT = 10, 16
REACH = 512  # samples judged on either side of those that the search found

SHORT_RUN = 32  # frames; a shorter run must be a whole clip, or where two clips overlap
SHORTEST_OVERLAP = 16  # frames, or half of a clip
LONG_RUN = 96  # frames; no likeness lasts so long by chance
# Where several clips are nearly copies, likeness is common, and a copy must be this much closer.
RIVALS, MARGIN = 2, 3


class _Run(NamedTuple):
    match: Match
    unlikeness: float
    could_be_copy: bool  # by its length, and by where it begins and ends


class Matcher:
    def __init__(self, seen: Seen) -> None:
        from scipy.spatial import KDTree  # slow to import, and a cached search needs none

        self._seen, self._landmarks = seen, Landmarks(seen)
        self._owners = np.repeat(np.arange(len(seen.pieces)), np.diff(seen.bounds))
        last = len(seen.samples) - KEY_SAMPLES + 1
        firsts = np.flatnonzero(self._owners[: max(last, 0)] == self._owners[KEY_SAMPLES - 1 :])
        gaps = seen.pieces["gap"][self._owners[firsts]]
        self._trees = {}
        for gap in np.unique(gaps).tolist():
            rows, keys = _keys(seen.samples, firsts[gaps == gap], 1)
            # A tree is slow on many equal points, and footage that repeats needs only one.
            _, distinct = np.unique(keys.view(f"V{keys.itemsize * KEY_WIDTH}"), return_index=True)
            tree = KDTree(keys[distinct], leafsize=32, balanced_tree=False)
            self._trees[gap] = tree, rows[distinct]

    def find(self, signatures: Signatures, own_digest: str = "") -> list[Match]:
        """Pieces of the clip itself are passed over: its end may well repeat its beginning."""
        votes = defaultdict(list)
        for piece, step, offset, sample, weight in self._proposals(signatures, own_digest):
            votes[piece, step, offset].append((sample, weight))
        likeliest = sorted(votes, key=lambda key: -sum(weight for _, weight in votes[key]))
        runs: list[_Run] = []
        cut_follows = cuts(signatures)
        for key in likeliest[: FEWEST_ALIGNMENTS + len(signatures) // FRAMES_PER_ALIGNMENT]:
            voters = np.array([sample for sample, _ in votes[key]])
            runs += self._runs(signatures, cut_follows, *key, voters)
        return _standing_out(runs) + self._landmarks.find(signatures, own_digest)

    def _proposals(
        self, signatures: Signatures, own_digest: str
    ) -> Iterator[tuple[int, int, int, int, float]]:
        """Each says that sample i of a piece is frame `offset + i * step`, and how likely it is."""
        for gap, (tree, rows) in self._trees.items():
            for step in [int(gap * speed) for speed in SPEEDS if gap * speed >= 1]:
                firsts = np.arange(len(signatures) - (KEY_SAMPLES - 1) * step)
                frames, keys = _keys(signatures, firsts, step)
                distances, nearest = tree.query(
                    keys, NEIGHBOURS, eps=2, distance_upper_bound=KEY_RADIUS
                )
                query, rank = np.nonzero(np.isfinite(distances))
                found = rows[nearest[query, rank]]
                pieces = self._owners[found]
                samples = found - self._seen.bounds[pieces]
                weights = 1 / (distances[query, rank] + 0.02) ** 2
                offsets = frames[query] - samples * step
                columns = pieces, np.full_like(pieces, step), offsets, samples, weights
                other = self._seen.pieces["digest"][pieces] != own_digest.encode()
                yield from zip(*(column[other].tolist() for column in columns), strict=True)

    def _runs(
        self,
        signatures: Signatures,
        cut_follows: Bool[np.ndarray, " time"],
        piece: int,
        step: int,
        offset: int,
        voters: Int[np.ndarray, " votes"],
    ) -> Iterator[_Run]:
        """The runs that might be copies under one alignment."""
        digest, _, length, gap = self._seen.pieces[piece].tolist()
        all_samples = self._seen.samples[self._seen.bounds[piece] : self._seen.bounds[piece + 1]]
        frames, its_frames = len(signatures), -(-length * step // gap)
        low, high = max(0, -(offset // step)), min(len(all_samples), -((offset - frames) // step))
        numbers = np.arange(max(low, voters.min() - REACH), min(high, voters.max() + REACH))
        samples, at = all_samples[numbers], offset + numbers * step
        theirs, ours = in_levels(samples[:, :-1]), in_levels(signatures[at])

        # Likely runs are the whole overlap, and those as close as the frames that were found.
        distances = np.linalg.norm((theirs - ours)[:, LOOK], axis=1)
        usual = np.median(distances[voters[:, None] - numbers[0] + np.arange(KEY_SAMPLES)])
        close = runs_of(distances <= 2.5 * usual + 0.5)
        for first, end in dict.fromkeys([(0, len(numbers)), *close]):
            start = max(at[first] - step + 1, offset, 0)
            stop = min(at[end - 1] + step, offset + its_frames, frames)
            if end - first < KEY_SAMPLES:
                continue
            # A copy ends where a clip does, or at a cut. Episodes that are alike drift apart.
            opens = numbers[first] == low or samples[first - 1, -1]
            opens = opens or cut_follows[max(start - 1, 0) : at[first]].any()
            closes = numbers[end - 1] == high - 1 or samples[end - 1, -1]
            closes = closes or cut_follows[at[end - 1] : stop].any()
            count, shorter = stop - start, min(frames, its_frames)
            is_overlap = end - first == high - low and count >= min(SHORTEST_OVERLAP, shorter / 2)
            could_be_copy = (
                count >= LONG_RUN or is_overlap or (opens and closes and count >= SHORT_RUN)
            )
            match = Match(digest.decode(), int(start), int(stop))
            is_doubtful = step != gap or (count < SHORT_RUN and not count == frames == its_frames)
            score = unlikeness(theirs[first:end], ours[first:end], is_doubtful)
            if count < min(SHORT_RUN, shorter):
                score *= 2  # Many pairs of clips end and begin alike for a moment.
            yield _Run(match, score, bool(could_be_copy))


def runs_of(flags: Bool[np.ndarray, " time"]) -> list[tuple[int, int]]:
    """The start and stop of each run of true."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _standing_out(runs: list[_Run]) -> list[Match]:
    copies = [run for run in runs if run.could_be_copy and run.unlikeness <= 1]
    near = [run for run in runs if 1 < run.unlikeness < MARGIN]
    found = []
    for (digest, start, stop), score, _ in copies:
        rivals = {
            other.digest
            for other, other_score, _ in near
            if other_score < MARGIN * score
            and min(stop, other.stop) - max(start, other.start) > (stop - start) / 2
        }
        if len(rivals - {digest}) < RIVALS:
            found.append(Match(digest, start, stop))
    return found


def _keys(
    signatures: Signatures, firsts: Int[np.ndarray, " rows"], step: int
) -> tuple[Int[np.ndarray, " moving"], Float[np.ndarray, "moving width"]]:
    """The rows after which anything moves, each with the direction of that motion."""
    keys = np.empty((len(firsts), KEY_WIDTH), np.float32)
    for at in range(0, len(firsts), 2**16):
        rows = firsts[at : at + 2**16, None] + step * np.arange(KEY_SAMPLES)
        run = in_levels(signatures[rows, COARSE])
        motion = run - run.mean(axis=1, keepdims=True)
        keys[at : at + 2**16] = motion.reshape(len(run), -1) @ _PROJECTION
    sizes = np.linalg.norm(keys, axis=1)
    moving = sizes > LEAST_MOTION / 2
    return firsts[moving], keys[moving] / sizes[moving, None]


def _projection() -> Float[np.ndarray, "motion width"]:
    inputs = KEY_SAMPLES * (COARSE.stop - COARSE.start)
    signs = np.random.PCG64(0).random_raw((inputs, KEY_WIDTH)) % 2 - 0.5
    return np.linalg.qr(signs)[0].astype(np.float32)


_PROJECTION = _projection()
