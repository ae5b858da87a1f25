"""Outside backbones, objectives and solvers work, or are named before any training."""

import chex
import jax
import numpy as np
import pytest
from scipy import special

import cct_jax
from cct_jax import pipeline, testing
from cct_jax._support.errors import InputError
from cct_jax.assembly import build_model, build_sampler
from cct_jax.diffusion.solvers import SOLVERS
from cct_jax.inference.sampling import Sampler
from tests.helpers import read_log, smoke
from tests.models import outside_parts as lab

LAB = lab.__name__
FIRST_FRAME = {"model__backbone": f"{LAB}:FirstFrame", "data__resolution": 2}


@pytest.mark.parametrize("protocol, expected", [("block", [40] * 4), ("frame", [40, 40, 200, 40])])
def test_a_backbone_that_mixes_frames_itself_sees_its_context_and_no_padding(protocol, expected):
    config = smoke(**FIRST_FRAME, rollout__steps=1, rollout__protocol=protocol)
    clip = np.broadcast_to(np.uint8([40, 200])[:, None, None, None], (1, 2, 2, 2, 3))
    chunks = Sampler(config, {"gain": np.float32(1)}, clips=1).chunks(clip, 4, 0, 0, None)
    found = np.concatenate(list(chunks), axis=1)[0].mean((1, 2, 3))
    np.testing.assert_allclose(found, expected, atol=2)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"rollout__cache": "on"}, "does not set supports_cache"),
        ({"rollout__recency_bias": 0.5}, "recency_bias would do nothing"),
        ({"model__causal": False}, "causal=False would do nothing"),
        ({"model__actions": True}, "does not use conditioning.actions"),
        ({"rollout__solver": f"{LAB}:Ancestral", "rollout__eta": 0.5}, "eta would do nothing"),
    ],
)
def test_settings_that_a_part_would_ignore_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        build_sampler(smoke(**FIRST_FRAME, **change))


def test_a_backbone_must_be_a_flax_module():
    with pytest.raises(InputError, match=r"LogitNormal.* is not a Flax module"):
        build_model(smoke(model__backbone=f"{LAB}:LogitNormal"))


def test_only_a_backbone_that_asks_for_it_has_its_weights_rounded():
    params = {"matrix": np.ones((2, 2), np.float32)}
    for backbone, dtype in (("dit", "bfloat16"), (f"{LAB}:Attending", "float32")):
        model, _ = build_sampler(smoke(model__backbone=backbone, rollout__precision="bf16"))
        assert model.cast(params)["matrix"].dtype == dtype


@pytest.mark.parametrize(
    "backbone, message",
    [
        (lab.Attending("shape"), r"Attending returns .* shaped as x"),
        (lab.Attending("dtype"), "must return floats"),
        (lab.Attending("needs float32"), r"fails on fp16 frames .*outside_parts.py, line"),
        (lab.Attending("batch_stats"), "no collection but params and cache.*batch_stats"),
        (lab.Attending("dropout"), 'no random stream.*"dropout"'),
        (lab.Attending("mixes clips"), "lets one clip move another's"),
        (lab.Attending("leaks"), "sets frame_causal, but frames from 1 on"),
        (lab.Attending("own mixing"), "cached output differs from recomputing"),
        (lab.BlindToPadding(), "not conditioning.valid move the others"),
    ],
)
def test_a_faulty_backbone_is_named(backbone, message):
    with pytest.raises(InputError, match=message):
        testing.check_backbone(backbone, resolution=2)


@pytest.mark.parametrize(
    "objective, settings, message",
    [
        (lab.Reconstruction("vector"), {}, "must be a float scalar"),
        (lab.Reconstruction("bare"), {}, "the loss and a dict"),
        (lab.Reconstruction("name"), {}, "logs 'loss'"),
        (lab.Reconstruction("sum"), {}, "would depend on the devices"),
        (lab.Reconstruction("one key"), {}, "would depend on the devices"),
        (lab.Reconstruction(), {"clean_prefix": True}, "clean_prefix=True would do nothing"),
        (lab.Reconstruction(), {"weighting": "fused_snr"}, "fused_snr would do nothing"),
        (lab.PastTheTop(), {}, "from 1 to 1000; they must lie in 0..999"),
    ],
)
def test_a_faulty_objective_is_named(objective, settings, message):
    with pytest.raises(InputError, match=message):
        testing.check_objective(objective, backbone=lab.FirstFrame(), **settings)


@pytest.mark.parametrize(
    "fault, message",
    [
        ("shape", r"weights of noise shaped \(\)"),
        ("infinite", "non-finite weights of x"),
        ("first step", "where there is none"),
        ("short", "ends at 0.5 x0"),
    ],
)
def test_a_faulty_solver_is_named(fault, message):
    with pytest.raises(InputError, match=message):
        testing.check_solver(lab.Ancestral(fault))


def test_sound_parts_pass():
    flags = {"clean_prefix": True, "mask_prefix_loss": True, "weighting": "fused_snr"}
    assert testing.check_objective(lab.LogitNormal(), backbone=lab.FirstFrame(), **flags) is None
    assert testing.check_backbone(lab.Attending(), resolution=2, actions=True) is None
    assert not any(map(testing.check_solver, [*SOLVERS.values(), lab.Ancestral()]))


def test_logit_normal_levels_have_their_quartiles():
    levels = lab.LogitNormal(1.0).draw_levels(build_model(smoke()).process, jax.random.key(0), 9999)
    expected = 1000 * special.expit(1 + special.ndtri([0.25, 0.5, 0.75]))
    np.testing.assert_allclose(np.percentile(levels, [25, 50, 75]), expected, atol=10)


def test_a_false_claim_stops_a_run_before_it_writes_anything(tmp_path):
    config = smoke(model__backbone=f"{LAB}:Attending(fault='leaks')", data__resolution=2)
    with pytest.raises(InputError, match="sets frame_causal"):
        pipeline.run(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_outside_parts_train_resume_roll_out_and_are_probed_in_bf16(tmp_path):
    chosen = {
        "model__backbone": f"{LAB}:Attending",
        "model__actions": True,
        "scheme__objective": f"{LAB}:Reconstruction",
        "rollout__solver": f"{LAB}:Ancestral",
        "train__precision": "bf16",
        "train__held_out_every": 0,
    }
    pipeline.run(smoke(**chosen, train__steps=2), tmp_path / "resumed", ["train"])
    for name in ("resumed", "whole"):
        pipeline.run(smoke(**chosen, train__steps=4), tmp_path / name, ["train"])
    pipeline.run(
        smoke(**chosen, train__steps=4, train__accumulation=2), tmp_path / "parts", ["train"]
    )
    log = read_log(tmp_path / "whole")
    assert log == read_log(tmp_path / "resumed")
    assert len({line["draw"] for line in log}) == 4
    chex.assert_trees_all_close(log, read_log(tmp_path / "parts"), rtol=1e-3)

    results = pipeline.run(
        smoke(**chosen, train__steps=4), tmp_path / "whole", ["rollout", "probe"]
    )
    assert '"verdict": "frame-causal"' in results.probe.read_text()
    # The solver's noise is added though rollout.eta is 0, just as DDIM's is at eta 1.
    context = np.load(results.rollout / "real" / "00000.npy")[:2]
    ours = cct_jax.load(tmp_path / "whole").rollout(context, 4)
    stock = cct_jax.load(tmp_path / "whole", solver="ddim", eta=1.0).rollout(context, 4)
    np.testing.assert_array_equal(ours, stock)
