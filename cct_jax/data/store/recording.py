"""A stored clip, or a part of one."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from cct_jax.data.videos import natural_key


class Recording(NamedTuple):
    """A stored clip, or `length` of its frames from `start` on."""

    name: str
    split: str  # "test" if the source holds it out, and otherwise "train"
    digest: str  # of its pixels and actions
    first_record: int
    first_action: int
    length: int
    start: int = 0
    breaks: Sequence[int] = ()  # the stored clip's frames that do not follow the one before
    is_episode: bool = False  # and so goes whole to one side of the split

    @property
    def piece(self) -> tuple[str, int, int]:
        """What it holds, wherever it is stored."""
        return self.digest, self.start, self.length

    def part(self, start: int, stop: int) -> "Recording":
        return self._replace(start=self.start + start, length=stop - start)

    def inner_breaks(self) -> list[int]:
        """Counted from its own start."""
        return [at - self.start for at in self.breaks if 0 < at - self.start < self.length]

    def stretches(self) -> list["Recording"]:
        if not self.breaks:
            return [self]
        edges = itertools.pairwise([0, *self.inner_breaks(), self.length])
        return [self.part(start, stop)._replace(breaks=()) for start, stop in edges]


def stretches_of(recordings: list[Recording]) -> list[Recording]:
    return [stretch for recording in recordings for stretch in recording.stretches()]


def in_order(recordings: list[Recording]) -> list[Recording]:
    return sorted(recordings, key=lambda recording: natural_key(recording.name))
