"""The denoiser of a chunk given its history, with guidance on the history and on actions."""

from collections.abc import Callable

import jax.numpy as jnp

from cct_jax.diffusion.config import RolloutConfig
from cct_jax.diffusion.process import CLEAN, Process
from cct_jax.specs import Conditioning, Levels, Video

Denoise = Callable[[Video, Levels], Video]  # predicts v
DenoiserAfter = Callable[[Video, Levels, Conditioning], Denoise]  # given a history and its levels


def calls_per_step(config: RolloutConfig) -> int:
    return 1 + (config.history_guidance != 1) + (config.action_guidance != 1)


def guided(
    after: DenoiserAfter,
    process: Process,
    config: RolloutConfig,
    history: Video,
    history_noise: Video,
    conditioning: Conditioning,
) -> Denoise:
    """Each scale other than 1 pushes v away from the prediction made without that input.

    History is hidden as in Song et al. (2025): replaced by noise at the top level.
    """
    shown = process.stabilize(history, jnp.full(history.shape[:2], CLEAN))
    informed = after(*shown, conditioning)
    blinded = []
    if config.history_guidance != 1:
        top = jnp.full(history.shape[:2], process.levels - 1)
        blinded.append((config.history_guidance, after(history_noise, top, conditioning)))
    if config.action_guidance != 1:
        no_actions = Conditioning(valid=conditioning.valid)
        blinded.append((config.action_guidance, after(*shown, no_actions)))

    def denoise(x: Video, levels: Levels) -> Video:
        v = informed(x, levels)
        return sum(((scale - 1) * (v - blind(x, levels)) for scale, blind in blinded), start=v)

    return denoise
