"""An episode's actions as its source holds them, and the step from there to our convention."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from cct_jax._support.errors import InputError, require
from cct_jax.data.config import LED_INTO, TAKEN_AT
from cct_jax.data.video.array_files import ACTION_KEY
from cct_jax.data.videos import natural_key
from cct_jax.specs import UNKNOWN, ActionPart


class Field(NamedTuple):
    name: str
    columns: int
    is_integer: bool
    labels: Sequence[str] = ()  # of its columns


class Recorded(NamedTuple):
    arrays: Mapping[str, np.ndarray]  # each has a row for each step
    timing: str = ""  # where the source's layout settles it
    labels: Mapping[str, Sequence[str]] = {}
    space: tuple[ActionPart, ...] = ()  # where the source declares it
    marks_unknown: bool = False  # whether a lone id may be UNKNOWN

    @property
    def fields(self) -> list[Field]:
        return [
            Field(
                _plain(key), math.prod(a.shape[1:]), a.dtype.kind != "f", self.labels.get(key, ())
            )
            for key, a in self.arrays.items()
        ]


def action_keys(present: Collection[str], given: str, owner: object) -> list[str]:
    """The arrays that hold the actions. A group stands for all the arrays in it."""
    ordered = sorted(present, key=natural_key)
    listed = ", ".join(ordered) or "no other array"
    if not given:
        found = [name for name in ordered if ACTION_KEY.match(name)]
        require(
            found,
            f"{owner} has no actions; it holds {listed}. Name them with data.action_key, save "
            "them beside the clip as NAME_actions.npy, or set model.actions=False",
        )
        # Such as action.original beside action, which is the same action in other units.
        return [name for name in found if ACTION_KEY.fullmatch(name)][:1] or found
    chosen = []
    for key in (key.strip().removeprefix("/") for key in given.split(",")):
        inside = [name for name in ordered if name.startswith((f"{key}/", f"{key}."))]
        require(key in present or inside, f"data.action_key is {key!r}, but {owner} holds {listed}")
        chosen += [key] if key in present else inside
    return chosen


def into_frames(
    recorded: Recorded, frames: int, timing: str, owner: str
) -> Float[np.ndarray, "frames columns"]:
    """The action that leads into each frame. The first frame's is unknown."""
    columns = []
    for name, array in recorded.arrays.items():
        what = f"the actions of {owner}" + (f" in {name!r}" if name else "")
        require(
            array.dtype.kind in "biuf" and array.ndim and 0 not in array.shape[1:],
            f"{what} are {array.dtype} of shape {array.shape}; expected numbers for each step",
        )
        require(
            len(array) in (frames, frames - 1),
            f"{what} number {len(array):,}, but it has {frames:,} frames; expected as many, or "
            "one fewer",
        )
        if len(array) == frames:
            array = (
                array[1:] if _timing(timing or recorded.timing, owner) == LED_INTO else array[:-1]
            )
        values = array.reshape(frames - 1, math.prod(array.shape[1:])).astype(np.float32)
        if not np.isfinite(values).all():
            step = np.argwhere(~np.isfinite(values))[0]
            raise InputError(f"{what} hold {values[*step]}, on the way to frame {step[0] + 1}")
        columns.append(values)
    rows = np.pad(np.hstack(columns), ((1, 0), (0, 0)), constant_values=np.nan)
    if recorded.marks_unknown and [field[1:3] for field in recorded.fields] == [(1, True)]:
        rows[rows == UNKNOWN] = np.nan
    return rows


def _plain(key: str) -> str:
    """`left` for `steps/action/left`, and `action` for any spelling of that word."""
    return (key[found.end() :] if (found := ACTION_KEY.match(key)) else key) or "action"


def _timing(timing: str, owner: str) -> str:
    require(
        timing,
        f"{owner} has as many actions as frames, and its layout does not say how they line up. "
        f"Set data.action_timing={TAKEN_AT} if action t was taken on seeing frame t, as in a usual "
        f"Gymnasium loop, or {LED_INTO} if frame t shows its result",
    )
    return timing
