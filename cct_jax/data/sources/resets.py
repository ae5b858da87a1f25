"""Finds where the episodes lie in one long array of frames, from the arrays beside it."""

import itertools
import math
import re
from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool

from cct_jax._support.errors import require
from cct_jax.data.video.array_files import LazyArray
from cct_jax.data.videos import reading

# The surest kind comes first.
KINDS = {
    "first": r"(is_)?first|episode_starts?|resets?",
    "number": r"episode(_(index|idx|ids?))?",
    "end": r"episode_ends",
    "length": r"episode_lengths",
    "last": r"is_last",
    "done": r"(is_|next\.)?(done|terminal|timeout|terminated|truncated|termination|truncation)s?",
}
LISTS = ("end", "length")  # These have a value for each episode.

Arrays = Mapping[str, LazyArray]
Flags = Bool[np.ndarray, " edges"]  # for each frame, and for the end of the last


def marks_in(arrays: Arrays, kind: str) -> list[str]:
    named = [key for key in arrays if re.fullmatch(KINDS[kind], key.rpartition("/")[2])]
    return [key for key in named if math.prod(arrays[key].shape) > 1]


def marked_frames(arrays: Arrays) -> tuple[int, ...]:
    """The number of frames that the marks are for, where the video itself does not tell."""
    keys = [key for kind in KINDS if kind not in LISTS for key in marks_in(arrays, kind)]
    return arrays[keys[0]].shape[:1] if keys else ()


def episode_spans(steps: tuple[int, ...], arrays: Arrays, owner: str) -> list[range]:
    """Counted through all [*clips, time] frames. The first kind of mark that cuts is used."""
    total = math.prod(steps)
    edges, unsure = np.zeros((2, total + 1), bool)
    edges[:: steps[-1]] = True
    firsts = edges.copy()
    for kind in KINDS:
        for key in marks_in(arrays, kind):
            with reading(arrays[key].path):
                marks = np.asarray(arrays[key].load()).ravel()
            require(marks.dtype.kind in "biuf", f"{key!r} of {owner} is {marks.dtype}, not numbers")
            if kind == "done":
                unsure |= _around_endings(marks != 0, steps, f"{key!r} of {owner}")
            else:
                firsts |= _firsts(kind, marks, total, f"{key!r} of {owner}")
        if (firsts != edges).any():
            break
    cuts = np.flatnonzero(firsts | unsure | np.roll(unsure, 1)).tolist()
    spans = [range(*pair) for pair in itertools.pairwise(cuts) if not unsure[pair[0]]]
    require(spans, f"every frame of {owner} is marked as the end of an episode")
    return spans


def _firsts(kind: str, marks: np.ndarray, total: int, name: str) -> Flags:
    if kind in LISTS:
        ends = marks if kind == "end" else np.cumsum(marks)
        require(ends[-1] == total, f"{name} comes to {ends[-1]:,} frames, but there are {total:,}")
        return np.isin(np.arange(total + 1), ends)
    require(marks.size == total, f"{name} has {marks.size:,} values for {total:,} frames")
    if kind == "number":
        return np.r_[True, marks[1:] != marks[:-1], True]
    return np.r_[marks != 0, True] if kind == "first" else np.r_[True, marks != 0]


def _around_endings(ended: np.ndarray, steps: tuple[int, ...], name: str) -> Flags:
    """The frames that may belong to either episode.

    Loops differ in whether the new one begins at the flag, after it, or one frame later still.
    """
    total, length = math.prod(steps), steps[-1]
    if ended.size == total - total // length:  # There is a flag for each action.
        flags = ended.reshape(-1, length - 1)
        require(
            not (flags[:, :-1] & ~flags[:, 1:]).any(),
            f"{name} has one value fewer than there are frames, so it is unclear at which frames "
            "the episodes begin; save is_first, with a value for each frame",
        )
        return np.zeros(total + 1, bool)
    require(ended.size == total, f"{name} has {ended.size:,} values for {total:,} frames")
    flags = ended.reshape(-1, length)
    unsure = flags & flags[:, :-1].any(axis=1, keepdims=True)  # A lone last flag ends a whole clip.
    unsure[:, 1:] |= flags[:, :-1]
    return np.r_[unsure.ravel(), False]
