from dataclasses import dataclass

import jax

from cct_jax import PaperObjective, Process


@dataclass(frozen=True)
class LogitNormal(PaperObjective):
    """The paper's loss, with noise levels that gather around the middle of the schedule."""

    mean: float = 0.0
    std: float = 1.0

    def draw_levels(self, process: Process, key: jax.Array, frames: int) -> jax.Array:
        logits = self.mean + self.std * jax.random.normal(key, (frames,))
        return process.level_at(jax.nn.sigmoid(logits))
