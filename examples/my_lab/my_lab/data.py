from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cct_jax import DataConfig, NamedClip


@dataclass(frozen=True)
class Balls:
    """A coloured ball that bounces between the walls."""

    count: int = 48
    frames: int = 40

    def clips(self, config: DataConfig) -> Iterator[NamedClip]:
        pixels = np.stack(np.meshgrid(*[np.linspace(0, 1, config.frames.width)] * 2), axis=-1)
        for index in range(self.count):
            rng = np.random.default_rng(index)
            path = rng.random(2) + np.arange(self.frames)[:, None] * rng.uniform(-0.08, 0.08, 2)
            centres = np.abs(path % 2 - 1)[:, None, None]
            inside = np.linalg.norm(pixels - centres, axis=-1, keepdims=True) < 0.25
            video = np.where(inside, *rng.integers(256, size=(2, 3), dtype=np.uint8))
            yield NamedClip(f"ball {index}", video, split="test" if index % 4 == 0 else "train")
