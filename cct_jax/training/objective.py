"""What training minimises. The paper's is Diffusion Forcing's loss, with two changes as flags."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key

from cct_jax.core.model import Model
from cct_jax.diffusion.process import Process
from cct_jax.specs import Conditioning, Levels, Params, Video

SNR_CLIP = 5.0
SNR_DECAY = 0.96  # for each frame of the source

Scalar = Float[Array, ""]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Scheme:
    """The settings that every objective is offered. One that it never reads cannot be set."""

    context: int  # the number of frames in the prefix
    weighting: str = "none"
    frame_skip: int = 1
    clean_prefix: bool = False
    mask_prefix_loss: bool = False

    def with_flags(self, clean_prefix: bool, mask_prefix_loss: bool) -> "Scheme":
        return replace(self, clean_prefix=clean_prefix, mask_prefix_loss=mask_prefix_loss)


class TrainBatch(NamedTuple):
    video: Video
    conditioning: Conditioning
    scheme: Scheme  # static


@runtime_checkable
class Objective(Hashable, Protocol):
    """A frozen dataclass of options with this method."""

    def loss(
        self, model: Model, params: Params, batch: TrainBatch, key: Key[Array, " batch"]
    ) -> tuple[Scalar, dict[str, Scalar]]:
        """The mean over the clips of each one's own loss, and any other means to log.

        `batch` is one device's share of one part of a step. So `key` has a key for each clip, which
        follows from the clip's row in the whole step: draw with `jax.vmap` over it, and the result
        is the same for any devices and any `train.accumulation`.
        """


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
class PaperObjective:
    """A subclass that replaces `draw_levels` keeps the scheme's flags and weighting."""

    def draw_levels(
        self, process: Process, key: Key[Array, ""], frames: int
    ) -> Int[Array, " time"]:
        """The noise level of each frame of one clip."""
        return jax.random.randint(key, (frames,), 0, process.levels)

    def loss(
        self, model: Model, params: Params, batch: TrainBatch, key: Key[Array, " batch"]
    ) -> tuple[Scalar, dict[str, Scalar]]:
        def draw(key: Array) -> tuple[Array, Array]:
            level_key, noise_key = jax.random.split(key)
            levels = self.draw_levels(model.process, level_key, batch.video.shape[1])
            return levels, model.process.draw_noise(noise_key, batch.video.shape[1:])

        return self.loss_at(model, params, batch, *jax.vmap(draw)(key)), {}

    def loss_at(
        self, model: Model, params: Params, batch: TrainBatch, levels: Levels, noise: Video
    ) -> Scalar:
        """The loss at given levels and noise, which are the same under every scheme."""
        process, (video, conditioning, scheme) = model.process, batch
        if scheme.clean_prefix:
            levels = jnp.asarray(levels).at[:, : scheme.context].set(process.context_level)
        v = model.denoise(params, process.add_noise(video, levels, noise), levels, conditioning)
        errors = jnp.square(v - process.target(video, levels, noise)).mean((2, 3, 4))
        if scheme.weighting == "fused_snr":
            errors *= fused_snr_weights(process.snr(levels), scheme.frame_skip)
        return errors[:, scheme.context if scheme.mask_prefix_loss else 0 :].mean()
