"""A study's units of work, and the records that let it resume.

config.json     the base config and the `study` section
runs/RUN/       an ordinary workdir for each trained model
cells/KEY.json  where a task left its results, or why it failed
jobs/           the tasks that each run was last given, and the logs of parallel runs
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cct_jax import files, settings
from cct_jax.config import RunConfig
from cct_jax.formats import require_known_format, upgraded, write_record
from cct_jax.study.grid import Cell, group_by
from cct_jax.workdir import Workdir

# The pipeline's modes for a task, by the result that they give.
MODES = {"scores": ("train", "evaluate"), "probe": ("train", "probe")}


@dataclass(frozen=True)
class Task:
    root: Path
    cell: Cell
    result: str = "scores"

    @property
    def label(self) -> str:
        return self.cell.label + (" (probe)" if self.result == "probe" else "")

    @property
    def workdir(self) -> Workdir:
        return Workdir(self.root / "runs" / self.cell.run)

    @property
    def record_file(self) -> Path:
        keys = [self.cell.key, *self.cell.keys_in_version_1]
        if self.result == "probe":
            keys = [files.digest([key, settings.as_dict(self.cell.config.probe)]) for key in keys]
        paths = [self.root / "cells" / f"{key}.json" for key in keys]
        return next(filter(Path.exists, paths), paths[0])

    def record(self) -> dict[str, Any]:
        if not self.record_file.exists():
            return {}
        record = files.read_json(self.record_file)
        require_known_format(record, self.record_file)
        return record

    def output(self) -> Path | None:
        """Its JSON result, unless that was never made or has been deleted."""
        name = self.record().get("output")
        return self.root / name if name and (self.root / name).exists() else None

    def status(self) -> str:
        """A task that lacks some metric, for want of weights, is tried again on each start."""
        if self.output():
            return "partly scored" if self.record()["lacking"] else "done"
        return "failed" if "error" in self.record() else "to do"

    def succeed(self, output: Path) -> None:
        values = files.read_json(output)
        metrics = self.cell.config.eval.metrics if self.result == "scores" else ()
        lacking = {m: values[m]["reason"] for m in metrics if values[m]["value"] is None}
        name = output.relative_to(self.root).as_posix()
        write_record(self.record_file, {"output": name, "lacking": lacking})

    def fail(self, error: str) -> None:
        write_record(self.record_file, {"error": error})


def tasks_of(cells: Sequence[Cell], root: Path) -> list[Task]:
    """Scores for every cell. A leak belongs to an architecture, so each gets one probe."""
    by_model = group_by(cells, lambda cell: (cell.config.model, cell.config.data.window))
    probes = [Task(root, first, "probe") for first, *_ in by_model.values()]
    return [Task(root, cell) for cell in cells] + probes


def write_job(tasks: Sequence[Task]) -> Path:
    """The tasks of one run, shortest training first, in the file that `worker` takes."""
    ordered = sorted(tasks, key=lambda task: task.cell.config.train.steps)
    path = tasks[0].root / "jobs" / f"{tasks[0].cell.run}.json"
    write_record(path, {"tasks": [[settings.as_dict(t.cell.config), t.result] for t in ordered]})
    return path


def read_job(path: Path) -> list[Task]:
    job = files.read_json(path)
    require_known_format(job, path)
    return [
        Task(path.parent.parent, Cell(settings.build(RunConfig, upgraded(values))), result)
        for values, result in job["tasks"]
    ]


def unrecorded(job: Path) -> list[Task]:
    return [task for task in read_job(job) if task.status() == "to do"]
