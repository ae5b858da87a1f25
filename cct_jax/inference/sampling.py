"""Joins a network to the diffusion sampler, compiled once and spread over this host's devices."""

import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Int, UInt8

from cct_jax import runtime
from cct_jax._support.errors import CctError, require
from cct_jax.config import RunConfig
from cct_jax.data.actions import UNKNOWN
from cct_jax.diffusion.guidance import Actions, Valid, recomputing
from cct_jax.diffusion.protocols import PROTOCOLS
from cct_jax.diffusion.rollout import Rollout, clip_keys
from cct_jax.diffusion.schedule import Schedule, Video, to_pixels, to_signed
from cct_jax.diffusion.window import WindowSampler
from cct_jax.inference import kernel_choice
from cct_jax.models import dispatch
from cct_jax.models.network import Network, Params
from cct_jax.workdir import Workdir

Pixels = UInt8[np.ndarray, "batch time height width 3"]
ActionIds = Int[np.ndarray, "batch time skip"]

MEMORY_ADVICE = "lower rollout.batch_size, which keeps each clip's noise"
MAX_HOST_BYTES = 16 * 2**30
FEW_FRAMES = 4  # a history is short if its chunk is this many times as long


def require_frames_fit(config: RunConfig, clips: int, advice: str) -> None:
    horizon, size = config.rollout.horizon, config.data.resolution
    require(
        clips * horizon * size**2 * 3 <= MAX_HOST_BYTES,
        f"{clips:,} clips of {horizon:,} frames of {size}x{size} are past the limit of "
        f"{MAX_HOST_BYTES // 2**30} GiB in memory at once; {advice}",
    )


@dataclass(frozen=True)
class ChunkGenerator:
    """Everything that the compiled denoising loop depends on."""

    network: Network
    window: WindowSampler
    cached: bool

    def __call__(
        self,
        params: Params,
        history: Video,
        keys: Array,
        first_frame: Array,
        actions: Actions,
        valid: Valid,
    ) -> Video:
        params = self.network.cast(params)
        condition = recomputing(functools.partial(self.network.denoise, params))
        if self.cached:
            condition = functools.partial(self.network.prefill, params)
        return self.window(condition, history, keys, first_frame, actions, valid)

    def calls(self, clips: int, size: int, padded: bool) -> list[dispatch.Nesting]:
        """The ops that one device runs."""
        history, chunk, _ = self.window.layout
        return dispatch.calls_in(
            self,
            jax.eval_shape(self.network.init, jax.random.key(0)),
            jax.ShapeDtypeStruct((clips, history, size, size, 3), np.float32),
            jax.eval_shape(clip_keys, 0, np.arange(clips)),
            0,
            None,
            np.ones(history + chunk, bool) if padded else None,
        )


def chunk_generator(config: RunConfig) -> ChunkGenerator:
    rollout, data = config.rollout, config.data
    precision = config.train.precision if rollout.precision == "auto" else rollout.precision
    layout = PROTOCOLS[rollout.protocol](data.window, data.context)
    network = Network(config.model, precision, data.frame_skip, rollout.recency_bias)
    wanted = network.supports_cache if rollout.cache == "auto" else rollout.cache == "on"
    return ChunkGenerator(
        network,
        WindowSampler(Schedule(config.diffusion), rollout.of_one_window(), layout),
        cached=wanted and layout.history > 0,
    )


def _with_kernels(
    config: RunConfig, clips: int, context: int, workdir: Workdir | None
) -> tuple[ChunkGenerator, str]:
    """No kernel reads the cache, so `auto` does without one that spares only a few frames."""
    generator = chunk_generator(config)
    history, chunk, _ = generator.window.layout
    padded = context < history and generator.network.follows_timeline

    def chosen(generator: ChunkGenerator) -> tuple[ChunkGenerator, str]:
        calls = functools.partial(generator.calls, clips, config.data.resolution, padded)
        network, summary = kernel_choice.choose(generator.network, calls, workdir)
        return replace(generator, network=network), summary

    if generator.cached and config.rollout.cache == "auto" and history * FEW_FRAMES <= chunk:
        whole, summary = chosen(replace(generator, cached=False))
        if any(call.shapes.get("logit_bias") is not None for call in whole.network.plan.approved):
            return whole, summary
    return chosen(generator)


