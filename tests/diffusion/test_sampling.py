"""The samplers against closed forms. For Gaussian data the ideal denoiser is known."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from cct_jax.diffusion.config import DiffusionConfig, RolloutConfig
from cct_jax.diffusion.guidance import guided, recomputing
from cct_jax.diffusion.plan import ladder
from cct_jax.diffusion.protocols import PROTOCOLS
from cct_jax.diffusion.rollout import Rollout, clip_keys
from cct_jax.diffusion.schedule import Schedule, to_pixels, to_signed
from cct_jax.diffusion.window import WindowSampler

SCHEDULE = Schedule(DiffusionConfig())
MEAN, STD = 0.3, 0.5


def gaussian_denoiser(x, levels, actions=None, valid=None, mean=MEAN, schedule=SCHEDULE):
    signal, noise = schedule.scales(levels)
    surprise = (x - signal * mean) / (signal**2 * STD**2 + noise**2)
    return signal * noise * surprise - noise * (mean + signal * STD**2 * surprise)


def follower(x, levels, actions=None, valid=None):
    """Exact if new frames centre on the opening frame, whose value it trusts unless it is noise."""
    opening = jnp.where(levels[:, :1, None, None, None] < 999, x[:, :1], 0)
    return gaussian_denoiser(x, levels, mean=opening)


def sampler(window=4, context=1, **options):
    config = RolloutConfig(**options)
    return WindowSampler(SCHEDULE, config, PROTOCOLS[config.protocol](window, context))


def roll(window, denoise=gaussian_denoiser, windows=1, clips=range(4), size=32, fill=0.0, **extra):
    generate = jax.jit(functools.partial(window, recomputing(denoise), **extra))
    context = jnp.full((len(clips), min(window.layout.history, 1), size, size, 3), fill)
    rollout = Rollout(generate, window.layout, context, clip_keys(0, np.array(clips)))
    return np.concatenate([rollout.advance() for _ in range(windows)], axis=1)


@pytest.mark.parametrize(
    "options",
    [
        {"eta": 0.0},
        {"eta": 0.5},
        {"eta": 1.0},
        {"eta": 1.0, "protocol": "pyramid"},
        {"solver": "dpm++", "steps": 40, "protocol": "pyramid"},
        {"refine_passes": 2},
    ],
    ids=str,
)
def test_recovers_a_gaussian(options):
    frames = roll(sampler(**{"steps": 500} | options))
    standard = (frames - MEAN) / STD
    assert abs(standard.mean()) < 0.02
    assert standard.std() == pytest.approx(1, abs=0.025)
    assert np.mean(standard**4) == pytest.approx(3, abs=0.3)


def solver_error(schedule, **options):
    """The distance from the exact solution of the probability-flow equation."""
    start, top = jax.random.normal(jax.random.key(0), (4, 3, 2, 2, 3)), schedule.alpha_bar[999]
    exact = MEAN + STD * (start - top**0.5 * MEAN) / (top * STD**2 + 1 - top) ** 0.5
    window = dataclasses.replace(sampler(**options), schedule=schedule)
    denoise = functools.partial(gaussian_denoiser, schedule=schedule)
    return np.abs(roll(window, denoise, size=2, start=start) - exact).mean()


@pytest.mark.parametrize(
    "solver, protocol, order",
    [("ddim", "block", 1), ("dpm++", "block", 2), ("dpm++", "pyramid", 2)],
)
def test_order_of_convergence(solver, protocol, order):
    # Order is defined for even steps in log SNR; the cosine schedule's last one never shrinks so.
    even = Schedule(DiffusionConfig(alpha_bar=tuple(special.expit(np.linspace(16, -16, 1000)))))
    steps = [50, 100, 200]
    errors = [solver_error(even, solver=solver, steps=n, protocol=protocol) for n in steps]
    assert -np.polyfit(np.log(steps), np.log(errors), 1)[0] == pytest.approx(order, abs=0.15)


def test_twenty_dpm_steps_beat_a_hundred_of_ddim_on_the_cosine_schedule():
    assert solver_error(SCHEDULE, solver="dpm++", steps=20) < solver_error(SCHEDULE, steps=100)


def test_ladder_is_the_truncated_linspace():
    for steps in (1, 3, 4, 7, 30, 100, 333, 1000):
        expected = np.trunc(np.linspace(-1, 999, steps + 1).round(9))
        np.testing.assert_array_equal(ladder(1000, steps), expected)


@pytest.mark.parametrize(
    "options, calls",
    [
        ({"protocol": "block"}, 500),
        ({"protocol": "frame"}, 12_800),
        ({"protocol": "pyramid"}, 635),
        ({"refine_passes": 2}, 800),
        ({"history_guidance": 2.0}, 1000),
    ],
)
def test_network_calls_at_the_papers_size(options, calls):
    assert sampler(32, 4, **options).network_calls(128) == calls


def test_reported_calls_are_the_calls_made():
    made = []

    def counting(*inputs):
        jax.debug.callback(lambda: made.append(1))
        return gaussian_denoiser(*inputs)

    window = sampler(steps=10, protocol="pyramid", refine_passes=2, history_guidance=2.0)
    roll(window, counting, windows=2, size=1)
    assert len(made) == window.network_calls(6) == 2 * 2 * (12 + 2 * 3)


def test_a_clips_noise_ignores_its_batch_and_is_never_reused():
    window = sampler(steps=5, eta=1.0, refine_passes=1)
    together = roll(window, windows=2)
    chex.assert_trees_all_close(roll(window, windows=2, clips=[2]), together[2:3], atol=1e-6)
    correlations = np.corrcoef(together.reshape(4 * 6, -1)) - np.eye(4 * 6)
    assert np.abs(correlations).max() < 0.1


def test_context_zero():
    frames = roll(sampler(context=0, steps=50), windows=2)
    assert frames.shape[1] == 8
    assert frames.mean() == pytest.approx(MEAN, abs=0.01)


@pytest.mark.parametrize("scale", [1.0, 1.5])
def test_history_guidance_scales_the_pull_of_generated_history_too(scale):
    frames = roll(sampler(steps=50, history_guidance=scale), follower, windows=2, fill=0.4)
    gain = scale * SCHEDULE.alpha_bar[14] ** 0.5
    assert frames[:, :3].mean() == pytest.approx(0.4 * gain, abs=0.01)
    assert frames[:, 3:].mean() == pytest.approx(0.4 * gain**2, abs=0.02)


def test_action_guidance_extrapolates_from_the_unconditional_prediction():
    def condition(history, levels, actions, valid):
        return lambda x, levels: x + (0 if actions is None else actions.sum())

    history, actions = jnp.zeros((1, 1, 1, 1, 3)), jnp.ones((1, 2, 1), int)
    config = RolloutConfig(action_guidance=3.0)
    denoise = guided(condition, SCHEDULE, config, history, history, actions, None)
    assert denoise(jnp.float32(10), None) == 10 + 3 * 2


def test_pixels_survive_the_round_trip():
    pixels = jnp.arange(256, dtype=jnp.uint8)
    chex.assert_trees_all_equal(to_pixels(to_signed(pixels)), pixels)
    assert to_pixels(jnp.array([-3.0, 3.0])).tolist() == [0, 255]
