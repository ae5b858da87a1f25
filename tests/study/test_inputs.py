"""A study's cells belong to the clips and the starting weights that they were made from."""

import os
import shutil

import numpy as np
import pytest
from scipy import stats

from cct_jax import pipeline, runtime
from cct_jax._support import files, settings
from cct_jax._support.errors import CctError
from cct_jax.data import windows
from cct_jax.report import run_report
from cct_jax.study import grid, inputs, launchers, report, runner, worker
from cct_jax.study.comparable import on_other_inputs
from cct_jax.study.config import StudyConfig
from cct_jax.study.results import StudyScores
from cct_jax.study.runs import origin_of
from cct_jax.study.tasks import tasks_of
from cct_jax.workdir import Workdir, lineage, records
from tests.data import nine_actions as nine
from tests.helpers import STORED, snapshot
from tests.runs.helpers import CONFIG, write_clips
from tests.study.helpers import make_base, planted, simulate

BASE = settings.replace(CONFIG, {"train.steps": 2})
FOLDER = {"data.name": "folder", "model.actions": False}
SEEDS = {"seed": (0, 1)}


class Study:
    """Runs in this process, and draws no report."""

    def __init__(self, monkeypatch):
        monkeypatch.setitem(launchers.LAUNCHERS, "local", self._launch)
        monkeypatch.setattr(report, "write_report", self._keep)
        monkeypatch.setattr(run_report, "write_run_report", lambda root: root)
        monkeypatch.setattr(runtime, "keep_freed_memory", lambda: None)

    def __call__(self, root, axes, changes):
        self.launched = 0
        runner.run_study(settings.replace(BASE, changes), StudyConfig(axes), root)
        return [
            features.statistic("psnr") for features in StudyScores(self.tasks).features.values()
        ]

    def _launch(self, jobs, study):
        self.launched += len([*map(worker.run_job, jobs)])

    def _keep(self, study, tasks, root):
        self.tasks = tasks
        return root


@pytest.fixture
def study(monkeypatch):
    return Study(monkeypatch)


@pytest.mark.slow
def test_changed_clips_redo_every_cell_and_moved_ones_none(study, tmp_path):
    root, folder = tmp_path / "study", tmp_path / "clips"
    data = FOLDER | {"data.path": folder}
    write_clips(folder, train=[0], test=[1])
    first = study(root, {}, data)
    earlier = snapshot(root / "runs")

    moved = data | {"data.path": f"{folder.rename(tmp_path / 'moved')}/"}
    assert (study(root, {}, moved), study.launched) == (first, 0)
    write_clips(folder, train=[2], test=[3])
    grown = study(root, SEEDS, data)
    assert grown == study(tmp_path / "fresh", SEEDS, data) and grown[0] != first[0]
    assert earlier.items() < snapshot(root / "runs").items()

    shutil.rmtree(folder)
    runner.write_study_report(settings.replace(BASE, data), StudyConfig(SEEDS), root)
    assert {task.status() for task in study.tasks} == {"done"}
    with pytest.raises(CctError, match="as they were when last read"):
        study(root, SEEDS, data)


@pytest.mark.slow
def test_a_source_that_trained_further_redoes_every_cell(study, tmp_path):
    root, start = tmp_path / "study", {"train.init_from": tmp_path / "base"}
    pipeline.run(BASE, tmp_path / "base", ["train"])
    first = study(root, {}, start)
    pipeline.run(settings.replace(BASE, {"train.steps": 9}), tmp_path / "base", ["train"])
    grown = study(root, SEEDS, start)
    assert grown == study(tmp_path / "fresh", SEEDS, start) and grown[0] != first[0]

    moved = {"train.init_from": (tmp_path / "base").rename(tmp_path / "moved")}
    for where in (moved, start):
        assert (study(root, SEEDS, where), study.launched) == (grown, 0)

    weights = snapshot(study.tasks[0].workdir.checkpoints)
    for pattern in ("cells/*.json", "runs/*/rollouts/*/real/00000.npy", "runs/*/*/*/scores/*.npz"):
        for path in [*root.glob(pattern), *root.glob("jobs/*.json"), root / "inputs.json"]:
            path.write_bytes(b"\xff")
        assert (study(root, SEEDS, moved), study.launched) == (grown, 2)
    assert snapshot(study.tasks[0].workdir.checkpoints) == weights


@pytest.mark.slow
def test_cells_with_other_ancestors_are_scored_on_the_same_clips(study, tmp_path):
    write_clips(tmp_path / "old", train=[1], test=[9])
    write_clips(tmp_path / "new", train=[0], test=[1, 2])
    old = settings.replace(BASE, FOLDER | {"data.path": tmp_path / "old"})
    pipeline.run(old, tmp_path / "base", ["train"])
    axes = {"train": {"init_from": ("", str(tmp_path / "base"))}}
    study(tmp_path / "study", axes, FOLDER | {"data.path": tmp_path / "new"})
    scratch, tuned = (files.read_json(task.output()) for task in study.tasks[:2])
    assert scratch["protocol"]["real_digest"] == tuned["protocol"]["real_digest"]
    assert (scratch["rollout"]["left_out"], scratch["rollout"]["other_data"]) == (80, False)


