"""Turns sets of clips into a measurement per clip, for each span of frames that is scored."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cct_jax import runtime
from cct_jax._support.errors import CctError, require
from cct_jax._support.files import atomic_path, cache_dir, digest
from cct_jax.metrics import batching, temporal
from cct_jax.metrics.clips import ClipSet
from cct_jax.metrics.comparison import ScoredSets, shuffled
from cct_jax.metrics.config import EvalConfig
from cct_jax.metrics.extractors import Extractor
from cct_jax.metrics.features import Measurements, Span, segments
from cct_jax.metrics.outside import OutsideMetric
from cct_jax.metrics.weights import Weights

CACHE_FORMAT = 1  # raise it when a change to any extractor changes its output
Curves = dict[str, np.ndarray]  # source to [clips, time]


@dataclass
class Job:
    """One extractor at work on the clips being scored."""

    extractor: Extractor
    weights: Weights
    sets: ScoredSets
    config: EvalConfig
    _results: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def frames(self) -> int:
        return self.sets.real.shape[0] - self.sets.context

    @property
    def spans(self) -> list[Span]:
        """The whole rollout, and each horizon and segment that fits it and suits the extractor."""
        min_frames = self.extractor.min_frames
        ends = [last for last in (*self.config.horizons, self.frames) if last <= self.frames]
        spans = {Span(1, last) for last in ends} | {*segments(self.frames, self.config.segment)}
        return sorted((s for s in spans if s.length >= min_frames), key=lambda s: (s.length, s))

    @functools.cached_property
    def _params(self) -> Any:
        return batching.replicate(self.weights.load())

    def run(self, videos: Iterable[np.ndarray], count: int) -> np.ndarray:
        name, module = self.extractor.name, self.extractor.module
        batch_frames = self.config.batch_frames
        if isinstance(module, OutsideMetric):
            return module.over(videos, batch_frames)
        with runtime.out_of_memory_advice(f"lower batch_frames for {name}"):
            output = batching.run(module, self._params, videos, count, batch_frames, name)
        if not np.isfinite(output).all():
            raise CctError(f"{name} gave NaN or infinite features; are its weights damaged?")
        return output

    def embed(self, clips: ClipSet, windows: list[slice]) -> np.ndarray:
        """Features [clips, windows, dim]. Those of real clips are kept on disk, by content."""
        source = [self.extractor.name, self.extractor.preprocessing, self.weights.sha256]
        key = digest([CACHE_FORMAT, source, clips.digest, [(w.start, w.stop) for w in windows]])
        if key not in self._results:
            path = cache_dir("features") / f"{self.extractor.name}-{key}.f32"
            output = _read_cached(path)
            if output is None:
                videos = (clip[window] for clip in clips for window in windows)
                output = self.run(videos, len(clips) * len(windows)).astype("<f4")
                if clips is not self.sets.generated:
                    _write_cached(path, output)
            self._results[key] = output.reshape(len(clips), len(windows), -1)
        return self._results[key]


def _write_cached(path: Path, values: np.ndarray) -> None:
    """A checksum and then the values. A full or read-only cache must not cost the scores."""
    content = values.tobytes()
    with contextlib.suppress(OSError), atomic_path(path) as scratch:
        scratch.write_bytes(hashlib.sha256(content).digest() + content)


def _read_cached(path: Path) -> np.ndarray | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:32], stored[32:]
    return np.frombuffer(content, "<f4") if hashlib.sha256(content).digest() == checksum else None


def whole_clips(job: Job, metric: str) -> tuple[Measurements, Curves]:
    """One feature vector for each span of each clip, beside those of the true clips."""
    sets = job.sets
    measured: Measurements = {}
    for _, group in itertools.groupby(job.spans, lambda span: span.length):
        alike = list(group)
        windows = [span.after(sets.context) for span in alike]
        real, rows = job.embed(sets.real, windows), {}
        for source, clips in sets.candidates.items():
            both = [job.embed(clips, windows), real]
            rows[source] = np.concatenate(both) if sets.no_pairs else np.stack(both, axis=2)
        if sets.lends_floor:  # The first rows stand in for the generated clips.
            rows["floor"] = real[shuffled(len(real))]
        for source, values in rows.items():
            measured.setdefault(source, {}).update(zip(alike, values.swapaxes(0, 1), strict=True))
    return measured, {}


def frame_pairs(job: Job, metric: str) -> tuple[Measurements, Curves]:
    """A distance between each frame and the true one, averaged over each span."""
    spans, curves = job.spans, {}
    for source, clips in job.sets.candidates.items():
        pairs = (
            pair
            for both in zip(clips, job.sets.real, strict=True)
            for pair in np.stack(both, axis=1)[job.sets.context :]
        )
        curves[source] = job.run(pairs, len(clips) * job.frames).reshape(len(clips), job.frames)
    return {
        source: {span: values[:, span.after(0)].mean(1, dtype=np.float64) for span in spans}
        for source, values in curves.items()
    }, curves


def frame_features(job: Job, metric: str) -> tuple[Measurements, Curves]:
    """A consistency metric of the rollout, and of real, frozen and shuffled clips."""
    context, spans = job.sets.context, job.spans
    require(
        context or metric != "identity", "identity compares with the context, and the context is 0"
    )
    each_frame = [slice(i, i + 1) for i in range(context + job.frames)]
    real = np.asarray(temporal.unit(job.embed(job.sets.real, each_frame)))
    generated = job.embed(job.sets.generated, each_frame[context:])
    truth, anchor = real[:, context:], real[:, : max(context, 1)]
    order = np.random.default_rng(0).random(truth.shape[:2]).argsort(1)
    sources = {
        "generated": np.asarray(temporal.unit(generated)),
        "real": truth,
        "frozen": np.broadcast_to(anchor[:, -1:], truth.shape),
        "shuffled": np.take_along_axis(truth, order[..., None], axis=1),
    }
    reference = anchor.mean(1)

    def per_clip(frames: np.ndarray, span: Span) -> np.ndarray:
        window = span.after(0)
        return np.asarray(_consistency(frames[:, window], reference, truth[:, window])[metric])

    profile = {
        "consistency": temporal.adjacent_similarity,
        "identity": lambda frames: temporal.identity_profile(frames, reference),
        "trajectory": lambda frames: temporal.cosine(frames, truth),
    }.get(metric)
    measured = {name: {s: per_clip(frames, s) for s in spans} for name, frames in sources.items()}
    curves = {name: np.asarray(profile(frames)) for name, frames in sources.items() if profile}
    return measured, curves


_consistency = jax.jit(temporal.all_metrics)

KINDS: dict[str, Callable[[Job, str], tuple[Measurements, Curves]]] = {
    "clips": whole_clips,
    "pairs": frame_pairs,
    "frames": frame_features,
}
