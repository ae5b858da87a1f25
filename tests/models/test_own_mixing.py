"""A backbone that mixes frames by itself gets neither the cache nor padding."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

from cct_jax._support import settings
from cct_jax._support.errors import InputError
from cct_jax.config import RunConfig
from cct_jax.inference.sampling import Sampler
from cct_jax.models import network
from cct_jax.models.config import ModelConfig

SMALL = {
    "model.backbone": "dit",
    "model.dit.patch": 2,
    "data": {"resolution": 2, "window": 4, "context": 2},
    "train.precision": "float32",
    "rollout.steps": 1,
}


class FirstFrame(nn.Module):
    """Frame-causal. From pure noise, where x0 is -v, it repeats its window's first frame."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x, levels, actions, timeline):
        return -self.param("gain", nn.initializers.ones, ()) * jnp.broadcast_to(x[:, :1], x.shape)


@pytest.fixture
def roll_out(monkeypatch):
    monkeypatch.setitem(network.BACKBONES, "dit", FirstFrame)

    def frames_after(context, changes):
        config = settings.replace(RunConfig(), SMALL | changes)
        clip = np.broadcast_to(np.uint8(context)[:, None, None, None], (1, len(context), 2, 2, 3))
        chunks = Sampler(config, {"gain": np.float32(1)}, clips=1).chunks(clip, 4, 0, 0, None)
        return np.concatenate(list(chunks), axis=1)[0].mean((1, 2, 3))

    return frames_after


@pytest.mark.parametrize("protocol, expected", [("block", [40] * 4), ("frame", [40, 40, 200, 40])])
def test_it_sees_its_context_and_no_padding(roll_out, protocol, expected):
    found = roll_out([40, 200], {"rollout.protocol": protocol})
    np.testing.assert_allclose(found, expected, atol=2)


@pytest.mark.parametrize("change", [{"rollout.cache": "on"}, {"rollout.recency_bias": 0.5}])
def test_settings_that_it_would_ignore_are_refused(roll_out, change):
    with pytest.raises(InputError, match="follows_timeline"):
        roll_out([40, 200], change)
