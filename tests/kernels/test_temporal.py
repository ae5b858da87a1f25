"""The fused temporal block without a GPU: its dispatch, CUDA lowering and the interpreter."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh

from cct_jax import sampling, settings
from cct_jax.config import RunConfig
from cct_jax.models.attention import timeline
from cct_jax.models.config import ModelConfig, UNetConfig
from cct_jax.models.kernels import tiling
from cct_jax.models.network import Network
from cct_jax.stages.probe import random_params
from cct_jax.training.state import fresh_items, from_items, to_items
from cct_jax.training.step import Shard, make_stepper, parallel_steps
from tools.benchmarks import kernel
from tools.benchmarks.steps import random_weights

FUSED = ModelConfig(fused_kernels=True)
SMALL = settings.replace(
    RunConfig(model=FUSED),
    {
        "data": {"resolution": 4, "window": 8, "context": 2},
        "model.unet": {"width": 16, "multipliers": (1,), "heads": 1},  # four temporal blocks
        "rollout.steps": 2,
    },
)

needs_lowering = pytest.mark.skipif(
    jax.__version_info__ < tiling.OLDEST_JAX, reason="the kernels need jax 0.11.2"
)
needs_interpreter = pytest.mark.skipif(
    jax.__version_info__ < (0, 12, 2), reason="Mosaic GPU's interpreter needs jax 0.12.2"
)


@pytest.fixture
def hopper(monkeypatch):
    """With one multiprocessor, so that blocks loop over tiles."""
    monkeypatch.setattr(tiling, "hopper_multiprocessors", lambda: 1)


@pytest.fixture
def interpreter(hopper):
    from jax.experimental.pallas import mosaic_gpu as gpu

    with gpu.force_gpu_interpret_mode(gpu.InterpretGPUParams(detect_races=True)):
        yield


def paper_tiling(width=48, frames=32, pixels=64, heads=4, head_dim=32, multiprocessors=132):
    return tiling.Tiling(8, frames, pixels, width, heads, head_dim, multiprocessors)


def for_cuda(function, *args):
    return function.trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def kernels_in(lowered):
    return len(re.findall(r"custom_call @mosaic_gpu", lowered))


def lower_block(model, shape):
    frames = timeline(shape[1], 0, None, True, 0.0)
    return for_cuda(kernel.with_gradients(model, frames), *kernel.random_inputs(model, shape))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"multiprocessors": 0}, "Hopper"),
        ({"frames": 31}, "window"),
        ({"frames": 128}, "window"),
        ({"pixels": 9}, "whole tiles"),
        ({"head_dim": 64}, "heads of 32"),
        ({"width": 40}, "multiple of 16"),
        ({"width": 192}, "shared memory"),
        ({"width": 96, "heads": 8}, "shared memory"),
        ({"width": 128, "heads": 1}, "registers"),
    ],
)
def test_what_does_not_fit_is_named(monkeypatch, changes, reason):
    monkeypatch.setattr(jax, "__version_info__", tiling.OLDEST_JAX)
    assert paper_tiling().obstacle(jnp.bfloat16) is None
    assert reason in paper_tiling(**changes).obstacle(jnp.bfloat16)


def test_other_dtypes_and_old_jax_are_left_to_xla(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    assert all("bf16" in paper_tiling().obstacle(dtype) for dtype in (jnp.float16, jnp.float32))
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert "jax 0.11.2" in paper_tiling().obstacle(jnp.bfloat16)


def test_a_cpu_runs_xla_whatever_the_setting():
    shape = (1, 32, 2, 48)
    assert lower_block(FUSED, shape) == lower_block(ModelConfig(), shape)


@needs_lowering
def test_the_kernel_is_off_by_default(hopper):
    assert kernels_in(lower_block(ModelConfig(), (1, 32, 2, 48))) == 0


@needs_lowering
@pytest.mark.parametrize(
    ("width", "frames"),
    [(48, 32)]
    + [
        pytest.param(*shape, marks=pytest.mark.slow)
        for shape in [(48, 16), (48, 64), (96, 16), (96, 32), (96, 64)]
    ],
)
def test_lowers_for_cuda_within_the_budget(hopper, monkeypatch, width, frames):
    from jax.experimental.mosaic.gpu import core

    allocated, size_of = [], core._smem_tree_size
    monkeypatch.setattr(
        core, "_smem_tree_size", lambda tree: allocated.append(size_of(tree)) or allocated[-1]
    )
    jax.clear_caches()
    assert kernels_in(lower_block(FUSED, (1, frames, 4, width))) == 2

    tiles = paper_tiling(width, frames)
    budgets = [tiling.shared_bytes(b) for b in (tiles.forward_buffers, tiles.backward_buffers)]
    assert budgets[1] - 2048 <= max(allocated) <= budgets[1] <= 227 * 1024
    assert budgets[0] - 4096 <= min(allocated) <= budgets[0]


@needs_interpreter
@pytest.mark.parametrize(
    ("shape", "heads", "causal", "recency", "padding"),
    [((1, 32, 10, 48), 4, True, 0.0, 0)]  # five tiles on two blocks
    + [
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [
            ((2, 16, 8, 48), 4, True, 0.0, 5),
            ((2, 64, 2, 48), 4, True, 0.3, 0),
            ((3, 32, 2, 96), 4, False, 0.1, 7),
            ((1, 16, 8, 96), 4, True, 0.0, 0),
            ((1, 64, 3, 96), 4, True, 0.0, 0),
            ((2, 8, 24, 32), 3, True, 0.0, 0),
        ]
    ],
)
def test_as_close_to_float32_as_xla(interpreter, shape, heads, causal, recency, padding):
    model = ModelConfig(fused_kernels=True, unet=UNetConfig(heads=heads))
    valid = jnp.arange(shape[1]) >= padding if padding else None
    frames = timeline(shape[1], 0, valid, causal, recency)
    errors = kernel.errors(model, frames, kernel.random_inputs(model, shape))
    assert len(errors) == 7
    assert errors["out"][0] != errors["out"][1], "the kernel did not run"
    for name, (fused, xla) in errors.items():
        assert fused <= kernel.TOLERANCE * xla, name
        assert fused < 0.01, name


@needs_interpreter
def test_no_frame_sees_a_later_frame_or_another_pixel(interpreter):
    params, x, _ = kernel.random_inputs(FUSED, (1, 32, 2, 48))
    block = kernel.forward(FUSED, timeline(32, 0, None, True, 0.0))
    moved = (block(params, x.at[0, 20, 1].multiply(-3)) != block(params, x)).any(-1)
    assert np.argwhere(moved[0]).tolist() == [[frame, 1] for frame in range(20, 32)]


@needs_lowering
def test_parameters_are_unchanged_and_the_cache_stays_with_xla(hopper):
    model = settings.replace(SMALL.model, {"norm": "frame"})
    fused, plain = (
        Network(settings.replace(model, {"fused_kernels": on}), "bf16") for on in (True, False)
    )
    params = jax.eval_shape(fused.init, jax.random.key(0))
    assert params == jax.eval_shape(plain.init, jax.random.key(0))

    x, levels = jnp.zeros((1, 8, 4, 4, 3)), jnp.zeros((1, 8), int)
    cached = jax.jit(lambda params: fused.prefill(params, x, levels)(x, levels))
    assert kernels_in(for_cuda(cached, params)) == 0
    assert kernels_in(for_cuda(jax.jit(fused.denoise), params, x, levels)) > 0


def train_inputs(config, devices):
    state = from_items(fresh_items(random_weights(config), config.train), config.train)
    rows = np.arange(devices).reshape(devices, 1, 1)
    video = np.random.default_rng(0).integers(256, size=(*rows.shape, 8, 4, 4, 3), dtype=np.uint8)
    shard = Shard(video, np.zeros((*rows.shape, 8, 2), np.int32), rows)
    return state, shard, np.int32(0), np.zeros(devices, bool)


@needs_lowering
@pytest.mark.slow
def test_lowers_inside_the_train_step_and_the_sampler(hopper):
    step = parallel_steps.__wrapped__(make_stepper(SMALL))[0]
    whole = jax.jit(lambda *inputs: step(*inputs, True, True))
    assert kernels_in(for_cuda(whole, *train_inputs(SMALL, devices=2))) >= 2

    mesh = Mesh(np.array(jax.devices()), ("clips",))
    generate = functools.partial(sampling._generate_on, mesh, sampling.chunk_generator(SMALL))
    history, keys = jnp.zeros((2, 2, 4, 4, 3)), jax.random.split(jax.random.key(0))
    inputs = (random_weights(SMALL), history, keys, 0, None, jnp.arange(8) > 0)
    assert kernels_in(for_cuda(jax.jit(generate), *inputs)) >= 1


@needs_interpreter
@pytest.mark.slow
def test_trains_and_samples_as_xla_does(interpreter):
    """On one device: with two, the interpreter mistakes one's barriers for the other's leaks."""

    def outcome(fused):
        config = settings.replace(SMALL, {"model.fused_kernels": fused})
        params = random_params(make_stepper(config).network, seed=0)
        state, *inputs = train_inputs(config, devices=1)
        step = parallel_steps.__wrapped__(make_stepper(config))[0]
        state, _ = step(state.replace(params=params), *inputs, True, True)
        momentum = ravel_pytree(to_items(state)["optimizer"]["mu"])[0]  # a tenth of the gradient
        context = inputs[0].video[:, 0, 0, :2]
        frames = next(sampling.Sampler(config, params, 1).chunks(context, 6, 0, 0, None))
        return momentum, frames.astype(float)

    for fused, xla in zip(outcome(True), outcome(False), strict=True):
        assert 0 < np.linalg.norm(fused - xla) < 0.02 * np.linalg.norm(xla)
