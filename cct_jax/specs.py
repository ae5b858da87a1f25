"""What frames and actions are, and the arrays that a model's parts hand to each other."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

Params = Any
AnyArray = Array | np.ndarray
Pixels = UInt8[AnyArray, "batch _time height width channels"]
# As the codec encodes it. An axis with an underscore may differ within one call.
Video = Float[AnyArray, "batch _time _height _width _channels"]
Levels = Int[AnyArray, "batch _time"]
ActionIds = Int[AnyArray, "batch _time skip"]  # as data and users give them; -1 is unknown


class FrameSpec(NamedTuple):
    height: int
    width: int
    channels: int = 3


class Conditioning(NamedTuple):
    """What a model is told about a window, besides the frames and their noise levels."""

    actions: Float[Array, "batch time skip codes"] | None = None  # those that lead into a frame
    known: Bool[Array, "batch time skip"] | None = None
    valid: Bool[Array, " time"] | None = None  # false on padding; None if there is none

    @property
    def action_vector(self) -> Float[Array, "batch time features"] | None:
        """Each frame's actions side by side. A backbone finds zeros for the unknown ones."""
        return None if self.actions is None else jax.lax.collapse(self.actions, 2)

    def frames(self, start: int, stop: int | None = None) -> "Conditioning":
        valid = None if self.valid is None else self.valid[start:stop]
        actions, known = jax.tree.map(lambda a: a[:, start:stop], (self.actions, self.known))
        return Conditioning(actions, known, valid)


@dataclass(frozen=True)
class ActionSpace:
    names: tuple[str, ...]
    per_frame: int = 1  # the number of actions that lead into a frame

    def encode(self, ids: ActionIds) -> Conditioning:
        return Conditioning(jax.nn.one_hot(ids, len(self.names)), jnp.asarray(ids) >= 0)

    def unknown(self, batch: int, frames: int) -> Conditioning:
        return self.encode(jnp.full((batch, frames, self.per_frame), -1))
