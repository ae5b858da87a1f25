"""The cells of formats 1 and 2, for the report of a study that has not been run since.

Their records have no key, only a name made from their run's name and their settings.
"""

from dataclasses import replace
from typing import Any

from cct_jax._support import files, settings
from cct_jax.study.tasks import Task
from cct_jax.workdir import keys

_SETTINGS_THEN = {
    "rollout": (
        "protocol solver steps eta horizon num_clips batch_size seed checkpoint weights precision "
        "cache action_guidance history_guidance recency_bias refine_passes refine_strength video"
    ),
    "eval": "metrics horizons segment resamples batch_frames jedi_resolution dinov2_resolution",
    "probe": "method chunk target_level",
}


def with_old_record(task: Task) -> Task:
    config = task.cell.config

    def section(name: str) -> dict[str, Any]:
        return {
            key: value
            for key, value in settings.as_dict(getattr(config, name)).items()
            if key in _SETTINGS_THEN[name].split() or not keys.is_default(f"{name}.{key}", value)
        }

    # Version 1 had a flag in place of `model.kernels`.
    flags = (True, False) if config.model.kernels == "auto" else (False,)
    for kernels in (config.model.kernels, *flags):
        sampling = [section("rollout"), section("eval")]
        name = files.digest([task.run, config.train.steps, kernels, sampling])
        if task.result == "probe":
            name = files.digest([name, section("probe")])
        if (old := replace(task, name=name)).record_file.exists():
            return old
    return task
