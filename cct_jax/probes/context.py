"""Does a model use its context? The loss on one fixed frame, as the context changes."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from cct_jax.core.model import Model
from cct_jax.diffusion.process import CLEAN
from cct_jax.metrics.recordings import Recordings
from cct_jax.specs import Actions, Conditioning, Params, Stored, Video

CONDITIONS = ("true", "shuffled", "other_clip")
Losses = Float[np.ndarray, "conditions lengths clips"]


def context_lengths(window: int) -> list[int]:
    """0, 1, 2, 4 and so on, up to all the frames before the target."""
    return sorted({0, window - 1, *(2**i for i in range((window - 1).bit_length()))} - {window})


def context_losses(
    model: Model,
    params: Params,
    level: int,
    clips: Stored,
    other_clips: Stored,
    actions: Actions,
    indices: Iterable[int],
) -> Losses:
    """The loss on each clip's last frame.

    A clip's noise and shuffles come from its index, and are the same under every condition.
    """
    clips, other_clips = model.codec.store(clips), model.codec.store(other_clips)
    window, target = clips.shape[1], clips[:, -1:]
    conditioning = model.condition(actions, *clips.shape[:2])
    rngs = [np.random.default_rng(index) for index in indices]
    noise = np.stack([rng.standard_normal(target.shape[1:], np.float32) for rng in rngs])
    losses = []
    for length in context_lengths(window):
        first = window - 1 - length
        orders = [[*range(first), *(first + _reordered(rng, length))] for rng in rngs]
        shuffled = np.stack([clip[order] for clip, order in zip(clips, orders, strict=True)])
        # Masking the frames before `first` compiles once, but only some backbones honour a mask.
        cut, valid = (0, jnp.arange(window) >= first) if model.takes_padding else (first, None)
        shown = conditioning.frames(cut)._replace(valid=valid)
        losses.append(
            [
                _loss(model, params, context[:, cut:], target, noise, level, shown)
                for context in (clips[:, :-1], shuffled, other_clips[:, :-1])
            ]
        )
    return np.array(losses, float).swapaxes(0, 1)


def summarise(losses: Losses, window: int, level: int, origin: Recordings) -> dict[str, Any]:
    """Means over clips with 95% t intervals. Gaps to the true context are paired on clips."""
    by_condition = dict(zip(CONDITIONS, losses, strict=True))
    gaps = {name: by_condition[name] - by_condition["true"] for name in CONDITIONS[1:]}
    return {
        "clips": losses.shape[-1],
        "recordings": origin.count,
        "level": level,
        "context_frames": context_lengths(window),
        "loss": {name: list(map(origin.mean, rows)) for name, rows in by_condition.items()},
        "gap_to_true": {name: list(map(origin.mean, rows)) for name, rows in gaps.items()},
    }


def _reordered(rng: np.random.Generator, length: int) -> Int[np.ndarray, " length"]:
    """A permutation that is not the identity, where there is one."""
    order = rng.permutation(length)
    return order[::-1] if (order == np.arange(length)).all() else order


@jax.jit(static_argnums=0)
def _loss(
    model: Model,
    params: Params,
    context: Stored,
    target: Stored,
    noise: Video,
    level: Int[ArrayLike, ""],
    conditioning: Conditioning,
) -> Float[Array, " batch"]:
    process, before, x0 = (
        model.process,
        model.codec.from_stored(context),
        model.codec.from_stored(target),
    )
    levels = jnp.full((len(x0), 1), level)
    shown, shown_levels = process.stabilize(before, jnp.full(before.shape[:2], CLEAN))
    x = jnp.concatenate([shown, process.add_noise(x0, levels, noise)], axis=1)
    v = model.denoise(params, x, jnp.concatenate([shown_levels, levels], axis=1), conditioning)
    return jnp.square(v[:, -1:] - process.target(x0, levels, noise)).mean((1, 2, 3, 4))
