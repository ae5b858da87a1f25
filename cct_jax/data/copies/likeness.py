"""Judges whether two aligned runs of frames are copies of each other.

Only motion is evidence: a background, a black screen or a still is shared by clips that are not
copies. `tools/benchmark_copies.py` measures the misses and false matches that these limits give.
"""

import math

import numpy as np
from jaxtyping import Float

from cct_jax.data.copies.signatures import COARSE, FINE, LOOK, Levels

# In grey levels.
LEAST_MOTION = 0.05
CLEAR_MOTION = 8
CODEC_NOISE = 1.3
PATTERN_SHIFT = 2
COLOUR_SHIFT = 8
# The error that a copy may have, as a share of the motion.
COARSE_ERROR, FINE_ERROR, FAINT_ERROR = 0.15, 0.22, 0.42


def unlikeness(theirs: Levels, ours: Levels, is_doubtful: bool) -> float:
    """0 for equal runs, up to 1 for what re-encoding or resizing explains, and more for others.

    A doubtful alignment is one that chance offers many of, and there a small thing proves less.
    """
    difference = theirs - ours
    shifts, errors, motions = difference.mean(0) ** 2, difference.var(0), theirs.var(0)
    motion, error = _size(motions, COARSE), _size(errors, COARSE)
    fine_motion, fine_error = _size(motions, FINE), _size(errors, FINE)
    if (
        motion < LEAST_MOTION
        or _size(shifts, LOOK) > COLOUR_SHIFT
        or _size(shifts, COARSE) > PATTERN_SHIFT + motion / 2
    ):
        return math.inf

    allowed = COARSE_ERROR * motion
    is_broad = fine_motion < motion / 3  # The picture moves, and not a small thing in it.
    if is_broad:  # If it is faint, it is noisier for its motion.
        allowed = max(allowed, min(FAINT_ERROR * motion, CODEC_NOISE))
    score = error / allowed
    # Resizing keeps only the coarse terms, and a codec keeps a small thing's fine ones better.
    if error <= motion and fine_motion >= LEAST_MOTION:
        score = min(score, fine_error / (FINE_ERROR * fine_motion))
    return score * max(1, CLEAR_MOTION / motion) if is_doubtful and not is_broad else score


def _size(squares: Float[np.ndarray, " terms"], terms: slice) -> float:
    return math.sqrt(squares[terms].sum())
