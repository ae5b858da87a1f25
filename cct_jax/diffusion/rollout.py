"""Slides the window, to any horizon, with shapes that need not change."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Key

from cct_jax.diffusion.guidance import Actions, Valid
from cct_jax.diffusion.protocols import Layout
from cct_jax.diffusion.schedule import Video

# A WindowSampler with its model bound: (history, keys, first frame, actions, valid) -> chunk
Generate = Callable[[Video, Array, Array, Actions, Valid], Video]


@jax.jit
def clip_keys(seed: int, clips: Int[np.ndarray, " batch"]) -> Key[Array, " batch"]:
    """A clip's noise depends on the seed and its own index, and not on its batch."""
    return jax.vmap(jax.random.fold_in, in_axes=(None, 0))(jax.random.key(seed), clips)


class Rollout:
    """A rollout in progress. It keeps only the frames that the next window needs.

    Too short a history is padded at the front and masked; positions in time are relative, so
    this equals a shorter window. For a model that would ignore the mask, `pads=False` gives it
    the shorter windows themselves, and each length is compiled.
    """

    def __init__(
        self,
        generate: Generate,
        layout: Layout,
        context: Video,
        keys: Key[Array, " batch"],
        context_actions: Int[Array, "batch context skip"] | None = None,
        pads: bool = True,
    ) -> None:
        self._generate, self._layout, self._keys, self._pads = generate, layout, keys, pads
        self._context, self._made = context.shape[1], 0
        self._history = self._latest(context, padding=0)
        self._actions = None if context_actions is None else self._latest(context_actions, -1)

    def advance(self, actions: Int[Array, "batch chunk skip"] | None = None) -> Video:
        """The next chunk. It takes `actions` if the rollout began with its context's."""
        history, chunk, _ = self._layout
        valid = None
        # The mask is kept once the window is full, to reuse the compiled loop.
        if self._pads and self._context < history:
            valid = jnp.asarray(np.arange(-history, chunk) >= -(self._context + self._made))
        if self._actions is not None and actions is not None:
            actions = jnp.concatenate([self._actions, actions], axis=1)
            self._actions = self._latest(actions, padding=-1)
        frames = self._generate(self._history, self._keys, jnp.int32(self._made), actions, valid)
        self._history = self._latest(jnp.concatenate([self._history, frames], axis=1), padding=0)
        self._made += chunk
        return frames

    def _latest(self, frames: Array, padding: int) -> Array:
        surplus = frames.shape[1] - self._layout.history
        if surplus >= 0 or not self._pads:
            return frames[:, max(surplus, 0) :]
        widths = [(0, 0), (-surplus, 0)] + [(0, 0)] * (frames.ndim - 2)
        return jnp.pad(frames, widths, constant_values=padding)
