import argparse
import json
import pickle

import chex
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import cct_jax
from cct_jax.cli import import_checkpoint as main
from cct_jax.diffusion.process import Process
from cct_jax.importer.stored_config import read_hyperparameters
from cct_jax.importer.weights import PREFIX
from cct_jax.models.config import UNetConfig
from tests.helpers import REFERENCE_WEIGHTS, read_log, reference_cases
from tests.runs.helpers import cct

CASES = reference_cases()
SIGMOID = 1 / (1 + np.exp(np.linspace(-9, 9, 1000, dtype=np.float32)))
AS_TRAINED = ["--resolution=8"] + [
    f"--config.data.{setting}" for setting in ("window=6", "context=2")
]
STORED = {"n_frames": 10, "context_frames": 2, "frame_skip": 3, "resolution": 16}


def imported(source, workdir, flags=AS_TRAINED):
    main.main([str(source), f"--workdir={workdir}", *flags])
    return cct_jax.load(workdir)


def edited(tmp_path, changes):
    tensors = load_file(REFERENCE_WEIGHTS) | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, tmp_path / "edited.safetensors")
    return tmp_path / "edited.safetensors"


def assert_reproduces_the_reference(run):
    assert run.config.model.unet == UNetConfig(16, (1, 2), 2, 8)
    output = run.denoise(CASES["video"], CASES["levels"])
    chex.assert_trees_all_close(output, CASES["temporal.output"], atol=1e-5)


def test_safetensors(tmp_path):
    assert_reproduces_the_reference(imported(REFERENCE_WEIGHTS, tmp_path))
    with pytest.raises(SystemExit, match="holds a run"):
        imported(REFERENCE_WEIGHTS, tmp_path)


def with_metadata(tmp_path, **values):
    text = {key: json.dumps(value) for key, value in values.items()}
    save_file(load_file(REFERENCE_WEIGHTS), tmp_path / "told.safetensors", text)
    return tmp_path / "told.safetensors"


def test_the_clips_shape_is_read_from_the_file_and_a_flag_overrides_it(tmp_path):
    source = with_metadata(tmp_path, cfg=STORED | {"causal": False})
    config = imported(source, tmp_path / "run", ["--config.data.context=1"]).config
    data = config.data
    assert (data.window, data.context, data.frame_skip, data.resolution) == (10, 1, 3, 16)
    assert not config.model.causal


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({}, "give --config.data.window=N --config.data.context=N"),
        (STORED | {"dataset": {"n_frames": 16}}, r"give --config.data.window=10\|16\. "),
        (STORED | {"frame_stack": 2}, "frame_stack=2"),
        (STORED | {"diffusion": {"objective": "pred_x0"}}, "objective=pred_x0"),
        (STORED | {"diffusion": {"beta_schedule": "sigmoid"}}, "beta_schedule=sigmoid"),
    ],
)
def test_what_the_file_does_not_settle_is_asked_for(tmp_path, stored, message):
    with pytest.raises(SystemExit, match=message):
        imported(with_metadata(tmp_path, cfg=stored), tmp_path / "run", [])
    assert not (tmp_path / "run").exists()


def test_a_pickled_config_is_read_with_its_references(tmp_path):
    """The objects have the attributes that OmegaConf pickles."""

    def node(value, parent=None):
        made = argparse.Namespace(_parent=parent, _metadata=None)
        if isinstance(value, dict):
            made._content = {key: node(child, made) for key, child in value.items()}
        else:
            made._val = value
        return made

    own = {"n_frames": "${dataset.n_frames}", "frame_skip": 2, "resolution": "${eval:1+1}"}
    root = node({"dataset": {"n_frames": 16}, "algorithm": own})
    stored = {"cfg": root._content["algorithm"], "args": argparse.Namespace(context_length=2)}
    (tmp_path / "last.ckpt").write_bytes(pickle.dumps({"hyper_parameters": stored}))
    assert read_hyperparameters(tmp_path / "last.ckpt")["hyper_parameters"] == {
        "cfg": {"n_frames": 16, "frame_skip": 2, "resolution": None},
        "args": {"context_length": 2},
    }


@pytest.mark.slow
def test_lightning_checkpoint_runs_no_code(tmp_path):
    torch = pytest.importorskip("torch")

    class Eager:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    state = load_file(REFERENCE_WEIGHTS) | {
        "data_mean": np.full(1, 0.5),
        "diffusion_model.snr": SIGMOID,
    }
    checkpoint = {
        "state_dict": {name: torch.from_numpy(value) for name, value in state.items()},
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(3)}}}],
        "hyper_parameters": argparse.Namespace(callback=Eager(), **STORED),
    }
    torch.save(checkpoint, tmp_path / "last.ckpt")
    run = imported(tmp_path / "last.ckpt", tmp_path / "run", [])
    assert_reproduces_the_reference(run)
    assert run.config.data.window == 10
    assert not (tmp_path / "ran").exists()


def test_stored_schedule_and_missing_attention_are_inferred(tmp_path):
    layers = ("down_blocks.0.0.2.", "down_blocks.0.0.3.", "up_blocks.1.2.", "up_blocks.1.3.")
    names = [n for n in load_file(REFERENCE_WEIGHTS) if n.removeprefix(PREFIX).startswith(layers)]
    source = edited(tmp_path, dict.fromkeys(names) | {"diffusion_model.alphas_cumprod": SIGMOID})
    config = imported(source, tmp_path / "run").config
    assert config.model.unet.levels_without_attention == (0,)
    np.testing.assert_array_equal(Process(config.diffusion).alpha_bar[:-1], SIGMOID)


@pytest.mark.parametrize(
    "name, value",
    [
        (PREFIX + "up_blocks.0.4.conv.bias", None),
        (PREFIX + "init_conv.weight", None),
        (PREFIX + "extra.weight", np.ones(2)),
        ("encoder.weight", np.ones(2)),
        (PREFIX + "out.1.bias", np.ones(4)),
        (PREFIX + "out.1.bias", np.full(3, np.nan)),
        (PREFIX + "rotary_time_pos_embedding.freqs", np.ones(4)),
        ("data_std", np.ones(1)),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, name, value):
    with pytest.raises(SystemExit, match=name):
        imported(edited(tmp_path, {name: value}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_an_import_is_rolled_out_scored_probed_and_fine_tuned(tmp_path):
    source = imported(REFERENCE_WEIGHTS, tmp_path)
    small = "data.window=3 data.context=1 rollout.steps=2 rollout.horizon=4 rollout.num_clips=2"
    flags = [f"--config.{setting}" for setting in [*small.split(), "eval.metrics=psnr"]]
    cct(f"--workdir={tmp_path}", *flags)
    assert "GroupNorm" in (tmp_path / "report.html").read_text()
    assert json.loads((tmp_path / "metrics.json").read_text())["rollout"]["unknown_data"]
    cct(f"--workdir={tmp_path}", *flags, "--mode=train", "--config.train.steps=3")
    assert len(read_log(tmp_path)) == cct_jax.load(tmp_path).step == 3
    chex.assert_trees_all_close(cct_jax.load(tmp_path).params, source.params, atol=1e-6)
