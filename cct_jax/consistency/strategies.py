"""The four generation strategies and their controls, as settings of one simulated denoiser.

Every field of `Strategy` and `Stepping` is traced, so one compiled program serves them all.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from cct_jax.consistency.config import ConsistencyConfig
from cct_jax.consistency.scenes import Scene

CALIBRATED_STEPS = 10
RENOISE_LEVEL = 0.3

Vector = Float[Array, " dim"]
Frames = Float[Array, "time dim"]


class Strategy(NamedTuple):
    temporal_weight: float = 0.0
    recency: float = 0.0  # taken off an earlier frame's logit for each frame of age
    refines: bool = False
    refine_weight: float = 0.5
    signal: float = 1.0  # scales the reference and the targets that the denoiser sees
    window: float = math.inf  # how many earlier frames the first pass attends to


STRATEGIES = {
    "spatial": Strategy(),
    "temporal": Strategy(0.4),
    "bias": Strategy(0.45, recency=0.3),
    "full": Strategy(0.5, recency=0.3, refines=True),
}
CONTROLS = {
    "no_signal": STRATEGIES["temporal"]._replace(signal=0.0),
    "one_frame": STRATEGIES["temporal"]._replace(window=1.0),
    "blind_refinement": STRATEGIES["full"]._replace(refine_weight=0.0),
}


class Stepping(NamedTuple):
    steps: int
    step_size: float
    step_noise: float
    refine_passes: int
    refine_steps: int
    refine_decay: float

    @classmethod
    def of(cls, config: ConsistencyConfig, steps: int) -> "Stepping":
        """Rescales the step so that the total pull and noise do not depend on `steps`."""
        stride = CALIBRATED_STEPS / steps
        return cls(
            steps=steps,
            step_size=1 - (1 - config.step_size) ** stride,
            step_noise=config.step_noise * math.sqrt(stride),
            refine_passes=config.refine_passes,
            refine_steps=max(1, round(RENOISE_LEVEL * steps)),
            refine_decay=config.refine_decay,
        )


def attend(query: Vector, keys: Frames, bias: Float[Array, " time"] | float = 0.0) -> Vector:
    """Scaled dot-product attention whose values are its keys."""
    logits = (keys * query).sum(-1) / math.sqrt(query.size) + bias
    return jnp.matmul(jax.nn.softmax(logits), keys, precision="highest")


def generate(key: PRNGKeyArray, scene: Scene, strategy: Strategy, stepping: Stepping) -> Frames:
    """Pass 0 makes each frame from noise and earlier frames; later passes refine it in place."""
    length, dim = scene.targets.shape

    def visit(index: Array, frames: Frames) -> Frames:
        refining, now = index >= length, index % length
        age = now - jnp.arange(length)
        # The first frame has no past: it attends to its own empty slot, with no weight.
        earlier = ((age > 0) & (age <= strategy.window)) | ((now == 0) & (age == 0))
        visible = jnp.where(refining, age != 0, earlier)
        decay = jnp.where(refining, stepping.refine_decay, strategy.recency)
        bias = jnp.where(visible, -decay * jnp.abs(age), -jnp.inf)
        weight = jnp.where(refining, strategy.refine_weight, strategy.temporal_weight * (now > 0))
        level = jnp.where(refining, RENOISE_LEVEL, 1.0)
        steps = jnp.where(refining, stepping.refine_steps, stepping.steps)
        anchors = strategy.signal * jnp.stack([scene.reference, scene.targets[now]])

        def noise(draw: Array | int) -> Vector:
            return jax.random.normal(jax.random.fold_in(frame_key, draw), (dim,))

        def denoise(step: Array, x: Vector) -> Vector:
            goal = (1 - weight) * attend(x, anchors) + weight * attend(x, frames, bias)
            spread = stepping.step_noise * jnp.sqrt(level * (1 - step / steps))
            return x + stepping.step_size * (goal - x) + spread * noise(step + 1)

        frame_key = jax.random.fold_in(key, index)
        frame = jax.lax.fori_loop(0, steps, denoise, frames[now] + level * noise(0))
        return frames.at[now].set(frame)

    passes = 1 + strategy.refines * stepping.refine_passes
    return jax.lax.fori_loop(0, passes * length, visit, jnp.zeros((length, dim)))
