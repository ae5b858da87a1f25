"""What every dataset provides, whether its frames are stored or drawn on demand."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Int, UInt8

Starts = Int[np.ndarray, "batch 2"]  # rows of (recording, first source frame)


class Batch(NamedTuple):
    video: UInt8[np.ndarray, "batch time height width 3"]
    actions: Int[np.ndarray, "batch time frame_skip"]  # into each frame, oldest first


class Clips(Protocol):
    """One split. `frames` counts kept frames, which lie `skip` source frames apart."""

    def describe(self) -> str:
        """How much footage there is, for messages."""

    def random_starts(self, rng: np.random.Generator, count: int, frames: int, skip: int) -> Starts:
        """Windows drawn uniformly, with replacement."""

    def fixed_starts(self, frames: int, skip: int) -> Starts:
        """Disjoint clips. The list for more frames is a prefix of the list for fewer."""

    def read(self, starts: Starts, frames: int, skip: int) -> Batch:
        """Called from several threads at once."""


@runtime_checkable
class DrawnClips(Protocol):
    """Clips that JAX draws. Training leaves them on the device, as a copy back would wait there."""

    def read_on_device(
        self, starts: Starts, frames: int, skip: int, leading: tuple[int, ...]
    ) -> tuple[Any, Int[np.ndarray, "batch time frame_skip"]]:
        """As `read`, but the video is a JAX array whose batch axis is split into `leading`."""


@dataclass(frozen=True)
class Dataset:
    train: Clips
    held_out: Clips
    has_actions: bool
    fingerprint: str  # changes exactly when the clips do


def span(frames: int, skip: int) -> int:
    """The source frames from the first kept frame to the last."""
    return (frames - 1) * skip + 1
