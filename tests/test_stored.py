"""What earlier releases wrote must open whole. Nothing in tests/stored is ever regenerated."""

import shutil

import jax
import numpy as np
import pytest

import cct_jax
from cct_jax import files, pipeline, settings
from cct_jax.config import RunConfig
from cct_jax.data.store import Store, StoredClips
from cct_jax.metrics.protocol import load_features
from cct_jax.study import grid
from cct_jax.study.config import StudyConfig
from cct_jax.study.tasks import tasks_of
from cct_jax.workdir import Workdir
from tests.data.helpers import labelled, whole_clips
from tests.helpers import REPOSITORY, read_log

STORED = REPOSITORY / "tests" / "stored"


def clips(folder):
    return [np.load(path) for path in sorted(folder.glob("generated/*.npy"))]


@pytest.mark.parametrize(
    "source", sorted(STORED.glob("*/runs/*")), ids=lambda path: f"{path.parts[-3]}-{path.name}"
)
def test_a_stored_run_loads_rolls_out_and_resumes(source, tmp_path):
    workdir = shutil.copytree(source, tmp_path / "run")
    run, scores = cct_jax.load(workdir), files.read_json(workdir / "metrics.json")
    (features,) = workdir.glob("rollouts/*/scores/*.npz")
    assert load_features(features).statistic("psnr", "whole") == pytest.approx(
        scores["psnr"]["value"]
    )
    assert (
        scores["rollout"]["name"]
        in pipeline.run(run.config, workdir, ["report"]).report.read_text()
    )

    # Under today's default too, the stored rollout is found and not made again.
    for config in (run.config, settings.replace(run.config, {"model.kernels": "auto"})):
        assert pipeline.run(config, workdir, ["evaluate"]).scores == features.with_suffix(".json")

    shutil.rmtree(workdir / "rollouts")
    again = pipeline.run(run.config, workdir, ["rollout"]).rollout
    np.testing.assert_allclose(clips(again), clips(next(source.glob("rollouts/*"))), atol=1)

    # The release that wrote the run also went on training it, and kept that log.
    expected = files.read_json(source / "continued.json")
    pipeline.run(
        settings.replace(run.config, {"train.steps": expected[-1]["step"]}), workdir, ["train"]
    )
    assert jax.tree.leaves(read_log(workdir)) == pytest.approx(jax.tree.leaves(expected), rel=1e-3)


@pytest.mark.parametrize("folder", sorted(STORED.glob("*/data")), ids=lambda path: path.parent.name)
def test_stored_data_reads_whole(folder):
    store = Store(folder)
    videos = [video for video, _ in whole_clips(StoredClips(store, store.recordings))]
    np.testing.assert_array_equal(videos, [labelled(label, 21) for label in (1, 2)])


@pytest.mark.parametrize(("stored", "now"), [(False, "off"), (True, "auto")])
def test_version_1s_kernel_flag_migrates(tmp_path, stored, now):
    values = files.read_json(STORED / "v1" / "runs" / "dit" / "config.json")
    files.write_json(
        tmp_path / "config.json", settings.merge(values, {"model.fused_kernels": stored})
    )
    assert Workdir(tmp_path).load_config().model.kernels == now


@pytest.mark.parametrize("axis", ["False,True", [False, True]])
def test_a_version_1_study_finds_its_cells(tmp_path, axis):
    """The names are those that version 1 gave the scores and the probes."""
    names = ["b7c2ec81e113", "9862f9c6cf6d", "cd72f2ecb3ab", "ffea3cd17926"]
    for name in names:
        files.write_json(tmp_path / "cells" / f"{name}.json", {"format_version": 1})
    saved = {"format_version": 1, "study": {"axes": {"model": {"fused_kernels": axis}}}}
    files.write_json(tmp_path / "config.json", saved)

    def found(study):
        return [
            task.record_file.stem for task in tasks_of(grid.expand(RunConfig(), study), tmp_path)
        ]

    assert found(settings.build(StudyConfig, Workdir(tmp_path).saved_values()["study"])) == names
    for name in names[1::2]:
        (tmp_path / "cells" / f"{name}.json").unlink()
    assert found(StudyConfig()) == names[::2]  # a study that left the flag alone
