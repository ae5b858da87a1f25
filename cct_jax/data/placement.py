"""Where evaluation clips lie in held-out recordings: at random, disjoint, and repeatably.

A clip tries offsets in an order of its own, which no seed or horizon changes, and takes the first
that fits. Its offset is thus uniform among those that fit, and it keeps it for as long as it fits.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from cct_jax.data.clips import Starts


def place_clips(
    lengths: Int[np.ndarray, " recordings"], keys: Sequence[int], span: int, count: int | None
) -> Starts:
    """`count` clips of `span` frames. A recording's key is 48 bits that follow from its content."""
    turns = _turns(lengths, np.array(keys) / 2**48, span)[:count]
    by_recording = defaultdict(list)
    for clip, (recording, turn) in enumerate(turns.tolist()):
        by_recording[recording].append((turn, clip))
    starts = turns.copy()
    for recording, clips in by_recording.items():
        own_turns, numbers = zip(*sorted(clips), strict=True)
        seeds = [(keys[recording], turn) for turn in own_turns]
        starts[list(numbers), 1] = _offsets(int(lengths[recording]), span, seeds)
    return starts


def _turns(lengths: np.ndarray, phases: np.ndarray, span: int) -> Int[np.ndarray, "clips 2"]:
    """Each clip's recording, and which of that recording's clips it is.

    Recordings take turns at rates in proportion to their lengths, so any first few clips are a
    fair sample. A longer span ends that sequence sooner. Where a recording has no room for its
    turn, one from the end takes its number, so that no other clip's number changes.
    """
    counts = np.ceil(lengths / span - phases).astype(np.int64)
    recording = np.repeat(np.arange(len(lengths)), counts)
    turn = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    order = np.argsort((turn + phases[recording]) / lengths[recording], kind="stable")
    turns = np.stack([recording, turn], axis=1)[order]
    fits = turns[:, 1] < lengths[turns[:, 0]] // span
    total = fits.sum()
    turns[:total][~fits[:total]] = turns[total:][fits[total:]]
    return turns[:total]


def _offsets(length: int, span: int, seeds: Sequence[tuple[int, int]]) -> list[int]:
    """An offset fits if its clip overlaps no earlier one, and leaves room for the later ones."""
    offsets = []
    taken = np.array([-span, length])  # sorted, between two that stand for the recording's ends
    spare = length // span - len(seeds)
    for seed in seeds:
        # NumPy promises the same raw bits in every version, but not the same `integers`.
        bits, tries = np.random.PCG64(seed), 32
        while True:
            tried = (bits.random_raw(tries) % length).astype(np.int64)
            following = np.searchsorted(taken, tried, side="right")
            before, after = tried - taken[following - 1] - span, taken[following] - tried - span
            wasted = (before % span + after % span) // span
            fitting = np.flatnonzero((before >= 0) & (after >= 0) & (wasted <= spare))
            if fitting.size:
                break
            tries = min(2 * tries, 2**16)
        first = fitting[0]
        offsets.append(int(tried[first]))
        taken = np.insert(taken, following[first], tried[first])
        spare -= wasted[first]
    return offsets
