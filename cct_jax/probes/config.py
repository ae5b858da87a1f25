"""The `probe` section of a config."""

from dataclasses import dataclass

from cct_jax._support.errors import require_choice, require_range

METHODS = ("directional", "exhaustive")


@dataclass(frozen=True)
class ProbeConfig:
    method: str = "directional"
    chunk: int = 4  # tangents that pass through the network together
    target_level: float = 0.7  # the context test's noise level, as a share of diffusion.levels

    def __post_init__(self) -> None:
        require_choice("probe.method", self.method, METHODS)
        require_range("probe.chunk", self.chunk, 1)
        require_range("probe.target_level", self.target_level, 0, 1)
