"""Parts as a lab would write them, sound and faulty. Configs name them by import path."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from cct_jax.diffusion.solvers import ddim
from cct_jax.models.attention import attend_with_cache
from cct_jax.training.objective import PaperObjective


class FirstFrame(nn.Module):
    """Frame-causal. From pure noise, where x0 is -v, it repeats its window's first frame."""

    frame_causal = True

    @nn.compact
    def __call__(self, x, levels, conditioning, timeline):
        return -self.param("gain", nn.initializers.ones, ()) * jnp.broadcast_to(x[:, :1], x.shape)


class Attending(nn.Module):
    """Its parameters have the frames' size, and names that optax and Orbax use themselves."""

    fault: str = ""
    frame_causal = supports_cache = True

    @nn.compact
    def __call__(self, x, levels, conditioning, timeline):
        h = x + self.param("count", nn.initializers.zeros, x.shape[2:])
        h += levels[..., None, None, None] / 1000
        if conditioning.actions is not None and self.fault != "ignores actions":
            h += nn.Dense(1, name="a.b/0")(conditioning.action_vector)[:, :, None, None]
        tokens = nn.Dense(12, name="mu")(h).reshape(*x.shape[:2], -1, 12)
        mixed = attend_with_cache(self, tokens, 1, timeline.bias)
        v = nn.Dense(3, kernel_init=nn.initializers.zeros, name="0")(mixed).reshape(x.shape)
        return FAULTS.get(self.fault, lambda v, *_: v)(v, x, levels)


FAULTS = {
    "shape": lambda v, x, levels: v[..., :1],
    "dtype": lambda v, x, levels: v.astype(int),
    "needs float32": lambda v, x, levels: jax.lax.add(v, x),
    "batch_stats": lambda v, x, levels: nn.BatchNorm(use_running_average=False)(v),
    "dropout": lambda v, x, levels: nn.Dropout(0.1, deterministic=False)(v),
    "mixes clips": lambda v, x, levels: v + x.mean(0),
    "leaks": lambda v, x, levels: v + 1e-4 * levels[:, -1:, None, None, None],
    "own mixing": lambda v, x, levels: v + jnp.cumsum(x, axis=1),
}


class BlindToPadding(nn.Module):
    supports_cache = True

    @nn.compact
    def __call__(self, x, levels, conditioning, timeline):
        return nn.Dense(3)(x + x.mean(1, keepdims=True))


@dataclass(frozen=True)
class LogitNormal(PaperObjective):
    mean: float = 0.0

    def draw_levels(self, process, key, frames):
        return process.level_at(jax.nn.sigmoid(self.mean + jax.random.normal(key, (frames,))))


class PastTheTop(PaperObjective):
    def draw_levels(self, process, key, frames):
        return jax.random.randint(key, (frames,), 1, process.levels + 1)


@dataclass(frozen=True)
class Reconstruction:
    """It reads none of the scheme, and logs the mean of one draw for each clip."""

    fault: str = ""

    def loss(self, model, params, batch, key):
        draws = jax.vmap(jax.random.uniform)(key)
        if self.fault == "one key":
            draws = jax.random.uniform(key[0], key.shape)
        levels = jnp.zeros(batch.video.shape[:2], int)
        v = model.denoise(params, batch.video, levels, batch.conditioning)
        losses = draws * jnp.square(v - batch.video).mean((1, 2, 3, 4))
        extras = {"loss" if self.fault == "name" else "draw": draws.mean()}
        faulty = {"vector": (losses, {}), "sum": (losses.sum(), {}), "bare": losses.mean()}
        return faulty.get(self.fault, (losses.mean(), extras))


@dataclass(frozen=True)
class Ancestral:
    """DDIM at eta 1, whatever `rollout.eta` is."""

    fault: str = ""

    def __call__(self, previous, current, following, eta):
        update = ddim(previous, current, following, eta=1.0)
        changes = {
            "shape": {"noise": 0.0},
            "infinite": {"x": np.where(following == 1, np.inf, update.x)},
            "first step": {"previous_x0": update.x0},
            "short": {"x0": update.x0 / 2},
        }
        return update._replace(**changes.get(self.fault, {}))
