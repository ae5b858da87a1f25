"""`--mode=study`: runs whatever a grid still lacks, then writes its report."""

from pathlib import Path

from cct_jax import settings
from cct_jax.config import RunConfig
from cct_jax.errors import CctError, require, require_choice
from cct_jax.formats import write_record
from cct_jax.report.folder import require_free_for
from cct_jax.study import grid
from cct_jax.study.config import StudyConfig
from cct_jax.study.launchers import LAUNCHERS
from cct_jax.study.tasks import Task, tasks_of, write_job
from cct_jax.workdir import Workdir


def run_study(base: RunConfig, study: StudyConfig, workdir: Path, dry_run: bool = False) -> None:
    """Raises at the end if any cell failed. A dry run writes and downloads nothing."""
    require_choice("study.launcher", study.launcher, LAUNCHERS)
    tasks = _plan(base, study, workdir)
    if dry_run:
        from cct_jax.study.cost import describe_plan

        print(describe_plan(tasks, study))
        return

    folder = Workdir(workdir)
    with folder.lock():
        write_record(
            folder.config_file, settings.as_dict(base) | {"study": settings.as_dict(study)}
        )
        pending = [task for task in tasks if task.status() != "done"]
        print(f"{len(tasks) - len(pending)} of {len(tasks)} tasks are already done", flush=True)
        for task in pending:
            task.record_file.unlink(missing_ok=True)
        jobs = [write_job(group) for group in grid.group_by(pending, lambda t: t.cell.run).values()]
        try:
            if jobs:
                LAUNCHERS[study.launcher](jobs, study)
        except KeyboardInterrupt:
            raise CctError("the study was interrupted; the same command resumes it") from None
        write_study_report(base, study, workdir)
    if failed := [f"  {t.label}: {t.record()['error']}" for t in tasks if t.status() == "failed"]:
        summary = f"{len(failed)} of {len(tasks)} tasks failed; the same command retries them"
        raise CctError("\n".join([summary, *failed]))


def write_study_report(base: RunConfig, study: StudyConfig, workdir: Path) -> Path:
    """Reports the cells that have finished, so it also serves a study that is still running."""
    from cct_jax.study.report import write_report

    require(Workdir(workdir).config_file.is_file(), f"{workdir} holds no study yet; run it first")
    path = write_report(base, study, _plan(base, study, workdir), workdir)
    print(f"Report: {path}")
    return path


def _plan(base: RunConfig, study: StudyConfig, workdir: Path) -> list[Task]:
    require_free_for("study", workdir)
    return tasks_of(grid.expand(base, study), workdir.absolute())
