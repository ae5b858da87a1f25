"""The denoiser of a chunk given its history, with guidance on the history and on actions."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from cct_jax.diffusion.config import RolloutConfig
from cct_jax.diffusion.schedule import CLEAN, Denoise, Levels, Schedule, Video

Actions = Int[Array, "batch window skip"] | None
Valid = Bool[Array, " window"] | None
# (history, its levels, actions, valid) -> the denoiser of the frames after that history
Condition = Callable[[Video, Levels, Actions, Valid], Denoise]


def recomputing(denoise: Callable[[Video, Levels, Actions, Valid], Video]) -> Condition:
    """Conditions any denoiser, by showing it the whole window at every step."""

    def condition(
        history: Video, history_levels: Levels, actions: Actions, valid: Valid
    ) -> Denoise:
        def denoise_chunk(x: Video, levels: Levels) -> Video:
            window = jnp.concatenate([history, x], axis=1)
            window_levels = jnp.concatenate([history_levels, levels], axis=1)
            return denoise(window, window_levels, actions, valid)[:, history.shape[1] :]

        return denoise_chunk

    return condition


def calls_per_step(config: RolloutConfig) -> int:
    return 1 + (config.history_guidance != 1) + (config.action_guidance != 1)


def guided(
    condition: Condition,
    schedule: Schedule,
    config: RolloutConfig,
    history: Video,
    history_noise: Video,
    actions: Actions,
    valid: Valid,
) -> Denoise:
    """Each scale other than 1 pushes v away from the prediction made without that input.

    History is hidden as in Song et al. (2025): replaced by noise at the top level.
    """
    shown = schedule.stabilize(history, jnp.full(history.shape[:2], CLEAN))
    informed = condition(*shown, actions, valid)
    blinded = []
    if config.history_guidance != 1:
        top = jnp.full(history.shape[:2], schedule.levels - 1)
        blinded.append((config.history_guidance, condition(history_noise, top, actions, valid)))
    if config.action_guidance != 1:
        blinded.append((config.action_guidance, condition(*shown, None, valid)))

    def denoise(x: Video, levels: Levels) -> Video:
        v = informed(x, levels)
        return sum(((scale - 1) * (v - blind(x, levels)) for scale, blind in blinded), start=v)

    return denoise
