"""The `data` section of a config."""

from dataclasses import dataclass

from cct_jax._support import settings
from cct_jax._support.errors import require, require_range


@dataclass(frozen=True)
class DataConfig:
    name: str = "maze"
    path: str = ""
    resolution: int = 64
    frame_skip: int = 2
    window: int = 32
    context: int = 4
    max_clips: int = 0  # prepare only the first clips of each split; 0 is all
    held_out_fraction: float = 0.1  # for sources without a held-out split of their own
    held_out: str = ""  # folders or files, with commas between, or by_hash; "" reads the layout
    assume_unseen: bool = False  # score even if the record of what was trained on is missing
    pixel_range: str = ""  # of float arrays, such as -1..1; "" judges it from their values
    video_key: str = ""  # which feature, if a TFDS dataset has several videos
    memory_gb: float = 1.0  # training frames that fit in this are decoded once and kept

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "name", settings.convert(str, self.name, "data.name")
        )  # or a class
        require_range("data.resolution", self.resolution, 1, 1024)
        require_range("data.frame_skip", self.frame_skip, 1, 1000)
        require_range("data.window", self.window, 1, 1024)
        require_range("data.context", self.context, 0)
        require_range("data.max_clips", self.max_clips, 0)
        require_range("data.held_out_fraction", self.held_out_fraction, 0.001, 0.9)
        require_range("data.memory_gb", self.memory_gb, 0)
        require(
            self.context < self.window,
            f"data.context ({self.context}) must be less than data.window ({self.window}), "
            "or a window has no frame left to generate",
        )

    def require_unset(self, *names: str, source: str) -> None:
        for name in names:
            require(not getattr(self, name), f"data.{name} does not apply to {source}")
