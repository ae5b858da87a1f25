"""A study's units of work, and the records that let it resume.

config.json     the base config and the `study` section
inputs.json     see `inputs`
parts.json      see `known_parts`
runs/RUN/       an ordinary workdir for each trained model
cells/KEY.json  a task's key, and where it left its results or why it failed
jobs/           the tasks that each run was last given, and the logs of parallel runs
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cct_jax._support import files, settings
from cct_jax.config import RunConfig, training_identity
from cct_jax.pipeline import rollout
from cct_jax.pipeline.prepare import Comparison
from cct_jax.study.grid import Cell, group_by
from cct_jax.study.inputs import Inputs, name_of
from cct_jax.study.runs import StoredRuns
from cct_jax.workdir import Workdir, keys, records

# The pipeline's modes for a task, by the result that they give.
MODES = {"scores": ("train", "evaluate"), "probe": ("train", "probe")}


@dataclass(frozen=True)
class Task:
    root: Path
    cell: Cell
    result: str
    inputs: Inputs | None  # None if the study has never read them
    run: str  # the name of its run's folder
    name: str  # of its record

    @property
    def label(self) -> str:
        return self.cell.label + (" (probe)" if self.result == "probe" else "")

    @property
    def workdir(self) -> Workdir:
        return Workdir(self.root / "runs" / self.run)

    @property
    def record_file(self) -> Path:
        return self.root / "cells" / f"{self.name}.json"

    @property
    def comparison(self) -> Comparison | None:
        return self.inputs.comparison(self.root) if self.inputs else None

    def record(self) -> dict[str, Any]:
        return records.read_if_whole(self.record_file, "cell") or {}

    def output(self) -> Path | None:
        """Its JSON result, if that and the files that it needs are whole."""
        name = self.record().get("output")
        whole = name and not records.damaged_files(self.root / name, self.result)
        return self.root / name if name and whole else None

    def damaged_files(self) -> list[Path]:
        """Among all that it has made. This reads every clip of its rollout."""
        if not (name := self.record().get("output")):
            return [self.record_file] if self.record_file.exists() and not self.record() else []
        output = self.root / name
        damaged = records.damaged_files(output, self.result)
        if self.result == "scores":
            damaged += records.damaged_files(output.parent.parent / rollout.RECORD, "rollout")
        return damaged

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
        self._write({"output": name, "lacking": lacking, "by_recording": True})

    def fail(self, error: str) -> None:
        self._write({"error": error})

    def _write(self, outcome: dict[str, Any]) -> None:
        key = _key(self.cell.config, self.result, self.inputs)
        records.write(self.record_file, outcome | {"key": key})


def tasks_of(cells: Sequence[Cell], root: Path, inputs: Mapping[str, Inputs] = {}) -> list[Task]:
    """Scores for every cell. A leak belongs to an architecture, so each gets one probe."""
    runs = StoredRuns(root)
    stored = keys.keyed(root.glob("cells/[!.]*.json"), "cell")
    names = {identity: path.stem for identity, path, _ in stored}

    def task(cell: Cell, result: str) -> Task:
        own = inputs.get(name_of(cell.config))
        key = _key(cell.config, result, own)
        name = names.get(keys.identity(key), files.digest(key))
        return Task(root, cell, result, own, runs.name_for(cell, own), name)

    by_model = group_by(cells, lambda cell: (cell.config.model, cell.config.data.window))
    probes = [task(first, "probe") for first, *_ in by_model.values()]
    return [task(cell, "scores") for cell in cells] + probes


def write_job(tasks: Sequence[Task]) -> Path:
    """The tasks of one run, shortest training first, in the file that `worker` takes."""
    ordered = sorted(tasks, key=lambda task: task.cell.config.train.steps)
    rows = [
        [settings.as_dict(t.cell.config), t.result, t.inputs and settings.as_dict(t.inputs), t.name]
        for t in ordered
    ]
    path = tasks[0].root / "jobs" / f"{tasks[0].run}.json"
    records.write(path, {"tasks": rows})
    return path


def read_job(path: Path) -> list[Task]:
    root, run = path.parent.parent, path.stem
    tasks = []
    for config, result, inputs, name in records.read(path, "job")["tasks"]:
        own = settings.build(Inputs, inputs) if inputs else None
        tasks.append(Task(root, Cell(settings.build(RunConfig, config)), result, own, run, name))
    return tasks


def unrecorded(job: Path) -> list[Task]:
    return [task for task in read_job(job) if task.status() == "to do"]


def _key(config: RunConfig, result: str, inputs: Inputs | None) -> keys.Key:
    section = "eval." if result == "scores" else "probe."
    chosen = keys.settings_in(config, "train.steps", "model.kernels", "rollout.", section)
    contents = inputs.contents if inputs else {"unread": name_of(config)}
    return training_identity(config) | chosen | contents | {"result": result}
