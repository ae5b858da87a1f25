"""The same numbers as the PyTorch reference."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from cct_jax.config import SCHEMES
from cct_jax.diffusion.config import DiffusionConfig, RolloutConfig
from cct_jax.diffusion.guidance import recomputing
from cct_jax.diffusion.objective import Objective, fused_snr_weights
from cct_jax.diffusion.protocols import PROTOCOLS
from cct_jax.diffusion.rollout import Rollout, clip_keys
from cct_jax.diffusion.schedule import Schedule
from cct_jax.diffusion.window import WindowSampler
from tests.helpers import reference_cases, reference_model

SCHEDULE = Schedule(DiffusionConfig())
CASES = reference_cases()
both_norms = pytest.mark.parametrize("norm", ["temporal", "frame"])


@functools.cache
def compiled(norm):
    network, params = reference_model(norm)
    return jax.jit(network.denoise), params


def test_schedule():
    chex.assert_trees_all_close(SCHEDULE.alpha_bar[:-1], CASES["alpha_bar"], rtol=1e-6)


def test_fused_snr_weights():
    weights = fused_snr_weights(SCHEDULE.snr(CASES["levels"]), frame_skip=2)
    chex.assert_trees_all_close(weights, CASES["fused_snr_weights"], rtol=1e-4)


@both_norms
def test_output(norm):
    denoise, params = compiled(norm)
    output = denoise(params, CASES["video"], CASES["levels"])
    chex.assert_trees_all_close(output, CASES[f"{norm}.output"], atol=1e-5)


@both_norms
@pytest.mark.parametrize("scheme", SCHEMES)
def test_losses_and_gradient_norm(norm, scheme):
    denoise, params = compiled(norm)
    inputs = [jnp.asarray(CASES[name]) for name in ("video", "levels", "noise")]

    def loss(params, weighting):
        objective = Objective(SCHEDULE, 2, weighting, frame_skip=2)
        flags = SCHEMES[scheme].values()
        return objective.loss(functools.partial(denoise, params), *inputs, *flags)

    value, grads = jax.value_and_grad(loss)(params, "none")
    ours = {
        "loss": value,
        "grad_norm": jax.jit(optax.tree.norm)(grads),
        "fused_snr_loss": loss(params, "fused_snr"),
    }
    theirs = {name: CASES[f"{norm}.{scheme}.{name}"] for name in ours}
    chex.assert_trees_all_close(ours, theirs, rtol=1e-4)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("norm, cached", [("temporal", False), ("frame", False), ("frame", True)])
def test_rollout(norm, cached, protocol):
    network, params = reference_model(norm)
    layout = PROTOCOLS[protocol](6, 2)
    window = WindowSampler(SCHEDULE, RolloutConfig(protocol, steps=4), layout)

    @jax.jit
    def generate(params, history, keys, made, actions, valid):
        condition = recomputing(functools.partial(network.denoise, params))
        if cached:
            condition = functools.partial(network.prefill, params)
        start = jax.lax.dynamic_slice_in_dim(CASES["rollout_noise"], made, layout.chunk, axis=1)
        return window(condition, history, keys, made, actions, valid, start)

    context, keys = jnp.asarray(CASES["video"][:, :2]), clip_keys(0, np.arange(2))
    rollout = Rollout(functools.partial(generate, params), layout, context, keys)
    frames = np.concatenate([rollout.advance() for _ in range(8 // layout.chunk)], axis=1)
    chex.assert_trees_all_close(frames, CASES[f"{norm}.rollout_{protocol}"], atol=1e-4, rtol=0)
