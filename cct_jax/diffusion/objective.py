"""The Diffusion Forcing loss, and the two changes that make up clean-context training."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from cct_jax.diffusion.schedule import Denoise, Levels, Schedule, Video

SNR_CLIP = 5.0
SNR_DECAY = 0.96  # a source frame


def frame_errors(
    denoise: Denoise, schedule: Schedule, video: Video, levels: Levels, noise: Video
) -> Float[Array, "batch time"]:
    """The mean squared error of each frame's predicted v."""
    v = denoise(schedule.add_noise(video, levels, noise), levels)
    return jnp.square(v - schedule.velocity(video, levels, noise)).mean((2, 3, 4))


def fused_snr_weights(
    snr: Float[Array, "batch time"], frame_skip: int
) -> Float[Array, "batch time"]:
    """Min-SNR weights that count the signal in earlier frames too (Chen et al., 2024)."""
    decay, frames = SNR_DECAY**frame_skip, np.arange(snr.shape[1])
    age = frames[:, None] - frames
    # The running mean, unrolled: it starts at frame 0 and takes in 1 - decay of each later one.
    memory = np.tril(decay ** np.abs(age), -1) * np.where(frames == 0, 1, 1 - decay)
    signal = snr / SNR_CLIP
    clipped = jnp.minimum(signal, 1)
    history = (memory.astype(np.float32) * clipped[:, None]).sum(-1)
    fused_clipped, fused = (history + (1 - history) * z for z in (clipped, signal))
    return SNR_CLIP * fused_clipped / (SNR_CLIP * fused + 1)


@dataclass(frozen=True)
class Objective:
    schedule: Schedule
    context: int
    weighting: str = "none"
    frame_skip: int = 1

    def draw(self, key: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """One clip's levels and noise, which are the same under every scheme."""
        level_key, noise_key = jax.random.split(key)
        levels = jax.random.randint(level_key, shape[:1], 0, self.schedule.levels)
        return levels, self.schedule.draw_noise(noise_key, shape)

    def loss(
        self,
        denoise: Denoise,
        video: Video,
        levels: Levels,
        noise: Video,
        clean_prefix: bool,
        mask_prefix_loss: bool,
    ) -> Float[Array, ""]:
        if clean_prefix:
            levels = levels.at[:, : self.context].set(self.schedule.context_level)
        errors = frame_errors(denoise, self.schedule, video, levels, noise)
        if self.weighting == "fused_snr":
            errors *= fused_snr_weights(self.schedule.snr(levels), self.frame_skip)
        return errors[:, self.context if mask_prefix_loss else 0 :].mean()
