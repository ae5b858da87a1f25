"""The `eval` section of a config."""

from dataclasses import dataclass

from cct_jax._support import part_names, settings
from cct_jax._support.errors import require, require_range
from cct_jax.metrics.table import METRICS

PAIRINGS = ("names", "order", "none")  # how generated clips find their real ones


@dataclass(frozen=True)
class EvalConfig:
    metrics: tuple[str, ...] = (
        "fvd",
        "jedi",
        "lpips",
        "psnr",
        "psnr_pooled",
        "ssim",
        "ssim_signed",
    )
    horizons: tuple[int, ...] = (32, 64, 128)
    segment: int = 32
    resamples: int = 500  # bootstrap draws behind each interval
    batch_frames: int = 128  # frames per device and call; changes memory use, not scores
    jedi_resolution: int = 224  # 0 keeps the clips' own size, as the videojedi package does
    dinov2_resolution: int = 224

    def __post_init__(self) -> None:
        require(
            not isinstance(self.metrics, str),
            f"eval.metrics is the text {self.metrics!r}; it must be a tuple of names",
        )
        names = settings.convert(tuple[str, ...], self.metrics, "eval.metrics")  # or their classes
        object.__setattr__(self, "metrics", names)
        for name in names:
            part_names.require_known("eval.metrics", name, METRICS)
        for horizon in self.horizons:
            require_range("eval.horizons", horizon, 1)
        require_range("eval.segment", self.segment, 1)
        require_range("eval.resamples", self.resamples, 20, 100_000)
        require_range("eval.batch_frames", self.batch_frames, 1)
        for key, low, patch in (("jedi_resolution", 0, 16), ("dinov2_resolution", 14, 14)):
            size = getattr(self, key)
            require_range(f"eval.{key}", size, low, 1024)
            require(size % patch == 0, f"eval.{key} is {size}; it must be a multiple of {patch}")
