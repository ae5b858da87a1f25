"""Every built-in metric by name. A new one is a file in `extractors/` and a line here."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from cct_jax._support.part_names import is_outside


@dataclass(frozen=True)
class Metric:
    extractor: str  # "file.function" in `extractors/`, which builds an `Extractor` from the config
    kind: str  # a key of `measure.KINDS`: whether it looks at clips, frame pairs or frames
    statistic: str = "mean"  # a key of `statistics.STATISTICS`: how clips become one number
    better: str = "lower"
    bounds: tuple[float, float] = (0, math.inf)

    @property
    def needs_pairs(self) -> bool:
        """Only a distance between sets can do without each clip's true clip."""
        return self.kind != "clips"


MAX_PSNR = 100.0  # dB; stands for infinity when frames are identical

METRICS = {
    "fvd": Metric("i3d.kinetics", "clips", "frechet"),
    "jedi": Metric("vjepa.huge", "clips", "polynomial_mmd"),
    "lpips": Metric("lpips.alexnet", "pairs"),
    "lpips_vgg": Metric("lpips.vgg", "pairs"),
    "psnr": Metric("pixels.psnr", "pairs", better="higher", bounds=(0, MAX_PSNR)),
    "psnr_pooled": Metric("pixels.mse", "pairs", "decibels", "higher", (0, MAX_PSNR)),
    "ssim": Metric("pixels.ssim", "pairs", better="higher", bounds=(-1, 1)),
    "ssim_signed": Metric("pixels.signed_ssim", "pairs", better="higher", bounds=(-1, 1)),
    "consistency": Metric("dinov2.small", "frames", better="near real", bounds=(-1, 1)),
    "identity": Metric("dinov2.small", "frames", better="near real", bounds=(-1, 1)),
    "smoothness": Metric("dinov2.small", "frames", better="near real", bounds=(0, 4)),
    "trajectory": Metric("dinov2.small", "frames", better="higher", bounds=(-1, 1)),
    "gain": Metric("dinov2.small", "frames", better="near real", bounds=(-2, 2)),
}


def metrics_among(names: Iterable[str]) -> list[str]:
    """Ours in the table's order, and then those from outside."""
    present = dict.fromkeys(names)
    return [name for name in METRICS if name in present] + list(filter(is_outside, present))
