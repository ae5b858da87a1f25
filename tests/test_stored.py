"""What earlier releases wrote must open whole. Nothing in tests/stored is ever regenerated."""

import shutil

import jax
import numpy as np
import pytest

import cct_jax
from cct_jax import files, pipeline, settings
from cct_jax.data.store import Store, StoredClips
from cct_jax.metrics.protocol import load_features
from tests.data.helpers import labelled, whole_clips
from tests.helpers import REPOSITORY, read_log

STORED = REPOSITORY / "tests" / "stored"


def clips(folder):
    return [np.load(path) for path in sorted(folder.glob("generated/*.npy"))]


@pytest.mark.parametrize("source", sorted(STORED.glob("*/runs/*")), ids=lambda path: path.name)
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
