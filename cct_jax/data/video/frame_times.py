"""Puts frames that last unequal times on a constant rate, and leaves a steady rate alone."""

import numpy as np
from jaxtyping import Float

# In periods:
ON_TIME = 0.15  # a duration this close to the period shows a clock that only wanders
JITTER = 0.75  # how far the timestamps of a steady rate may stray, from earliest to latest

Durations = Float[np.ndarray, " frames"]


def frame_period(durations: Durations) -> float:
    """The shortest duration that is common. Longer ones are pauses."""
    period = float(np.quantile(durations, 0.1, method="lower"))
    for _ in range(8):  # This moves to the middle of the durations that differ only by jitter.
        period = float(durations[np.abs(durations / period - 1) < 0.45].mean())
    multiples = durations / period
    is_on_grid = np.abs(multiples - np.rint(multiples).clip(1)).max() <= ON_TIME
    lateness = np.cumsum(durations / durations.mean() - 1)
    return float(durations.mean()) if np.ptp(lateness) < JITTER and not is_on_grid else period


def holds(durations: Durations, period: float) -> list[int]:
    """How many times each frame appears at the constant rate.

    FFmpeg's fps filter rounds each timestamp, so jitter makes it repeat and drop frames. Here a
    frame appears once until the error passes `JITTER`.
    """
    counts, owed = [], 0.0
    for periods in (durations / period).tolist():
        owed += periods
        count = 1 if abs(owed - 1) < JITTER else max(0, round(owed))
        owed -= count
        if abs(periods - 1) <= ON_TIME:
            owed /= 2
        counts.append(count)
    return counts
