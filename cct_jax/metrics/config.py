"""The `eval` section of a config."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EvalConfig:
    metrics: tuple[str, ...] = ("fvd", "jedi", "lpips", "psnr", "psnr_pooled", "ssim", "ssim_signed")
    horizons: tuple[int, ...] = (32, 64, 128)
    segment: int = 32
