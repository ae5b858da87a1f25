"""Finds copies from single frames, where they are too short or too unevenly timed for `matching`.

A landmark is a frame that is far closer to a seen sample than the samples around that one are.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from cct_jax.data.copies.likeness import CLEAR_MOTION, LEAST_MOTION
from cct_jax.data.copies.seen import Match, Seen
from cct_jax.data.copies.signatures import COARSE, Signatures, in_levels

NEIGHBOURS = 8
SEARCHED = slice(COARSE.start, COARSE.start + 10)  # the terms that the tree holds
NEARNESS = 0.2  # as a share of the smaller step to the sample before or after
ROUNDING = 1  # by which the signatures of equal frames can differ
HOLE = 4  # samples that a change of rate may drop in a row
FEWEST_AT_ANOTHER_RATE = 6
LONG_CHAIN = 12  # equal samples in step, which are a copy wherever they stand
WOBBLE = 2  # frames by which resampling moves one off its even pace


class _Landmark(NamedTuple):
    frame: int
    place: int  # the seen piece's frame
    is_equal: bool  # and not only near


class Landmarks:
    def __init__(self, seen: Seen) -> None:
        from scipy.spatial import KDTree  # slow to import, and a cached search needs none

        self._seen = seen
        self._steps = _smaller_steps(seen)
        rows = np.flatnonzero(self._steps > LEAST_MOTION)
        self._rows = rows[_first_few(seen.samples[rows, SEARCHED])]
        points = in_levels(seen.samples[self._rows, SEARCHED])
        self._tree = KDTree(points, leafsize=32, balanced_tree=False)

    def find(self, signatures: Signatures, own_digest: str = "") -> list[Match]:
        frames, found, equal = len(signatures), [], set()
        for piece, marks in self._landmarks(signatures).items():
            name, _, length, gap = self._seen.pieces[piece].tolist()
            if (digest := name.decode()) == own_digest:
                continue
            equal |= {mark.frame for mark in marks if mark.is_equal}
            if span := _at_an_even_pace(marks, frames, length, gap):
                found.append(Match(digest, *span))
            for chain in _in_step(marks, gap):
                offset = chain[0].frame - chain[0].place
                first, end = max(offset, 0), min(offset + length, frames)
                start, stop = chain[0].frame - gap + 1, chain[-1].frame + gap
                equals = sum(mark.is_equal for mark in chain)
                is_overlap = start <= first and end <= stop and (equals or len(chain) > 1)
                if is_overlap or equals >= LONG_CHAIN:
                    found.append(Match(digest, max(start, first), min(stop, end)))
        # An equal frame outside every copy shows a world whose frames recur by chance, as a
        # maze's do. Landmarks prove nothing there.
        covered = {frame for match in found for frame in range(match.start, match.stop)}
        return found if equal <= covered else []

    def _landmarks(self, signatures: Signatures) -> dict[int, list[_Landmark]]:
        """By seen piece, in order of frame."""
        seen, points = self._seen, in_levels(signatures[:, SEARCHED])
        distances, nearest = self._tree.query(points, NEIGHBOURS, eps=2, distance_upper_bound=4)
        frames, rank = np.nonzero(np.isfinite(distances))
        rows = self._rows[nearest[frames, rank]]
        difference = signatures[frames].astype(np.int32) - seen.samples[rows, :-1]
        error = np.linalg.norm(in_levels(difference[:, COARSE]), axis=1)
        # Where little moves, many frames are near each other, and only an equal one counts.
        is_near = (error <= NEARNESS * self._steps[rows]) & (self._steps[rows] >= CLEAR_MOTION)
        is_equal = np.abs(difference).max(1, initial=0) <= ROUNDING
        pieces = np.searchsorted(seen.bounds, rows, side="right") - 1
        places = (rows - seen.bounds[pieces]) * seen.pieces["gap"][pieces]
        found = defaultdict(list)
        for piece, *mark in np.c_[pieces, frames, places, is_equal][is_near | is_equal].tolist():
            found[piece].append(_Landmark(*mark))
        return found


def _in_step(marks: list[_Landmark], gap: int) -> Iterator[list[_Landmark]]:
    """The runs of landmarks that keep one offset."""
    chain: list[_Landmark] = []
    for mark in sorted(marks, key=lambda mark: (mark.frame - mark.place, mark.frame)):
        if chain and not (
            0 < mark.frame - chain[-1].frame == mark.place - chain[-1].place <= HOLE * gap
        ):
            yield chain
            chain = []
        chain.append(mark)
    yield chain


def _at_an_even_pace(
    marks: list[_Landmark], frames: int, length: int, gap: int
) -> tuple[int, int] | None:
    """Where the piece lies in the clip, if landmarks at any one pace mark all of that."""
    at, places, _ = np.array(marks).T
    half = len(at) // 2
    moved = places[half:][:half] - places[:half]
    if (moved > 0).sum() < FEWEST_AT_ANOTHER_RATE / 2:
        return None
    # Medians, since a clip that comes back to a place has landmarks off the line.
    pace = np.median((at[half:][:half] - at[:half])[moved > 0] / moved[moved > 0])
    if not 1 / HOLE <= pace <= HOLE:
        return None
    offset = np.median(at - pace * places)
    on_line = np.abs(at - offset - pace * places) <= WOBBLE
    count = min(len(set(at[on_line])), len(set(places[on_line])))
    if count < max(FEWEST_AT_ANOTHER_RATE, len(at) / 2):
        return None
    start, stop = max(round(offset), 0), min(round(offset + pace * length), frames)
    hole = HOLE * gap * pace
    # Episodes that open alike drift apart, and a copy lasts from end to end.
    unmarked = max(at[on_line].min() - start, stop - at[on_line].max())
    if unmarked > min(hole, (stop - start) / 4) or np.diff(at[on_line]).max() > 1.5 * hole:
        return None
    return 0 if start <= WOBBLE else start, frames if frames - stop <= WOBBLE else stop


def _smaller_steps(seen: Seen) -> Float[np.ndarray, " samples"]:
    """How far each sample is from the nearer of those beside it in its piece."""
    steps = np.full(len(seen.samples) + 1, np.inf, np.float32)
    for at in range(0, len(seen.samples), 2**16):
        block = in_levels(seen.samples[at : at + 2**16 + 1, COARSE])
        steps[at + 1 : at + len(block)] = np.linalg.norm(np.diff(block, axis=0), axis=1)
    steps[seen.bounds] = np.inf
    return np.nan_to_num(np.minimum(steps[:-1], steps[1:]), posinf=0)


def _first_few(points: Int[np.ndarray, "rows terms"]) -> Int[np.ndarray, " kept"]:
    """Of rows that are equal, as many as a search returns: a tree is slow on more."""
    whole_rows = np.ascontiguousarray(points).view(f"V{points.itemsize * points.shape[1]}").ravel()
    order = np.argsort(whole_rows, kind="stable")
    is_surplus = np.zeros(len(order), bool)
    is_surplus[NEIGHBOURS:] = whole_rows[order[NEIGHBOURS:]] == whole_rows[order[:-NEIGHBOURS]]
    return order[~is_surplus]
