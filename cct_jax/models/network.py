"""A backbone as a function of float32 video, with or without cached history."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from cct_jax._support.errors import require
from cct_jax.models import dispatch
from cct_jax.models.attention import CACHE, timeline
from cct_jax.models.config import PRECISIONS, ModelConfig
from cct_jax.models.dit import DiT
from cct_jax.models.unet import UNet

BACKBONES: dict[str, Callable[[ModelConfig], nn.Module]] = {"unet": UNet, "dit": DiT}
OWN_MIXING = "does not set follows_timeline, so it may mix frames in a way of its own"

Params = Any
Video = Float[Array, "batch time height width 3"]
Levels = Int[Array, "batch time"]
Actions = Int[Array, "batch time skip"]
Valid = Bool[Array, " time"]


@dataclass(frozen=True)
class Network:
    config: ModelConfig
    precision: str = "float32"
    frame_skip: int = 1  # the number of actions that lead into a frame
    recency_bias: float = 0.0  # taken from a temporal logit for each frame of distance
    plan: dispatch.Plan = dispatch.Plan()

    def __post_init__(self) -> None:
        require(
            not self.recency_bias or self.follows_timeline,
            f"rollout.recency_bias would do nothing: {self.config.backbone} {OWN_MIXING}",
        )

    @property
    def module(self) -> nn.Module:
        return BACKBONES[self.config.backbone](self.config)

    @property
    def follows_timeline(self) -> bool:
        """Whether the backbone vouches that it honours the cache, padding and the recency bias."""
        return getattr(self.module, "follows_timeline", False)

    @property
    def supports_cache(self) -> bool:
        return self.config.frame_causal and self.follows_timeline

    def init(self, key: Array) -> Params:
        """Float32 parameters, which fit any window and resolution."""
        x = jnp.zeros((1, 1, self.config.stride, self.config.stride, 3))
        inputs = self._inputs(x, jnp.zeros((1, 1), int), None, None, cached=0)
        return self.module.init(key, *inputs, mutable=["params"])["params"]

    def calls(self, batch: int, frames: int, size: int) -> list[dispatch.Nesting]:
        """The ops that `denoise` runs on whole windows."""
        x = jax.ShapeDtypeStruct((batch, frames, size, size, 3), jnp.float32)
        levels = jax.ShapeDtypeStruct((batch, frames), jnp.int32)
        return dispatch.calls_in(
            self.denoise, jax.eval_shape(self.init, jax.random.key(0)), x, levels
        )

    def cast(self, params: Params) -> Params:
        """Rounds the matrices as each call would, so that a sampling loop does it once."""
        dtype = PRECISIONS[self.precision]
        return jax.tree.map(lambda leaf: leaf.astype(dtype) if leaf.ndim > 1 else leaf, params)

    def denoise(
        self,
        params: Params,
        x: Video,
        levels: Levels,
        actions: Actions | None = None,
        valid: Valid | None = None,
    ) -> Video:
        """The predicted v. Frames that are not `valid` are padding, and influence no others."""
        return self._apply({"params": params}, x, levels, actions, valid)[0]

    def prefill(
        self,
        params: Params,
        history: Video,
        history_levels: Levels,
        actions: Actions | None = None,
        valid: Valid | None = None,
    ) -> Callable[[Video, Levels], Video]:
        """Runs `history` once, and returns the denoiser of the frames that follow it.

        `actions` and `valid` span the history and those frames.
        """
        require(
            self.config.frame_causal,
            "this model is not frame-causal: later frames change earlier ones, so no key/value "
            "cache is exact for it",
        )
        require(self.follows_timeline, f"{self.config.backbone} has no cache: it {OWN_MIXING}")
        cached = history.shape[1]
        before, after = (None, None) if actions is None else jnp.split(actions, [cached], axis=1)
        history_valid = None if valid is None else valid[:cached]
        variables = {"params": params}
        _, cache = self._apply(variables, history, history_levels, before, history_valid, fill=True)
        return lambda x, levels: self._apply(variables | cache, x, levels, after, valid, cached)[0]

    def _apply(
        self,
        variables: dict[str, Any],
        x: Video,
        levels: Levels,
        actions: Actions | None,
        valid: Valid | None,
        cached: int = 0,
        fill: bool = False,
    ) -> tuple[Video, Any]:
        inputs = self._inputs(x, levels, actions, valid, cached)
        # Accelerators round the operands of a float32 matmul unless told not to.
        matmuls = "highest" if self.precision == "float32" else "default"
        with jax.default_matmul_precision(matmuls), dispatch.following(self.plan):
            v, cache = self.module.apply(variables, *inputs, mutable=[CACHE] if fill else [])
        return v.astype(jnp.float32), cache

    def _inputs(
        self, x: Video, levels: Levels, actions: Actions | None, valid: Valid | None, cached: int
    ) -> tuple[Any, ...]:
        if not self.config.actions:
            actions = None
        elif actions is None:
            actions = jnp.full((*levels.shape, self.frame_skip), -1)
        frames = timeline(x.shape[1], cached, valid, self.config.causal, self.recency_bias)
        return x.astype(PRECISIONS[self.precision]), levels, actions, frames
