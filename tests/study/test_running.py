import os
import signal
import subprocess
import sys
import time

import pytest
import submitit

from cct_jax import main, pipeline
from cct_jax._support import files
from cct_jax._support.errors import CctError, InputError
from cct_jax.study import grid, launchers, report, runner, worker
from cct_jax.study.config import SlurmConfig, StudyConfig
from cct_jax.study.tasks import tasks_of, write_job
from cct_jax.workdir import records
from tests.report.helpers import Html, read_table
from tests.study.helpers import make_base, planted, simulate

CCT = [sys.executable, "-m", "cct_jax.main"]
SBATCH = r"""
cp "$1" "$(dirname "$0")/submitted-$(ls "$(dirname "$0")" | wc -l).sh"
if [ "$STATE" = RUNNING ]; then SLURM_JOB_ID=41 bash "$1" > "$(dirname "$0")/log" 2>&1 & fi
echo "Submitted batch job 41"
"""


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(report, "write_report", lambda study, tasks, root: root)


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """A stand-in cluster that keeps each script, and runs it if STATE is RUNNING."""
    folder = tmp_path / "bin"
    folder.mkdir()
    scripts = {
        "sbatch": SBATCH,
        "srun": f'while [ "$1" != "{sys.executable}" ]; do shift; done; exec "$@"',
        "sacct": 'echo "JobID|State|NodeList"; for id in 41 41_0 41_1; do echo "$id|$STATE|"; done',
    }
    for name, text in scripts.items():
        (folder / name).write_text(f"#!/bin/bash\n{text}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    submitit.SlurmJob.watcher.clear()
    return folder


def test_a_failed_cell_stops_no_other_and_alone_is_retried(tmp_path, monkeypatch, no_report):
    calls, broken = [], {"frame"}

    def run(config, workdir, modes, comparison=None):
        calls.append((config.seed, config.rollout.protocol, modes[-1]))
        if config.rollout.protocol in broken and config.seed == 0:
            raise MemoryError("too large")
        path = workdir / "scores" / f"{len(calls)}.json"
        records.write(workdir / "rollout.json", {})
        records.write(path, {"psnr": {"value": 1}})
        return pipeline.Outputs(scores=path, probe=path)

    monkeypatch.setattr(pipeline, "run", run)
    monkeypatch.setitem(launchers.LAUNCHERS, "local", lambda jobs, _: [*map(worker.run_job, jobs)])
    study = StudyConfig({"protocol": ("block", "frame", "pyramid"), "seed": (0, 1)})
    with pytest.raises(CctError, match=r"1 of 7 .*\n.*frame protocol, DF, seed 0: MemoryError"):
        runner.run_study(make_base(), study, tmp_path)
    assert len(calls) == 7

    broken.clear()
    for _ in range(2):
        runner.run_study(make_base(), study, tmp_path)
        assert calls[7:] == [(0, "frame", "evaluate")]


def test_a_cell_is_not_done_once_its_scores_are_deleted_or_while_a_metric_lacks(tmp_path):
    _, (deleted, lacking, _) = simulate(tmp_path, make_base(), {"seed": (0, 1)}, planted)
    deleted.output().unlink()
    records.write(lacking.output(), {"psnr": {"value": None, "reason": "no weights"}})
    lacking.succeed(lacking.output())
    assert (deleted.status(), lacking.status()) == ("to do", "partly scored")


def test_workers_get_a_gpu_each_and_a_crash_costs_one_task_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(launchers, "WORKER", ("sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES"; exit 9'))
    study = StudyConfig({"seed": (0, 1), "protocol": ("block", "frame")}, gpus=(0, 2))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4,5")
    tasks = tasks_of(grid.expand(make_base(), study), tmp_path)[:4]
    jobs = [write_job(tasks[:2]), write_job(tasks[2:])]
    launchers.run_locally(jobs, study)
    assert {task.record()["error"] for task in tasks} == {"its process ended with status 9"}
    logs = [job.with_suffix(".log").read_text().split() for job in jobs]
    assert [(log[0], len(log)) for log in logs] == [("3", 2), ("5", 2)]
    with pytest.raises(InputError, match="has only 3"):
        launchers.run_locally(jobs, StudyConfig(gpus=(3,)))


def test_slurm_gets_one_array_and_queued_runs_are_not_submitted_again(
    tmp_path, slurm, monkeypatch, no_report
):
    def start(state):
        monkeypatch.setenv("STATE", state)
        submitit.SlurmJob.watcher.clear()
        with pytest.raises(CctError, match="Slurm job 41_1 ended without it"):
            runner.run_study(make_base(), study, tmp_path / "a study")
        return sorted(slurm.glob("submitted-*"))

    monkeypatch.setattr(submitit.SlurmJob, "wait", lambda job: None)
    cluster = SlurmConfig(partition="long", gpus=2, minutes=90)
    study = StudyConfig({"seed": (0, 1)}, launcher="slurm", slurm=cluster)
    (script,) = start("PENDING")
    for option in ("array=0-1%2", "partition=long", "gpus-per-node=2", "time=90", "mem=64G"):
        assert f"#SBATCH --{option}\n" in script.read_text()
    assert len(start("RUNNING")) == 1
    assert len(start("CANCELLED")) == 2


@pytest.mark.slow
def test_a_slurm_job_trains_and_scores_its_run(tmp_path, slurm, monkeypatch):
    monkeypatch.setenv("STATE", "RUNNING")
    axes = [f"--config.study.axes.{axis}" for axis in ("seed=0", "scheme=df", "protocol=block")]
    main.main(
        ["--config=study_smoke", f"--workdir={tmp_path}/s", "--config.study.launcher=slurm", *axes]
    )
    assert [row["Status"] for row in read_table(tmp_path / "s", "cells")] == ["done"] * 2


@pytest.mark.slow
def test_the_smoke_study_survives_a_kill_and_repeats_no_finished_cell(tmp_path):
    def recorded():
        return sorted((tmp_path / "cells").glob("[!.]*.json"))

    with subprocess.Popen([*CCT, "--config=study_smoke", f"--workdir={tmp_path}"]) as first:
        while len(recorded()) < 4 and first.poll() is None:  # one run, and half of the next
            time.sleep(0.05)
        first.kill()
    assert first.returncode == -signal.SIGKILL
    finished = recorded()
    finished += [tmp_path / files.read_json(record)["output"] for record in finished]
    finished += tmp_path.glob("runs/*/checkpoints/20/checkpoint.json")
    written = {path: path.stat().st_mtime_ns for path in finished}

    def restart():
        command = [*CCT, f"--workdir={tmp_path}"]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    assert restart().count("Starting") == 3
    assert {path: path.stat().st_mtime_ns for path in finished} == written
    assert [row["Status"] for row in read_table(tmp_path, "cells")] == ["done"] * 9
    assert len(list(tmp_path.glob("runs/*/report.html"))) == 4
    assert [row["Seeds"] for row in read_table(tmp_path, "effects")] == ["2", "2"]
    assert {f"figure_{n}.pdf" for n in range(1, 6)} <= {p.name for p in tmp_path.glob("report/*")}
    assert any(a.startswith("data:image/webp") for a in Html(tmp_path / "report.html").addresses)
    assert "Starting" not in restart()
