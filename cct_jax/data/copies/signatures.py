"""A few numbers for each frame that survive re-encoding and resizing.

They are cosine coefficients of the picture. Runs keep them, so a change to them needs a new
version of `Seen`.
"""

import functools

import numpy as np
from jaxtyping import Bool, Float, Int, Int16, UInt8

from cct_jax.data.video.pixels import as_rgb, centre

# Each term is (channel of YCbCr, frequency down, frequency across).
_MEANS = [(channel, 0, 0) for channel in range(3)]
_COARSE = [(0, u, v) for u in range(5) for v in range(5) if 0 < u * u + v * v <= 18]
_COARSE += [(channel, u, 1 - u) for channel in (1, 2) for u in range(2)]
_FINE = [
    (0, *frequencies)
    for u, v in [(0, 7), (0, 10), (0, 13), (2, 13), (4, 10), (7, 13)]
    for frequencies in [(u, v), (v, u)]
]
TERMS = _MEANS + _COARSE + _FINE
LOOK = slice(0, len(_MEANS + _COARSE))
COARSE = slice(len(_MEANS), LOOK.stop)  # without the means, so a fade or a flicker is not motion
FINE = slice(LOOK.stop, len(TERMS))  # tells apart small things that move alike

UNITS_PER_LEVEL = 128
YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])
CUT_CONTRAST = 1.5  # a cut changes the picture this many times more than any step near it
CUT_NEIGHBOURS = 6

Signatures = Int16[np.ndarray, "time terms"]
Levels = Float[np.ndarray, "time terms"]


def sign(video: UInt8[np.ndarray, "time height width channels"]) -> Signatures:
    """Of the central square, which the same footage shows in a frame of any shape."""
    frames, size = len(video), min(video.shape[1:3])
    video = as_rgb(centre(video, size, size))
    down, rest = _projections(size)
    rows = down @ video.reshape(frames, size, -1).astype(np.float32)
    return np.rint(rows.reshape(frames, -1) @ rest).astype(np.int16)


def in_levels(signatures: Int[np.ndarray, "*rows terms"]) -> Float[np.ndarray, "*rows terms"]:
    """Scaled so that a distance is the root mean square difference of two blurred frames."""
    return signatures.astype(np.float32) / UNITS_PER_LEVEL


def cuts(signatures: Signatures) -> Bool[np.ndarray, " time"]:
    """Whether each frame is the last before a cut."""
    look = in_levels(signatures[:, LOOK])
    steps = np.linalg.norm(np.diff(look, axis=0, append=look[-1:]), axis=1)
    padded = np.zeros(len(steps) + 2 * CUT_NEIGHBOURS, np.float32)
    padded[CUT_NEIGHBOURS:-CUT_NEIGHBOURS] = steps
    shifts = [shift for shift in range(2 * CUT_NEIGHBOURS + 1) if shift != CUT_NEIGHBOURS]
    near = np.max([padded[shift : shift + len(steps)] for shift in shifts], axis=0)
    return steps > CUT_CONTRAST * near + 1


@functools.cache
def _projections(
    size: int,
) -> tuple[Float[np.ndarray, "frequencies size"], Float[np.ndarray, "rest terms"]]:
    def wave(frequency: int) -> np.ndarray:
        if frequency >= size:
            return np.zeros(size)
        cosine = np.cos(np.pi * frequency * (np.arange(size) + 0.5) / size)
        # This undoes the blur of bilinear resizing, so that all resolutions agree.
        sharpened = cosine / np.sinc(frequency / (2 * size)) ** 2
        return sharpened * (np.sqrt(2) if frequency else 1) / size

    downs = sorted({down for _, down, _ in TERMS})
    rest = np.zeros((len(downs), size, 3, len(TERMS)), np.float32)
    for term, (channel, down, across) in enumerate(TERMS):
        rest[downs.index(down), ..., term] = UNITS_PER_LEVEL * np.outer(
            wave(across), YCBCR[channel]
        )
    return np.array([wave(down) for down in downs], np.float32), rest.reshape(-1, len(TERMS))
