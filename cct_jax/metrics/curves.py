"""Per-frame curves, which show what one score hides: a rollout that freezes, tints or fades."""

from typing import Any

import numpy as np
from jaxtyping import Float

from cct_jax.metrics.clips import Clip, ClipSet
from cct_jax.metrics.recordings import Recordings


def appearance(sets: dict[str, ClipSet], context: int, origin: Recordings) -> dict[str, Any]:
    """Motion, colour shift and contrast of each set, on pixels in 0..1."""
    traces = {name: [_trace(clip, context) for clip in clips] for name, clips in sets.items()}
    frames = sets["real"].shape[0] - context
    return {
        key: curve(
            {name: np.stack([t[key] for t in traces[name]]) for name in sets}, frames, origin
        )
        for key in traces["real"][0]
    }


def curve(
    sources: dict[str, Float[np.ndarray, "clips time"]], frames: int, origin: Recordings
) -> dict[str, Any]:
    """Each source's mean over clips with its 95% band, for frames that end at number `frames`."""
    result: dict[str, Any] = {}
    for source, values in sources.items():
        clips, length = values.shape
        mean = values.mean(0, dtype=np.float64)
        paired = clips == len(origin.numbers)
        half = (origin if paired else Recordings.one_each(clips)).margin(values)
        band = {"value": mean, "low": mean - half, "high": mean + half}
        result["frames"] = list(range(frames - length + 1, frames + 1))
        result[source] = {key: line.round(6).tolist() for key, line in band.items()}
    return result


def _trace(clip: Clip, context: int) -> dict[str, np.ndarray]:
    start = max(context - 1, 0)  # the last context frame, or else the first frame
    clip = clip[start:]
    change = np.maximum(clip[1:], clip[:-1]) - np.minimum(clip[1:], clip[:-1])
    colour, contrast = map(np.array, zip(*map(_moments, clip), strict=True))
    return {
        "motion": change.mean((1, 2, 3)) / 255,
        "colour_shift": np.abs(colour - colour[0]).mean(1)[context - start :],
        "contrast": contrast[context - start :],
    }


def _moments(frame: np.ndarray) -> tuple[np.ndarray, float]:
    channels = frame.reshape(-1, 3).T.astype(np.float64, order="C") / 255
    return channels.mean(1), channels.std(1).mean()
