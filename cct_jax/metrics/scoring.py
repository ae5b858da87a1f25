"""Scores rollouts against their true clips: whole, at each horizon, and segment by segment."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cct_jax._support.errors import CctError, InputError, require
from cct_jax.metrics import curves, statistics, weights
from cct_jax.metrics.clips import ClipSet
from cct_jax.metrics.comparison import compare
from cct_jax.metrics.config import EvalConfig
from cct_jax.metrics.extractors import Extractor, extractor_for
from cct_jax.metrics.features import Features, Span, segments
from cct_jax.metrics.measure import KINDS, Job
from cct_jax.metrics.outside import check_metric, metric_of
from cct_jax.metrics.recordings import Recordings
from cct_jax.metrics.table import METRICS

FORMAT = 1


def score(
    generated: Any,
    real: Any,
    *,
    context: int | None = None,
    config: EvalConfig = EvalConfig(),  # noqa: B008 (it is frozen)
    reference: Any = None,
    features_path: Path | None = None,
    pairing: str = "names",
    any_rate: bool = False,
    generated_range: tuple[float, float] | str | None = None,
    real_range: tuple[float, float] | str | None = None,
    reference_range: tuple[float, float] | str | None = None,
    recordings: Sequence[Hashable] | None = None,
) -> dict[str, Any]:
    """Scores generated clips against real ones. The keywords are the flags of `cct-score`.

    `generated`, `real` and `reference` are folders, arrays [clips, time, height, width, 3] or lazy
    sequences of clips. The first `context` frames of each clip are left out; without it, clips that
    start with copied frames are refused. `reference` holds other real clips; scored in place of
    the generated ones, they give each metric's floor. `features_path` receives the per-clip
    measurements, for `load_features`.

    Two folders pair up by name, and other sets by position. `pairing` may also be "order" or
    "none". Sets of unequal size have no pairs, and get only the distances between sets.
    `any_rate` allows files with unequal frame rates. A range gives the values of black and white
    in a set of floats, such as (-0.5, 0.5). `recordings` names the recording that each real clip
    was cut from, so that intervals do not take clips of one recording for independent.

    The result is ready for JSON. With E for {"value": x, "interval": [low, high]}:

        metric:   E, plus "horizons": {"32": E}, "segments": [{"frames": [1, 32], **E}], "drift": E,
                  "floor": all of those again, "better", "extractor", "weights_sha256", ...
                  The consistency metrics have "controls": {"real", "frozen", "shuffled"}, each
                  like a floor, in place of one.
        curves:   {name: {"frames": [1, 2, ...], source: {"value": [], "low": [], "high": []}}}
                  for motion, colour_shift, contrast, and the metrics that are means over frames
        protocol: clips, recordings, frames, context, resolution, float ranges and the settings

    A metric, floor or drift that could not be computed is {"value": None, "reason": "..."}.
    Another try may help a metric that also has "needs_weights" or "failed" set.
    """
    metrics = {name: metric_of(name) for name in config.metrics}
    sets = compare(
        _clips(generated, "generated", generated_range),
        _clips(real, "real", real_range),
        None if reference is None else _clips(reference, "reference", reference_range),
        context=context,
        pairing=pairing,
        needs_pairs=any(metric.needs_pairs for metric in metrics.values()),
        any_rate=any_rate,
    )
    length, height, width, _ = sets.real.shape
    frames, paired = length - sets.context, not sets.no_pairs
    features = Features(len(sets.generated), frames, config.segment, sets.real.digest, {}, paired)
    if recordings is not None:
        require(paired, f"recordings can be given only for clips in pairs, and {sets.no_pairs}")
        require(
            len(recordings) == features.clips,
            f"recordings has {len(recordings)} names; give one for each of {features.clips} clips",
        )
        features.recordings = Recordings.named(recordings).numbers
    features.outside = {name: metric for name, metric in metrics.items() if name not in METRICS}
    for name in features.outside:
        check_metric(name, resolution=min(height, width), frames=min(frames, config.segment))
    scores: dict[str, Any] = dict.fromkeys(config.metrics)
    possible = tuple(name for name in config.metrics if paired or not metrics[name].needs_pairs)
    for name in scores.keys() - possible:
        scores[name] = _absent(f"each clip needs its true clip, and {sets.no_pairs}")
    both = {"generated": sets.generated, "real": sets.real}
    lines = curves.appearance(both, sets.context, features.origin)
    for extractor, names in _by_extractor(replace(config, metrics=possible)).items():
        fits = False
        try:
            extractor.require_fit(features.frames, height, width)
            fits = True
            job = Job(extractor, weights.obtain(extractor), sets, config)
        except CctError as error:
            scores |= {name: _absent(str(error)) | {"needs_weights": fits} for name in names}
            continue
        for name in names:
            try:
                features.metrics[name], per_frame = KINDS[metrics[name].kind](job, name)
            except CctError as error:
                scores[name] = _absent(str(error)) | {"failed": not isinstance(error, InputError)}
                continue
            scores[name] = _report(features, name, job)
            if per_frame and metrics[name].statistic == "mean":
                lines[name] = curves.curve(per_frame, features.frames, features.origin)
    if features_path is not None:
        features.save(Path(features_path))
    about = {
        "format": FORMAT,
        "clips": features.clips,
        "recordings": features.origin.count,
        "frames": features.frames,
        "context": int(sets.context),
        "resolution": [height, width],
        "horizons": list(config.horizons),
        "segment": config.segment,
        "confidence": statistics.CONFIDENCE,
        "resamples": config.resamples,
        **sets.record(),
    }
    return {**scores, "curves": lines, "protocol": about}


def missing_weights(config: EvalConfig) -> dict[str, str]:
    """Downloads and converts the weights that the metrics need; gives the reason for each lack."""
    missing: dict[str, str] = {}
    for extractor, names in _by_extractor(config).items():
        try:
            weights.obtain(extractor)
        except CctError as error:
            missing |= dict.fromkeys(names, str(error))
    return missing


def _by_extractor(config: EvalConfig) -> dict[Extractor, list[str]]:
    """Metrics that share an extractor share its weights and its features."""
    groups: dict[Extractor, list[str]] = {}
    for name in dict.fromkeys(config.metrics):
        groups.setdefault(extractor_for(name, config), []).append(name)
    return groups


def _clips(source: Any, name: str, pixel_range: Any) -> ClipSet:
    return source if isinstance(source, ClipSet) else ClipSet(source, name, pixel_range=pixel_range)


def _absent(reason: str) -> dict[str, Any]:
    return {"value": None, "reason": reason}


def _report(features: Features, name: str, job: Job) -> dict[str, Any]:
    blocks = {s: _estimates(features, name, s, job.config) for s in features.metrics[name]}
    report = blocks.pop("generated")
    if features.metric(name).kind == "frames":
        report["controls"] = blocks
    else:
        report["floor"] = blocks.get("floor", _absent(job.sets.no_floor))
    return report | {
        "better": features.metric(name).better,
        "extractor": job.extractor.name,
        "preprocessing": job.extractor.preprocessing,
        "weights_sha256": job.weights.sha256,
        "weight_files": job.weights.files,
    }


def _estimates(features: Features, name: str, source: str, config: EvalConfig) -> dict[str, Any]:
    indices = features.draws(config.resamples, source)  # for every span, so that drift is paired
    others = features.rows(source) - features.clips
    worth = features.origin.independent if features.paired else min(features.clips, others)
    spans = features.metrics[name][source]
    scores = {span: features.with_resamples(name, span, indices, source) for span in spans}

    def estimate(values: np.ndarray, is_drift: bool = False) -> dict[str, Any]:
        around = statistics.interval if is_drift or features.paired else statistics.skewed_interval
        ends = around(values[0], values[1:], worth)
        bounds = (-np.inf, np.inf) if is_drift else features.metric(name).bounds
        value, *interval = np.clip([values[0], *ends], *bounds).tolist()
        return {"value": value, "interval": interval}

    horizons = [Span(1, last) for last in sorted(config.horizons) if Span(1, last) in spans]
    parts = [span for span in segments(features.frames, config.segment) if span in spans]
    if len(parts) > 1:
        drift = estimate(scores[parts[-1]] - scores[parts[0]], is_drift=True)
    elif features.frames < 2 * config.segment:
        drift = _absent(f"drift needs two segments of {config.segment} frames")
    else:
        drift = _absent(f"segments of {config.segment} frames are too short for {name}")
    return estimate(scores[Span(1, features.frames)]) | {
        "horizons": {str(span.last): estimate(scores[span]) for span in horizons},
        "segments": [{"frames": list(span), **estimate(scores[span])} for span in parts],
        "drift": drift,
    }
