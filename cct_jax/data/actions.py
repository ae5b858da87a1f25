"""One convention for every dataset: `actions[t]` is the action that leads into frame t."""

import numpy as np
from jaxtyping import Int

ACTIONS = ("none", "forward", "left", "right")
NONE, FORWARD, LEFT, RIGHT = range(len(ACTIONS))
UNKNOWN = -1


def actions_into(
    actions: Int[np.ndarray, "*batch source_time"],
    kept: Int[np.ndarray, "*batch time"],
    frame_skip: int,
) -> Int[np.ndarray, "*batch time frame_skip"]:
    """The actions since the previous kept frame, oldest first. None leads into frame 0."""
    steps = kept[..., None] + np.arange(1 - frame_skip, 1)
    taken = np.take_along_axis(actions[..., None], np.maximum(steps, 0), axis=-2)
    return np.where(steps > 0, taken.astype(np.int32), UNKNOWN)
