"""Finds context frames that generated clips copied from real ones, exactly or not.

A copy that went through a codec, a resize or an autoencoder has a small error that hardly grows,
and the first generated frame ends that with a step. A model's own error grows without one.
"""

import numpy as np
from jaxtyping import Float
from PIL import Image

from cct_jax.metrics.clips import Clip, ClipSet

MAX_CLIPS = 64
GRID = 8  # Averaged down to this many cells a side, a lossy copy is close to its original.
# In grey levels:
NOISE = 0.5  # what rounding alone can do
CLOSE = 6.0  # how far off a copy usually is at most, on the grid
ROUGH = 12.0  # how far off it can be, as with wrong colour tags; then only a high step counts
FLUTTER = 8.0  # A step below this may be a codec moving from exact copies to near ones.

Errors = Float[np.ndarray, "clips time"]


def copied_frames(generated: ClipSet, real: ClipSet, is_paired: bool) -> int:
    """How many leading frames are copies. Sets that are alike throughout have none."""
    chosen = np.unique(np.linspace(0, len(generated) - 1, MAX_CLIPS).astype(int)).tolist()
    generated = generated.take(chosen)
    real = real.take(chosen if is_paired else _nearest_openings(generated, real))
    errors = np.array([_errors(*pair) for pair in zip(generated, real, strict=True)])
    fine, coarse = errors[..., 0], errors[..., 1]
    exact = int(np.argmax(fine.any(0)))
    typical = _typical(fine)
    # A video codec may repeat the first frames exactly, and the rest of the context only nearly.
    if exact and typical[exact] > FLUTTER:
        return exact
    worst = np.maximum.accumulate(coarse.mean(0))
    steps = [
        k
        for k in range(1, len(worst))
        if worst[k - 1] <= ROUGH
        and any(_is_step(each, k, 1.4 if worst[k - 1] <= CLOSE else 3) for each in (fine, coarse))
    ]
    highest = max(steps, key=lambda k: typical[k], default=exact)
    return next((k for k in steps if typical[k] > FLUTTER), highest)


def _typical(errors: Errors) -> Float[np.ndarray, " time"]:
    """A geometric mean, which one clip that goes astray hardly moves. The offset admits zeros."""
    return np.exp(np.log(errors + 2).mean(0)) - 2


def _is_step(errors: Errors, frame: int, least_ratio: float) -> bool:
    mean = _typical(errors) + NOISE
    before, here, after = mean[:frame], mean[frame], mean[frame + 1 : frame + 4]
    level = before.max()
    if frame == 1:  # Nothing shows how the error grew before, so compare how it grows next.
        is_sudden = here / level >= max(2.5, after[0] / here if after.size else 0)
    else:  # Even an error that doubles with each frame rises only twice as much as before.
        is_sudden = here - level >= 3 * (np.diff(before).max(initial=0) + NOISE)
    is_high = here >= least_ratio * level
    lasts = bool((after >= (level + here) / 2).all())
    # A cut in one clip is no evidence. Still scenes may show no step at all.
    stepping = (errors[:, frame] + NOISE >= 1.25 * (errors[:, :frame].max(1) + NOISE)).sum()
    return is_sudden and is_high and lasts and stepping >= max(2, len(errors) / 3)


def _errors(one: Clip, other: Clip) -> list[tuple[float, float]]:
    """Each frame's root mean squared error, over the pixels and over the grid."""
    return [
        (_rms(a.astype(np.float32) - b), _rms(_cells(a) - _cells(b)))
        for a, b in zip(one, other, strict=True)
    ]


def _rms(difference: np.ndarray) -> float:
    return float(np.sqrt(np.square(difference).mean()))


def _cells(frame: np.ndarray) -> Float[np.ndarray, " cells"]:
    small = Image.fromarray(frame).resize((GRID, GRID), Image.Resampling.BOX)
    return np.asarray(small, np.float32).ravel()


def _nearest_openings(generated: ClipSet, real: ClipSet) -> list[int]:
    """Without pairs, context would come from the real clip whose first frame is nearest."""
    openings = np.stack([_cells(clip[0]) for clip in real])
    return [int(np.square(openings - _cells(clip[0])).sum(1).argmin()) for clip in generated]