@pytest.mark.slow
def test_a_study_of_episodes_scores_models_with_and_without_actions_on_the_same_clips(
    study, tmp_path
):
    changes = {"data": nine.written(nine.dreamer_v2, tmp_path / "data"), "rollout.horizon": 2}
    for launched in (2, 0):
        study(tmp_path / "study", {"model.actions": (False, True)}, changes)
        assert study.launched == launched
    scored = [task for task in study.tasks if task.result == "scores"]
    assert len({task.inputs.windows for task in scored}) == 1
    assert ["control" in files.read_json(t.workdir.metrics_file) for t in scored] == [False, True]


def test_a_worker_refuses_clips_that_changed_after_the_study_read_them(tmp_path):
    write_clips(tmp_path / "clips", train=[0], test=[1])
    clips = FOLDER | {"data.path": tmp_path / "clips"}
    config = settings.replace(BASE, clips)
    cells, root = grid.expand(config, StudyConfig()), tmp_path / "study"
    task, _ = tasks_of(cells, root, inputs.resolve(cells, root)[0])
    write_clips(tmp_path / "clips", train=[2])
    with pytest.raises(CctError, match="changed since the study began"):
        pipeline.run(config, task.workdir.root, ["train"], task.comparison)


def test_a_report_leaves_out_cells_that_were_made_from_earlier_clips(tmp_path):
    _, (earlier, later, _) = simulate(tmp_path, make_base(), {"scheme": ("df", "full")}, planted)
    assert not on_other_inputs([earlier, later])
    scores = records.read(earlier.output(), "scores")
    records.write(earlier.output(), scores | {"rollout": scores["rollout"] | {"source": "other"}})
    os.utime(earlier.record_file, (0, 0))
    assert on_other_inputs([earlier, later]) == {earlier}


@pytest.mark.parametrize("delay", [60, -60])
def test_an_old_run_started_from_what_its_source_had_saved_by_then(tmp_path, delay):
    source = Workdir(STORED / "v1/runs/dit")
    run = Workdir(shutil.copytree(source.root, tmp_path / "run"))
    saved = settings.merge(files.read_json(run.config_file), {"train.init_from": str(source.root)})
    files.write_json(run.config_file, saved)
    orbax = files.read_json(source.checkpoints / "10/params/_CHECKPOINT_METADATA")
    began = orbax["commit_timestamp_nsecs"] // 10**9 + delay
    files.write_text(run.tensorboard / f"events.out.tfevents.{began}.host", "")
    checksum = next(source.checkpoint_records())["checksums"]["params"]
    assert origin_of(run, run.load_config()) == (checksum if delay > 0 else lineage.UNKNOWN)


@pytest.mark.slow
def test_every_interval_is_over_the_recordings_that_the_clips_share(study, tmp_path, monkeypatch):
    root, folder = tmp_path / "study", tmp_path / "clips"
    sources = write_clips(folder, train=[0], test=[1, 2, 3])
    data = FOLDER | {"data.path": folder, "rollout.num_clips": 9, "eval.resamples": 4000}
    with monkeypatch.context() as earlier:  # as a release that knew no recordings left it
        earlier.setattr(windows, "recordings_of", lambda *given: list(range(given[2])))
        study(root, {}, data)
    for task in study.tasks:
        record = task.record()
        records.write(task.record_file, {k: v for k, v in record.items() if k != "by_recording"})
    study(root, {}, data)

    scored, probed = (records.read(task.output(), task.result) for task in study.tasks)
    real = [np.load(path) for path in sorted(root.glob("runs/*/rollouts/*/real/*.npy"))]
    origins = np.array(
        [
            next(seed for seed, video in sources.items() if (video == clip[0]).all((1, 2, 3)).any())
            for clip in real
        ]
    )
    results = StudyScores(study.tasks)
    (features,) = results.features.values()
    each = features.metrics["psnr"]["generated"][1, features.frames]
    assert np.bincount(origins).tolist() == [0, 3, 3, 3]
    low, high = stats.ttest_1samp(
        [each[origins == s].mean() for s in (1, 2, 3)], 0
    ).confidence_interval()
    found = results.mean(next(iter(results.arms)), "psnr", None)
    for width in (np.ptp(scored["psnr"]["interval"]), found.high - found.low):
        assert width == pytest.approx(high - low, rel=0.05)
    assert probed["context_test"]["recordings"] == 3
    assert (study(root, {}, data), study.launched)[1] == 0
