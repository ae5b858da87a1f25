"""The `study` section of a config."""

from dataclasses import dataclass, field
from typing import Any

from cct_jax._support import part_names, settings
from cct_jax._support.errors import require, require_range
from cct_jax.metrics.table import METRICS


@dataclass(frozen=True)
class SlurmConfig:
    partition: str = ""
    account: str = ""
    constraint: str = ""
    gpus: int = 1  # for each run
    cpus: int = 8
    memory_gb: int = 64
    minutes: int = 24 * 60  # a run that needs longer is requeued, and resumes
    parallel: int = 64  # runs at once

    def __post_init__(self) -> None:
        require_range("study.slurm.gpus", self.gpus, 0)
        for name in ("cpus", "memory_gb", "minutes", "parallel"):
            require_range(f"study.slurm.{name}", getattr(self, name), 1)


@dataclass(frozen=True)
class StudyConfig:
    # The values of each axis, under a name from `grid.NAMED_AXES` or nested as in a run's config.
    axes: dict[str, Any] = field(default_factory=dict)
    metrics: tuple[str, ...] = ()  # the report's headline; by default, the distances between sets
    launcher: str = "local"
    gpus: tuple[int, ...] = ()  # local runs at once, one on each; by default one run uses them all
    teraflops: float = 70.0  # sustained by one run, for the dry run's estimate; about one H100's
    slurm: SlurmConfig = SlurmConfig()

    def __post_init__(self) -> None:
        require(isinstance(self.axes, dict), "study.axes is a section; set one of its keys")
        object.__setattr__(self, "axes", _with_names(self.axes, "study.axes"))
        require(self.teraflops > 0, "study.teraflops must be above 0")
        require(len(set(self.gpus)) == len(self.gpus), "study.gpus names a GPU twice")
        require_range("the least of study.gpus", min(self.gpus, default=0), 0)
        for name in self.metrics:
            part_names.require_known("study.metrics", name, METRICS)


def _with_names(values: Any, key: str) -> Any:
    """With the import path of each class in its place."""
    if isinstance(values, dict):
        return {name: _with_names(value, f"{key}.{name}") for name, value in values.items()}
    if isinstance(values, list | tuple):
        return type(values)(_with_names(value, key) for value in values)
    return settings.convert(Any, values, key)