@functools.lru_cache(maxsize=32)
def _remembered(config: RunConfig, clips: int, context: int) -> ChunkGenerator:
    """For calls from Python, which should not each wait for the network to be traced."""
    generator, summary = _with_kernels(config, clips, context, None)
    logging.getLogger(__name__).info("Kernels for sampling: %s", summary)
    return generator


@functools.partial(jax.jit, static_argnums=(0, 1))
def _generate_on(mesh: Mesh, generator: ChunkGenerator, *inputs: Params) -> Video:
    clips, whole = P("clips"), P()
    in_specs = (whole, clips, clips, whole, clips, whole)
    return jax.shard_map(generator, mesh=mesh, in_specs=in_specs, out_specs=clips, check_vma=False)(
        *inputs
    )


class Sampler:
    """Rolls out batches of up to `clips` clips. Smaller batches are padded, so none recompiles."""

    def __init__(
        self,
        config: RunConfig,
        params: Params,
        clips: int,
        context: int | None = None,
        workdir: Workdir | None = None,
    ) -> None:
        """`context` counts the given frames. With a `workdir`, every process must call this."""
        devices = jax.local_devices()[:clips]
        mesh = Mesh(np.array(devices), ("clips",))
        each = min(config.rollout.batch_size, -(-clips // len(devices)))
        context = config.data.context if context is None else context
        if workdir:
            self.generator, summary = _with_kernels(config, each, context, workdir)
            runtime.say(f"Kernels for sampling: {summary}")
        else:  # neither the seed nor the horizon changes the compiled loop
            lasting = replace(config, rollout=replace(config.rollout, seed=0, horizon=1))
            self.generator = _remembered(lasting, each, context)
        self.batch_size = len(devices) * each
        self._by_clip = NamedSharding(mesh, P("clips"))
        params = jax.device_put(params, NamedSharding(mesh, P()))
        self._generate = functools.partial(_generate_on, mesh, self.generator, params)

    def start(
        self, context: Pixels, seed: int, first_clip: int, context_actions: ActionIds | None
    ) -> Rollout:
        def generate(
            history: Video, keys: Array, made: Array, actions: Actions, valid: Valid
        ) -> Video:
            history, keys, actions = jax.device_put((history, keys, actions), self._by_clip)
            return self._generate(history, keys, made, actions, valid)

        keys = clip_keys(seed, first_clip + np.arange(self.batch_size))
        actions = None if context_actions is None else self._padded(context_actions)
        layout, pads = self.generator.window.layout, self.generator.network.follows_timeline
        return Rollout(generate, layout, to_signed(self._padded(context)), keys, actions, pads)

    def advance(self, rollout: Rollout, actions: ActionIds | None) -> Pixels:
        with runtime.out_of_memory_advice(MEMORY_ADVICE):
            frames = rollout.advance(None if actions is None else self._padded(actions))
            pixels, finite = jax.device_get(_finish(frames))
        if not finite:
            raise CctError(
                "the rollout reached non-finite values; try rollout.precision=float32, guidance "
                "nearer 1, or another checkpoint"
            )
        return pixels

    def chunks(
        self, context: Pixels, horizon: int, seed: int, first_clip: int, actions: ActionIds | None
    ) -> Iterator[Pixels]:
        """One batch's new frames, a window at a time. `actions` spans context and horizon."""
        clips, given = context.shape[:2]
        chunk = self.generator.window.layout.chunk
        if not self.generator.network.config.actions:
            actions = None
        elif actions is None:
            actions = np.full((clips, given + horizon, self.generator.network.frame_skip), UNKNOWN)
        rollout = self.start(
            context, seed, first_clip, None if actions is None else actions[:, :given]
        )
        for made in range(0, horizon, chunk):
            # The last window is full length; its surplus frames repeat the last action.
            frames = given + np.minimum(made + np.arange(chunk), horizon - 1)
            pixels = self.advance(rollout, None if actions is None else actions[:, frames])
            yield pixels[:clips, : horizon - made]

    def _padded(self, batch: np.ndarray) -> Array:
        return jax.numpy.asarray(batch[np.minimum(np.arange(self.batch_size), len(batch) - 1)])


@jax.jit
def _finish(frames: Video) -> tuple[Array, Array]:
    return to_pixels(frames), jax.numpy.isfinite(frames).all()
