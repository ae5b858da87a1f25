import json
import shutil

import av
import numpy as np
import pytest
from PIL import Image

from cct_jax import pipeline, presets
from cct_jax._support import settings
from cct_jax.config import SCHEMES, RunConfig
from cct_jax.data import windows
from cct_jax.data.datasets import open_dataset
from cct_jax.metrics.protocol import missing_weights
from cct_jax.workdir import Workdir
from tests.helpers import read_log, snapshot
from tests.runs.helpers import CONFIG, cct, refusal


def clips(folder):
    return np.stack([np.load(path) for path in sorted(folder.glob("*.npy"))])


def test_a_run_leaves_what_the_docs_promise(finished):
    log = read_log(finished)
    assert [line["step"] for line in log] == list(range(1, 21))
    held_out = [line["held_out_loss"] for line in log if "held_out_loss" in line]
    assert len(held_out) == 2 and held_out[1] < held_out[0]
    assert Workdir(finished).load_config() == CONFIG
    assert list((finished / "tensorboard").glob("events.*"))

    (rollout,) = (finished / "rollouts").iterdir()
    real, generated = clips(rollout / "real"), clips(rollout / "generated")
    truth = windows.held_out_clips(open_dataset(CONFIG.data), CONFIG.data, range(4), 8).video
    np.testing.assert_array_equal(real, truth)
    np.testing.assert_array_equal(generated[:, :2], truth[:, :2])
    assert Image.open(rollout / "preview.gif").n_frames == 8
    with av.open(rollout / "preview.mp4") as video:
        assert video.streams.video[0].frames == 8

    scores = json.loads((finished / "metrics.json").read_text())
    error = np.mean((real[:, 2:] / 255 - generated[:, 2:] / 255) ** 2)
    assert scores["psnr_pooled"]["value"] == pytest.approx(-10 * np.log10(error), abs=1e-3)
    assert (scores["rollout"]["weights"], scores["rollout"]["network_calls"]) == ("ema", 12)
    assert json.loads((finished / "probe.json").read_text())["frames"]["verdict"] == "frame-causal"
    assert "<html" in (finished / "report.html").read_text()


def test_running_again_repeats_nothing(copied):
    def times():
        kept = ("checkpoints", "rollouts", "probes")
        results = [path for name in kept for path in (copied / name).rglob("*.*")]
        return {path: path.stat().st_mtime_ns for path in [*results, copied / "train_log.jsonl"]}

    before = times()
    cct(f"--workdir={copied}")
    assert times() == before


def test_a_changed_setting_gets_its_own_folder(copied):
    before = snapshot(copied / "rollouts")
    cct(f"--workdir={copied}", "--mode=evaluate", "--config.rollout.weights=live")
    cct(f"--workdir={copied}", "--mode=evaluate", "--config.rollout.checkpoint", "10")
    cct(f"--workdir={copied}", "--mode=evaluate", "--config.eval.metrics=psnr")
    assert before.items() < snapshot(copied / "rollouts").items()
    folders = list((copied / "rollouts").iterdir())
    assert len({clips(folder / "generated").tobytes() for folder in folders}) == 3
    assert len(list(copied.glob("rollouts/*/scores/*.json"))) == 4
    assert Workdir(copied).load_config() == CONFIG


