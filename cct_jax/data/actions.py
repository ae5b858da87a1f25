"""One convention for every dataset: `actions[t]` is the action that leads into frame t."""

import numpy as np
from jaxtyping import Int, Shaped

from cct_jax._support.errors import InputError
from cct_jax.specs import UNKNOWN, ActionPart

ACTIONS = ("none", "forward", "left", "right")
NONE, FORWARD, LEFT, RIGHT = range(len(ACTIONS))
MOVES = (ActionPart(choices=ACTIONS),)  # the space of the maze, DMLab and Minecraft


class UnusableActionsError(InputError):
    """A clip's actions cannot be given as ids. Its frames can still be trained on."""


def steps_into(
    kept: Int[np.ndarray, "*batch time"], frame_skip: int
) -> Int[np.ndarray, "*batch time frame_skip"]:
    """The source frames since the previous kept frame, up to this one."""
    return kept[..., None] + np.arange(1 - frame_skip, 1)


def actions_into(
    actions: Shaped[np.ndarray, "*batch source_time"],
    kept: Int[np.ndarray, "*batch time"],
    frame_skip: int,
) -> Shaped[np.ndarray, "*batch time frame_skip"]:
    """The actions since the previous kept frame, oldest first. None leads into frame 0."""
    steps = steps_into(kept, frame_skip)
    taken = np.take_along_axis(actions[..., None], np.maximum(steps, 0), axis=-2)
    ids = taken.astype(np.int32)
    if not np.array_equal(ids, taken):  # these stay as they are, for `action_problem` to see
        ids = taken.astype(np.float64)
    return np.where(steps > 0, ids, UNKNOWN)


def action_problem(actions: Shaped[np.ndarray, "..."], owner: str) -> str:
    """Why the model's ids cannot stand for these actions, or "" if they can."""
    strange = actions[~np.isin(actions, range(UNKNOWN, len(ACTIONS)))]
    return refusal(f"the actions of {owner} include {strange[0]}") if strange.size else ""


def refusal(cause: str) -> str:
    ids = ", ".join(f"{number} {name}" for number, name in enumerate(ACTIONS))
    return (
        f"{cause}, but the model takes one of these ids for each frame: {ids}, or {UNKNOWN} for "
        "unknown. Map them to these, or set model.actions=False to train without them"
    )
