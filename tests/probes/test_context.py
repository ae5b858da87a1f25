import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from cct_jax.diffusion.config import DiffusionConfig
from cct_jax.diffusion.process import Process
from cct_jax.metrics.recordings import Recordings
from cct_jax.probes import context
from tests.helpers import formula_model

PROCESS, LEVEL = Process(DiffusionConfig()), 600


def extrapolate(x, levels, conditioning):
    """Takes the target to continue the last two frames' trend, if it may see both."""
    frames = x / PROCESS.alpha_bar[14] ** 0.5
    guess = 2 * frames[:, 1:2] - frames[:, :1] if x.shape[1] == 3 else 0
    if conditioning.valid is not None:
        guess = jnp.where(conditioning.valid[0], guess, 0)
    signal, noise = PROCESS.scales(levels)
    return (signal * x - guess) / noise


@pytest.mark.parametrize("masked", [True, False])
def test_losses_match_a_closed_form(masked):
    """A backbone that would not honour a mask is shown the shorter windows themselves."""
    starts = np.array([10, 50, 120])
    ramps = starts[:, None] + 20 * np.arange(3)
    clips = np.broadcast_to(ramps[..., None, None, None], (3, 3, 2, 2, 3)).astype(np.uint8)
    others, actions = np.roll(clips, 1, axis=0), np.zeros((3, 3, 1), int)
    true, shuffled, other = context.context_losses(
        formula_model(extrapolate, supports_cache=masked),
        {},
        LEVEL,
        clips,
        others,
        actions,
        range(3),
    )

    def loss(error_in_pixels):
        return (error_in_pixels / 127.5) ** 2 / (1 - PROCESS.alpha_bar[LEVEL])

    np.testing.assert_allclose(true[0], loss(ramps[:, -1] - 127.5), rtol=1e-4)
    np.testing.assert_allclose(true[2], 0, atol=1e-9)
    np.testing.assert_allclose(shuffled[2], loss(60), rtol=1e-4)
    np.testing.assert_allclose(other[2], loss(starts - np.roll(starts, 1)), rtol=1e-4)


def test_gaps_are_paired_t_intervals():
    losses = np.random.default_rng(0).random((3, 3, 12))
    gap = context.summarise(losses, 3, LEVEL, Recordings.one_each(losses.shape[-1]))["gap_to_true"][
        "other_clip"
    ][1]
    expected = stats.ttest_rel(losses[2, 1], losses[0, 1]).confidence_interval()
    assert gap["interval"] == pytest.approx(list(expected))


@pytest.mark.parametrize("window, lengths", [(2, [0, 1]), (5, [0, 1, 2, 4]), (8, [0, 1, 2, 4, 7])])
def test_lengths(window, lengths):
    assert context.context_lengths(window) == lengths
