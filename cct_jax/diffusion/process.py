"""The forward process. Levels run from 0 to `levels - 1`, and level -1 has no noise."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from cct_jax.diffusion.config import DiffusionConfig
from cct_jax.specs import Levels, Video

CLEAN = -1


def per_frame(values: Shaped[Array, "*frames"]) -> Shaped[Array, "*frames 1 1 1"]:
    return values[..., None, None, None]


def cosine_alpha_bar(levels: int) -> Float[np.ndarray, " levels"]:
    curve = np.cos((np.linspace(0, 1, levels + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
    return np.cumprod(1 - np.minimum(1 - curve[1:] / curve[:-1], 0.999))


@dataclass(frozen=True)
class Process:
    config: DiffusionConfig

    @property
    def levels(self) -> int:
        return self.config.levels

    @property
    def context_level(self) -> int:
        return self.config.stabilization - 1

    @functools.cached_property
    def alpha_bar(self) -> Float[np.ndarray, " {self.levels}+1"]:
        """Ends with a 1, which is what index CLEAN reads."""
        return np.append(self.config.alpha_bar or cosine_alpha_bar(self.levels), 1.0)

    def level_at(self, share: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
        """The level that lies a `share` of the way, in 0..1, from the least noise to the most."""
        return jnp.clip((share * self.levels).astype(jnp.int32), 0, self.levels - 1)

    def scales(self, levels: Levels) -> tuple[Array, Array]:
        """The weights of signal and of noise, shaped to multiply a video."""
        signal, noise = jnp.asarray(np.sqrt([self.alpha_bar, 1 - self.alpha_bar]), jnp.float32)
        return per_frame(signal[levels]), per_frame(noise[levels])

    def snr(self, levels: Levels) -> Float[Array, "batch time"]:
        noisy = self.alpha_bar[:CLEAN]
        return jnp.asarray(noisy / (1 - noisy), jnp.float32)[levels]

    def draw_noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        bound = self.config.noise_clip
        return jnp.clip(jax.random.normal(key, shape), -bound, bound)

    def add_noise(self, x0: Video, levels: Levels, noise: Video) -> Video:
        signal_scale, noise_scale = self.scales(levels)
        return signal_scale * x0 + noise_scale * noise

    def target(self, x0: Video, levels: Levels, noise: Video) -> Video:
        """What the backbone learns to predict: v."""
        signal_scale, noise_scale = self.scales(levels)
        return signal_scale * noise - noise_scale * x0

    def predict_x0(self, x: Video, levels: Levels, v: Video) -> Video:
        signal_scale, noise_scale = self.scales(levels)
        return signal_scale * x - noise_scale * v

    def stabilize(self, x: Video, levels: Levels) -> tuple[Video, Levels]:
        """What the network is shown: clean frames scaled to the context level, without noise."""
        clean = levels == CLEAN
        scale = np.float32(np.sqrt(self.alpha_bar[self.context_level]))
        shown = jnp.where(per_frame(clean), scale * x, x)
        return shown, jnp.where(clean, self.context_level, levels)
