"""A metric from outside: a class with `better`, and either `distance` or `features`.

Its method gets NumPy arrays on the host, so it may be written in any library.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from cct_jax._support import files, part_names, parts, settings
from cct_jax._support.errors import require, require_choice
from cct_jax.metrics.statistics import BETWEEN_SETS
from cct_jax.metrics.table import METRICS, Metric

KEY = "eval.metrics"
_METHODS = {"distance": "pairs", "features": "clips"}


@dataclass(frozen=True)
class OutsideMetric:
    name: str
    part: Any
    metric: Metric
    source: str  # the checksum of its code and options

    def __call__(
        self, videos: UInt8[np.ndarray, "batch time height width 3"]
    ) -> Float[np.ndarray, "batch ..."]:
        pixels, is_distance = videos.astype(np.float32) / 255, self.metric.kind == "pairs"
        with parts.blaming(KEY, self.name, "failed"):
            if is_distance:
                output = np.asarray(self.part.distance(pixels[:, 0], pixels[:, 1]), np.float32)
            else:
                output = np.asarray(self.part.features(pixels), np.float32)
        wanted = "distance must give [batch]" if is_distance else "features must give [batch, dim]"
        require(
            output.shape[:1] == videos.shape[:1] and output.ndim == 2 - is_distance and output.size,
            f"{KEY}={self.name}: {wanted}, but gave shape {output.shape} for {len(videos)} inputs",
        )
        require(np.isfinite(output).all(), f"{KEY}={self.name} gave NaN or infinite values")
        least, most = np.array(self.metric.bounds, np.float32)
        require(
            not is_distance or least <= output.min() <= output.max() <= most,
            f"{KEY}={self.name} gave values from {output.min():g} to {output.max():g}, outside its "
            "`bounds`",
        )
        return output

    def over(self, videos: Iterable[np.ndarray], batch_frames: int) -> np.ndarray:
        videos, outputs = iter(videos), []
        for first in videos:
            others = itertools.islice(videos, max(1, batch_frames // len(first)) - 1)
            outputs.append(self(np.stack([first, *others])))
        return np.concatenate(outputs)


def metric_of(name: str) -> Metric:
    return open_metric(name).metric if part_names.is_outside(name) else METRICS[name]


def open_metric(name: str) -> OutsideMetric:
    pinned = parts.pin(KEY, name)
    part, key = parts.build(KEY, pinned), f"{KEY}={name}"
    kinds = [kind for method, kind in _METHODS.items() if hasattr(part, method)]
    require(
        len(kinds) == 1,
        f"{key} must be a class with one of the methods distance(generated, real) and "
        "features(videos)",
    )
    better = getattr(part, "better", None)
    require_choice(f"`better` of {key}", better, ("lower", "higher"))
    statistic, bounds = "mean", getattr(part, "bounds", (-math.inf, math.inf))
    require(np.shape(bounds) == (2,), f"`bounds` of {key} is {bounds!r}; give (least, most)")
    if kinds == ["clips"]:
        statistic, bounds = getattr(part, "statistic", "frechet"), (0, math.inf)
        require_choice(f"`statistic` of {key}", statistic, BETWEEN_SETS)
        require(better == "lower", f'{key} is a distance between sets, so `better` is "lower"')
    metric = Metric(name, kinds[0], statistic, str(better), (float(bounds[0]), float(bounds[1])))
    return OutsideMetric(name, part, metric, files.digest(pinned))


def check_metric(metric: Any, *, resolution: int = 32, frames: int = 4) -> None:
    """Raises an `InputError` that names how a metric breaks its contract, if it does.

    Args:
        metric: its class, an instance of it, or its import path.
        resolution: the size of the random frames that it is tried on.
        frames: the length of the clips that `features` is tried on, if it takes so few.
    """
    name = settings.convert(str, metric, KEY)
    part_names.require_known(KEY, name, METRICS)
    if not part_names.is_outside(name):
        return
    found = open_metric(name)
    length = max(frames, getattr(found.part, "min_frames", 1))
    size = max(resolution, getattr(found.part, "min_size", 1))
    shape = (3, 2 if found.metric.kind == "pairs" else length, size, size, 3)
    videos = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    videos[1:] //= 2  # Statistics over the batch then differ from those of its first row.
    together, alone = found(videos)[:1], found(videos[:1])
    tolerance = 1e-2 * np.abs(together).max()  # A GPU rounds otherwise at another batch size.
    require(
        together.shape == alone.shape and np.abs(together - alone).max() <= tolerance,
        f"{KEY}={name} gives another result for the same frames in another batch: it is random, "
        "or mixes the rows of a batch",
    )
