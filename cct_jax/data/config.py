"""The `data` section of a config."""

from dataclasses import dataclass

from cct_jax.errors import require, require_range


@dataclass(frozen=True)
class DataConfig:
    name: str = "maze"
    path: str = ""
    resolution: int = 64
    frame_skip: int = 2
    window: int = 32
    context: int = 4

    def __post_init__(self) -> None:
        require_range("data.resolution", self.resolution, 1, 1024)
        require_range("data.frame_skip", self.frame_skip, 1, 1000)
        require_range("data.window", self.window, 1, 1024)
        require_range("data.context", self.context, 0)
        require(
            self.context < self.window,
            f"data.context ({self.context}) must be less than data.window ({self.window}), "
            "or a window has no frame left to generate",
        )
