"""How the benchmark's results are indexed."""

from typing import Any, NamedTuple

from cct_jax.consistency.config import ConsistencyConfig
from cct_jax.consistency.published import Scenario

# A field of Scenario, and the config field that lists its values.
SWEEPS = {"frames": "frame_sweep", "dim": "dim_sweep", "steps": "step_sweep"}


class Summary(NamedTuple):
    """Over scenes. The identity profile has a list, with one value for each frame."""

    mean: Any
    sd: Any
    scenes: int


Summaries = dict[Scenario, dict[str, Summary]]


def scenario(config: ConsistencyConfig, strategy: str, **changes: Any) -> Scenario:
    base = Scenario(strategy, frames=config.frames, dim=config.dim, steps=config.steps)
    return base._replace(**changes)