def test_an_interrupted_rollout_is_finished_and_batch_size_changes_nothing(copied, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (folder,) = (copied / "rollouts").iterdir()
    whole, config = clips(folder / "generated"), settings.replace(CONFIG, {"rollout.batch_size": 1})
    shutil.rmtree(folder)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("cct_jax.pipeline.rollout.write_preview", interrupt)
        pipeline.run(config, copied, ["rollout"])
    (folder / "generated/00002.npy").write_bytes(b"")
    untouched = (folder / "generated/00000.npy").stat().st_mtime_ns
    assert pipeline.run(config, copied, ["rollout"]).rollout == folder
    np.testing.assert_allclose(clips(folder / "generated"), whole, atol=1)
    assert (folder / "generated/00000.npy").stat().st_mtime_ns == untouched


def test_rollout_from_the_users_own_video(copied, tmp_path):
    footage = np.random.default_rng(0).integers(256, size=(7, 8, 8, 3), dtype=np.uint8)
    np.save(tmp_path / "mine.npy", footage)
    config = settings.replace(CONFIG, {"rollout.video": tmp_path / "mine.npy"})
    (generated,) = clips(pipeline.run(config, copied, ["rollout"]).rollout / "generated")
    assert len(generated) == 8
    np.testing.assert_array_equal(generated[:2], footage[[0, 2]])


def test_a_config_is_probed_without_data_or_training(tmp_path):
    cct("--config=smoke", f"--workdir={tmp_path}", "--mode=probe", "--config.data.name=dmlab")
    record = json.loads((tmp_path / "probe.json").read_text())
    assert (record["weights"], record["frames"]["verdict"]) == ("random", "frame-causal")


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--config.train.step=3", "unknown config key train.step; did you mean train.steps?"),
        ("--config.seed.x=3", "unknown config key seed.x"),
        ("--config.train=3", "train is a section"),
        ("--config.train.steps=1.5", "train.steps is 1.5; it must be of type int"),
        ("--config.train.learning_rate=nan", "train.learning_rate"),
        ("--config.scheme.clean_prefix=maybe", "must be of type bool"),
        ("--config.train.steps", "needs a value"),
        ("--steps=3", "unknown argument --steps=3"),
        ("--config.data.context=4", "must be less than data.window"),
        ("--config.data.resolution=9", "needs a multiple of 2"),
        ("--config.train.batch_size=3", "does not split over 2 devices"),
        ("--config.train.accumulation=3", "use a multiple of 6"),
        ("--config.rollout.horizon=1000000", "between 1 and 16,384"),
        ("--config.data.resolution=4096", "between 1 and 1,024"),
        ("--config.rollout.checkpoint=7", "rollout.checkpoint is 7; choose from [20]"),
        ("--config.rollout.num_clips=1 --mode=evaluate", "at least 2 clips"),
        ("--config.rollout.horizon=16000 --config.data.resolution=1024", "limit of 16 GiB"),
        ("--config.rollout.steps=1001", "rollout.steps"),
        ("--config.rollout.cache=on --config.model.causal=False", "no cache is exact"),
        ("--config.rollout.weights=ema", "train.ema_decay"),
        ("--config.rollout.action_guidance=2", "model.actions=True"),
        ("--config.rollout.video=nowhere.mp4", "nowhere.mp4"),
        ("--config.eval.metrics=fdv", "fdv"),
        ("--config.train.init_from=nowhere", "not a workdir"),
        ("--config=nowhere.py", "neither a file nor a shipped config"),
        ("--mode=rollout", "has no checkpoint"),
        ("--mode=report", "not a workdir"),
        ("--mode=study", "does not apply to a run config"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(tmp_path, flags, message):
    assert message in refusal("--config=smoke", f"--workdir={tmp_path / 'run'}", *flags.split())
    assert not list(tmp_path.iterdir())


def test_a_workdir_of_another_config_is_refused_untouched(copied):
    before = snapshot(copied)
    message = refusal(f"--workdir={copied}", "--config.seed=1", "--config.scheme.clean_prefix=true")
    assert "seed is 0 there and 1 here; scheme.clean_prefix is False there and True here" in message
    assert snapshot(copied) == before


def test_a_newer_format_is_refused(copied):
    values = json.loads((copied / "config.json").read_text())
    (copied / "config.json").write_text(json.dumps(values | {"format_version": 99}))
    assert "format version 99" in refusal(f"--workdir={copied}")


@pytest.mark.parametrize("dataset", ["dmlab", "minecraft"])
@pytest.mark.parametrize("backbone", ["unet", "dit"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_paper_configs_hold_the_papers_settings(dataset, backbone, scheme):
    config = settings.build(RunConfig, presets.read_config(f"{dataset}_{backbone}_{scheme}"))
    assert (config.data.name, config.model.backbone) == (dataset, backbone)
    assert config.scheme.clean_prefix == (scheme in ("clean_only", "full"))
    assert config.scheme.mask_prefix_loss == (scheme in ("mask_only", "full"))
    table_2 = {
        "train.learning_rate": 8e-5, "train.warmup_steps": 10_000, "train.weight_decay": 2e-3,
        "train.batch_size": 8, "train.steps": 100_000, "train.clip_norm": 1, "train.ema_decay": 0,
        "data.window": 32, "data.context": 4, "data.resolution": 64, "data.frame_skip": 2,
        "rollout.protocol": "block", "rollout.solver": "ddim", "rollout.steps": 100,
        "rollout.eta": 0, "rollout.horizon": 128, "rollout.num_clips": 128,
    }  # fmt: skip
    assert table_2.items() <= settings.flatten(settings.as_dict(config)).items()


@pytest.mark.parametrize("name", ["smoke", "quickstart", "videos"])
def test_starter_configs_download_nothing(name):
    config = settings.build(RunConfig, presets.read_config(name))
    assert config.data.name in ("maze", "folder")
    assert missing_weights(config.eval) == {}
