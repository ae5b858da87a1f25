"""Keeps a report from comparing cells that were made from different clips or weights.

Running a study brings every cell of its grid up to date. A report may still meet others: those of
an earlier release, or of a grid that was narrower when the study last ran.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cct_jax.study import runs
from cct_jax.study.inputs import name_of_data
from cct_jax.study.tasks import Task
from cct_jax.workdir import records


def on_other_inputs(tasks: Sequence[Task]) -> set[Task]:
    """The scored tasks for which a name led to other contents than it did for a later task."""
    outputs = {task: path for task in tasks if task.result == "scores" and (path := task.output())}
    meanings: dict[Any, Any] = {}
    outdated = set()
    for task in sorted(outputs, key=lambda task: -task.record_file.stat().st_mtime):
        own = _meanings(task, outputs[task])
        if any(meanings.get(name, content) != content for name, content in own.items()):
            outdated.add(task)
        else:
            meanings |= own
    return outdated


def _meanings(task: Task, output: Path) -> dict[Any, Any]:
    config, scores = task.cell.config, records.read(output, "scores")
    made = scores["rollout"]
    found: dict[Any, Any] = {("clips", name_of_data(config)): (made["source"], made["windows"])}
    if config.train.init_from:
        origin = task.inputs.origin if task.inputs else runs.origin_of(task.workdir, config)
        found["origin", config.train.init_from] = origin
    for name in config.eval.metrics:
        if checksum := scores[name].get("weights_sha256"):
            found[name, scores[name]["preprocessing"]] = checksum
    return found
