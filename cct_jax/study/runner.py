"""`--mode=study`: runs whatever a grid still lacks, then writes its report."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import jax

from cct_jax import pipeline
from cct_jax._support import settings
from cct_jax._support.errors import CctError, require, require_choice
from cct_jax.config import RunConfig
from cct_jax.data.datasets import open_dataset
from cct_jax.metrics.preparing import prepare_weights
from cct_jax.metrics.table import METRICS
from cct_jax.pipeline import evaluate, outside_parts, prepare
from cct_jax.report.draw.written import Report
from cct_jax.study import grid, inputs, old_cells
from cct_jax.study.config import StudyConfig
from cct_jax.study.known_parts import KnownParts
from cct_jax.study.launchers import LAUNCHERS
from cct_jax.study.tasks import Task, tasks_of, write_job
from cct_jax.workdir import Workdir, ownership, pins, records
from cct_jax.workdir.formats import write_record


def run_study(
    base: RunConfig, study: StudyConfig, workdir: Path, dry_run: bool = False
) -> Report | None:
    """Raises at the end if any cell failed. A dry run writes and downloads nothing."""
    require_choice("study.launcher", study.launcher, LAUNCHERS)
    ownership.require_free_for("study", workdir)
    known, folder = KnownParts(), Workdir(workdir.absolute())
    cells = grid.expand(base, study, known)
    if dry_run:
        from cct_jax.study.cost import describe_plan

        print(
            describe_plan(tasks_of(cells, folder.root, inputs.foresee(cells, folder.root)), study)
        )
        return None

    _check_outside_parts(cells)
    with folder.lock():
        ownership.require_free_for("study", workdir)  # another process may have come and gone
        added = {"import_path": known.import_path, "study": settings.as_dict(study)}
        write_record(folder.config_file, settings.as_dict(base) | added)
        known.save(folder.root)
        found, unreadable = inputs.resolve(cells, folder.root)
        tasks = tasks_of(cells, folder.root, found)
        _run_pending(tasks, study, unreadable)
        report = write_study_report(base, study, workdir)
    if failed := [f"  {t.label}: {t.record()['error']}" for t in tasks if t.status() == "failed"]:
        summary = f"{len(failed)} of {len(tasks)} tasks failed; the same command retries them"
        raise CctError("\n".join([summary, *failed]))
    for cause in unreadable.values():
        raise CctError(f"{cause}. The report is of the inputs as they were when last read")
    return report


def prepare_study(base: RunConfig, study: StudyConfig) -> None:
    """`--mode=prepare`: every dataset and every metric's weights. It goes on past a failure."""
    configs = [cell.config for cell in grid.expand(base, study, KnownParts())]
    failures = []
    for data, actions in dict.fromkeys((config.data, config.model.actions) for config in configs):
        try:
            prepare.announce(data, open_dataset(data, actions))
        except CctError as error:
            failures.append(f"{data.name}: {error}")
    prepare.require_weights(configs, failures)


def write_study_report(base: RunConfig, study: StudyConfig, workdir: Path) -> Report:
    """Reports the cells that have finished, so it also serves a study that is still running.

    It reads no data: the clips and weights count as the study last found them.
    """
    from cct_jax.study.report import write_report

    ownership.require_free_for("study", workdir)
    require(Workdir(workdir).config_file.is_file(), f"{workdir} holds no study yet; run it first")
    root = workdir.absolute()
    last_found = inputs.last_found(root)
    tasks = tasks_of(grid.expand(base, study, KnownParts(root)), root, last_found)
    if not last_found:
        tasks = list(map(old_cells.with_old_record, tasks))
    report = write_report(study, tasks, root)
    print(f"Report: {Workdir(workdir).report}")
    return report


def _check_outside_parts(cells: list[grid.Cell]) -> None:
    configs = (
        replace(cell.config, seed=0)
        for cell in cells
        if pins.outside_parts(cell.config)
        or cell.config.model.codec != "pixels"
        or not METRICS.keys() >= set(cell.config.eval.metrics)
    )
    for config in dict.fromkeys(configs):
        with jax.default_device(jax.devices("cpu")[0]):  # The accelerators are for the workers.
            config.require_backbone_fits()
            outside_parts.check(config, pipeline.MODES)


def _run_pending(tasks: list[Task], study: StudyConfig, unreadable: dict[str, str]) -> None:
    # Once and here, so that no run holds a GPU while it waits for a download.
    scored = [one for t in tasks if t.status() != "done" for one in t.cell.config.evaluations]
    for metric, reason in prepare_weights(*scored).items():
        print(f"warning: {metric} will not be scored: {reason}", flush=True)
    metric_weights = functools.cache(evaluate.metric_weights)  # each call reads them all
    pending = [task for task in tasks if not _is_current(task, metric_weights)]
    print(f"{len(tasks) - len(pending)} of {len(tasks)} tasks are already done", flush=True)
    runnable = []
    for task in pending:
        if cause := unreadable.get(inputs.name_of(task.cell.config)):
            if not task.output():
                task.fail(cause)
        else:
            task.record_file.unlink(missing_ok=True)
            runnable.append(task)
    jobs = [write_job(group) for group in grid.group_by(runnable, lambda t: t.run).values()]
    try:
        if jobs:
            LAUNCHERS[study.launcher](jobs, study)
    except KeyboardInterrupt:
        print("The study was interrupted; the same command resumes it", flush=True)
        raise


def _is_current(task: Task, metric_weights: Callable) -> bool:
    config, output = task.cell.config, task.output()
    if output is None or task.status() != "done" or task.damaged_files():
        return False
    if not task.record().get("by_recording"):  # Its intervals may take clips for independent.
        return False
    if task.result == "probe":
        return True
    available = metric_weights(config.eval, config.rollout.horizon, config.data.frames)
    return not evaluate.used_other_weights(records.read(output, "scores"), available)
