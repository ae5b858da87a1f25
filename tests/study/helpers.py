"""A finished study with simulated scores, so that its report needs no training."""

import numpy as np

from cct_jax._support import settings
from cct_jax.config import RunConfig
from cct_jax.metrics.features import Features, Span, segments
from cct_jax.study import grid
from cct_jax.study.config import StudyConfig
from cct_jax.study.tasks import tasks_of
from cct_jax.workdir import records
from cct_jax.workdir.formats import write_record
from cct_jax.workdir.lineage import NO_DATASET


def make_base(**changes):
    small = {"rollout.num_clips": 12, "eval.resamples": 20, "eval.metrics": ("psnr",)}
    dotted = {key.replace("__", "."): value for key, value in changes.items()}
    return settings.replace(RunConfig(), small | dotted)


def simulate(root, base, axes, score):
    """`score(config, metric, span)` gives a cell's measurement of each clip."""
    study = StudyConfig(axes)
    write_record(root / "config.json", settings.as_dict(base) | {"study": settings.as_dict(study)})
    tasks = tasks_of(grid.expand(base, study), root)
    for task in (task for task in tasks if task.result == "scores"):
        config = task.cell.config
        frames, segment = config.rollout.horizon, config.eval.segment
        spans = {*segments(frames, segment), *(Span(1, last) for last in config.eval.horizons)}
        features = Features(config.rollout.num_clips, frames, segment, config.data.name)
        for metric in config.eval.metrics:
            features.metrics[metric] = {"generated": {s: score(config, metric, s) for s in spans}}
        path = task.workdir.rollouts / task.cell.key / "scores" / "simulated.json"
        features.save(path.with_suffix(".npz"))
        made = NO_DATASET | {"source": config.data.name}
        records.write(path.parent.parent / "rollout.json", made)
        scores = {metric: {"value": 0} for metric in config.eval.metrics} | {"rollout": made}
        records.write(path, scores, [path.with_suffix(".npz")])
        task.succeed(path)
    return study, tasks


def planted(config, metric, span):
    """Known effects, under far larger differences between seeds and between clips."""
    clean, masked = config.scheme.clean_prefix, config.scheme.mask_prefix_loss
    leaky = not config.model.frame_causal
    effect = (1 + 2 * leaky) * clean + 0.5 * clean * masked + clean * span.first / 96
    clips = np.random.default_rng(0).normal(20, 3, config.rollout.num_clips)
    return clips + 5 * config.seed + effect
