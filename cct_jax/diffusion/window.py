"""Generates one window's new frames: the loop that gets compiled."""

import enum
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Key

from cct_jax.diffusion import guidance
from cct_jax.diffusion.config import RolloutConfig
from cct_jax.diffusion.guidance import Actions, Condition, Valid
from cct_jax.diffusion.plan import Plan, make_plan
from cct_jax.diffusion.protocols import Layout
from cct_jax.diffusion.schedule import Schedule, Video, per_frame


class Stream(enum.IntEnum):
    """Independent sources of noise, so that turning one option on moves no other's noise."""

    START = 0
    HISTORY = 1
    SOLVER = 2
    REFINE = 3


@dataclass(frozen=True)
class WindowSampler:
    schedule: Schedule
    config: RolloutConfig
    layout: Layout

    @property
    def plan(self) -> Plan:
        return make_plan(self.schedule, self.config, self.layout)

    def network_calls(self, horizon: int) -> int:
        """Denoising calls for one clip, leaving out a cache's one pass over each history."""
        windows = -(-horizon // self.layout.chunk)
        return windows * len(self.plan.levels) * guidance.calls_per_step(self.config)

    def __call__(
        self,
        condition: Condition,
        history: Video,
        keys: Key[Array, " batch"],
        first_frame: Int[Array, ""],
        actions: Actions = None,
        valid: Valid = None,
        start: Video | None = None,
    ) -> Video:
        """The chunk after `history`, unclipped. `first_frame` counts the frames made before it."""
        batch, _, *frame_shape = history.shape
        chunk = self.layout.chunk

        def noise(stream: Stream, frames: int, draw: Array | int = 0) -> Video:
            def one_frame(key: Array, frame: Array) -> Array:
                for part in (int(stream), first_frame + frame, draw):
                    key = jax.random.fold_in(key, part)
                return self.schedule.draw_noise(key, tuple(frame_shape))

            one_clip = jax.vmap(one_frame, in_axes=(None, 0))
            return jax.vmap(one_clip, in_axes=(0, None))(keys, jnp.arange(frames))

        history_noise = noise(Stream.HISTORY, history.shape[1], first_frame)
        denoise = guidance.guided(
            condition, self.schedule, self.config, history, history_noise, actions, valid
        )

        def step(carry: tuple[Video, Video], row: tuple[Array, Plan]) -> tuple[tuple, None]:
            (x, previous_x0), (index, (frame_levels, update, renoise)) = carry, row
            levels = jnp.broadcast_to(frame_levels, (batch, chunk))
            if self.config.refine_passes:
                noised = self.schedule.add_noise(x, levels, noise(Stream.REFINE, chunk, index))
                x = jnp.where(renoise, noised, x)
            x0 = self.schedule.predict_x0(x, levels, denoise(*self.schedule.stabilize(x, levels)))
            weight = jax.tree.map(per_frame, update)
            x = weight.x * x + weight.x0 * x0 + weight.previous_x0 * previous_x0
            if self.config.eta:
                x += weight.noise * noise(Stream.SOLVER, chunk, index)
            return (x, x0), None

        x = noise(Stream.START, chunk) if start is None else start
        plan = self.plan
        (x, _), _ = jax.lax.scan(step, (x, jnp.zeros_like(x)), (jnp.arange(len(plan.levels)), plan))
        return x
