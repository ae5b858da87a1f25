"""The paper's configs, cut down to suit a CPU, on real video."""

import json

import numpy as np
import pytest

from tests.data.helpers import npz_bytes, serve, tar_parts
from tests.helpers import read_log
from tests.runs.helpers import cct

SHORT = (
    "train.batch_size=2 train.warmup_steps=5 train.steps=30 data.window=4 data.context=2 "
    "rollout.num_clips=2 rollout.horizon=3 rollout.steps=3"
)
NARROW = "data.resolution=16 model.dit.depth=1 model.dit.width=64 train.learning_rate=3e-3"


def run_and_check(config, workdir, changes):
    flags = [f"--config.{change}" for change in f"{SHORT} {changes}".split()]
    cct(f"--config={config}", f"--workdir={workdir}", *flags)
    losses = [line["loss"] for line in read_log(workdir)]
    assert np.mean(losses[-10:]) < np.mean(losses[:10])
    assert len(list(workdir.glob("rollouts/*/generated/*.npy"))) == 2
    scores = json.loads((workdir / "metrics.json").read_text())
    assert scores["psnr"]["value"] > 0
    assert scores["fvd"]["value"] is None and "frames" in scores["fvd"]["reason"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("backbone", ["dit", "unet"])
def test_full_size_models_on_dmlab_windows(samples, tmp_path, backbone):
    data = f"data.name=folder data.path={samples / 'dmlab_windows'} data.frame_skip=1"
    run_and_check(f"dmlab_{backbone}_full", tmp_path, data)


@pytest.mark.slow
def test_one_recording_alone_in_a_folder(samples, tmp_path):
    (tmp_path / "videos").mkdir()
    (tmp_path / "videos" / "bunny.mp4").symlink_to(samples / "bigbuckbunny.mp4")
    data = f"data.name=folder data.path={tmp_path / 'videos'}"
    run_and_check("dmlab_dit_full", tmp_path / "run", f"{NARROW} {data}")


@pytest.mark.slow
def test_dmlab_from_a_served_tar(samples, tmp_path):
    episode = np.load(samples / "dmlab_episode.npz")
    members = {
        f"dmlab/{split}/0/0.npz": npz_bytes(**{key: episode[key][half] for key in episode})
        for split, half in {"train": slice(150), "test": slice(150, None)}.items()
    }
    with serve(tar_parts("dmlab", members)) as server:
        run_and_check("dmlab_dit_full", tmp_path, f"{NARROW} data.path={server.url}")
