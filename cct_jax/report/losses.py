"""Loss curves from train_log.jsonl."""

from collections.abc import Sequence

import numpy as np

from cct_jax.report.draw.figures import Series

POINTS = 100
CAPTION = (
    "Training loss, averaged over blocks of steps. A masked or weighted loss is a different "
    "quantity, so the curves of different schemes do not rank them."
)


def loss_series(logs: Sequence[list[dict]], key: str, label: str, shade: int) -> list[Series]:
    """One curve, the mean over `logs`; or none if they lack `key`."""
    points = [(r["step"], r[key]) for log in logs for r in log if r.get(key) is not None]
    if not points:
        return []
    steps, values = np.transpose(points)
    _, block = np.unique((steps - 1) // np.ceil(steps.max() / POINTS), return_inverse=True)
    x, y = (np.bincount(block, column) / np.bincount(block) for column in (steps, values))
    return [Series(label, np.ceil(x).astype(int), y, shade=shade)]
