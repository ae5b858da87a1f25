"""What is computed on pixels. Each extractor is a Flax module on a batch of uint8 videos."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real, UInt8

from cct_jax._support import part_names
from cct_jax._support.errors import require
from cct_jax.metrics.config import EvalConfig
from cct_jax.metrics.outside import open_metric
from cct_jax.metrics.table import METRICS

Videos = Real[Array, "batch time height width 3"]  # in 0..255
Pixels = Float[Array, "batch time _height _width 3"]
Tensors = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class WeightFile:
    names: tuple[str, ...]  # any of these in CCT_WEIGHTS_DIR is used instead of a download
    sources: tuple[str, ...]  # tried in order: addresses, or "hf:OWNER/REPOSITORY/FILE"
    sha256: str | None  # of the download
    size: str
    licence: str


@dataclass(frozen=True)
class SelfTest:
    """A number that only the right weights give, from the output on a batch of plain videos."""

    videos: Callable[[], np.ndarray]
    reduce: Callable[[np.ndarray], float]
    expected: float
    module: nn.Module | None = None  # if settings change the extractor's own output


@dataclass(frozen=True)
class Extractor:
    name: str
    module: Any  # a Flax module, or an `OutsideMetric`
    preprocessing: str  # recorded beside every score
    min_frames: int = 1
    min_size: int = 1
    files: tuple[WeightFile, ...] = ()
    convert: Callable[[Tensors], Tensors] = dict  # the files' tensors to "a/b/kernel" parameters
    self_test: SelfTest | None = None
    source: str | None = None  # An outside metric's checksum stands where that of weights would.

    def require_fit(self, frames: int, height: int, width: int) -> None:
        require(
            frames >= self.min_frames,
            f"{self.name} needs at least {self.min_frames} frames after the context; "
            f"these clips have {frames}",
        )
        require(
            min(height, width) >= self.min_size,
            f"{self.name} needs frames of at least {self.min_size}x{self.min_size}; "
            f"these are {width}x{height}",
        )


def extractor_for(metric: str, config: EvalConfig) -> Extractor:
    if part_names.is_outside(metric):
        found, title = open_metric(metric), part_names.title(metric)
        least = (getattr(found.part, name, 1) for name in ("min_frames", "min_size"))
        return Extractor(title, found, "0..1", next(least), next(least), source=found.source)
    file, function = METRICS[metric].extractor.split(".")
    return getattr(importlib.import_module(f"{__name__}.{file}"), function)(config)


def resize(pixels: Pixels, size: int) -> Pixels:
    """Bilinear with half-pixel centres. As in PyTorch, shrinking is not antialiased."""
    shape = (*pixels.shape[:2], size, size, 3)
    return jax.image.resize(pixels, shape, "bilinear", antialias=False)


def unit_range(videos: Videos) -> Pixels:
    return videos.astype(jnp.float32) / 255


def signed_range(videos: Videos) -> Pixels:
    return videos.astype(jnp.float32) / 127.5 - 1


def black_and_white(frames: int, size: int) -> UInt8[np.ndarray, "2 frames size size 3"]:
    return np.stack([np.full((frames, size, size, 3), value, np.uint8) for value in (0, 255)])


def from_torch(kernel: np.ndarray) -> np.ndarray:
    """A dense or convolution kernel from (out, in, *window) to Flax's (*window, in, out)."""
    return kernel.transpose(*range(2, kernel.ndim), 1, 0)
