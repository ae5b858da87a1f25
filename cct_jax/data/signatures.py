"""A few numbers for each frame that survive re-encoding and resizing.

They are the picture's lowest cosine coefficients. Runs keep them, so a change to them needs a new
version of `Seen`.
"""

import functools

import numpy as np
from jaxtyping import Float, Int16, UInt8

FREQUENCIES = 5
# Rows of (channel of YCbCr, frequency down, frequency across). The three means come first.
TERMS = [
    *((channel, 0, 0) for channel in range(3)),
    *((0, u, v) for u in range(FREQUENCIES) for v in range(FREQUENCIES) if 0 < u * u + v * v <= 18),
    *((channel, u, 1 - u) for channel in (1, 2) for u in range(2)),
]
PATTERN = slice(3, None)  # all but the means, so a fade or a flicker is not motion
UNITS_PER_LEVEL = 128
YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])

Signatures = Int16[np.ndarray, "time terms"]


def sign(video: UInt8[np.ndarray, "time size size 3"]) -> Signatures:
    frames, size = video.shape[:2]
    down, rest = _projections(size)
    rows = down @ video.reshape(frames, size, -1).astype(np.float32)
    return np.rint(rows.reshape(frames, -1) @ rest).astype(np.int16)


def in_levels(signatures: Signatures) -> Float[np.ndarray, "time terms"]:
    """Scaled so that a distance is the root mean square difference of two blurred frames."""
    return signatures.astype(np.float32) / UNITS_PER_LEVEL


@functools.cache
def _projections(
    size: int,
) -> tuple[Float[np.ndarray, "frequencies size"], Float[np.ndarray, "rest terms"]]:
    frequency = np.arange(FREQUENCIES)[:, None]
    waves = np.cos(np.pi * frequency * (np.arange(size) + 0.5) / size) / size
    waves[1:] *= np.sqrt(2)
    # This undoes the blur of bilinear resizing, so that all resolutions agree.
    waves[:size] /= np.sinc(frequency[:size] / (2 * size)) ** 2
    waves[size:] = 0
    rest = np.zeros((FREQUENCIES, size, 3, len(TERMS)))
    for term, (channel, down, across) in enumerate(TERMS):
        rest[down, :, :, term] = UNITS_PER_LEVEL * np.outer(waves[across], YCBCR[channel])
    return waves.astype(np.float32), rest.reshape(-1, len(TERMS)).astype(np.float32)
