"""What a step would move and launch on an H100, from compiling it on a machine that has none."""

import contextlib
import math
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cct_jax.assembly import build_model, build_stepper
from cct_jax.config import RunConfig
from cct_jax.core.model import Model
from cct_jax.inference import kernel_choice
from cct_jax.models import ops, trial
from cct_jax.models.dispatch import Card, Nesting, Plan
from cct_jax.training.state import fresh_items, from_items
from cct_jax.training.step import AXIS, Shard
from tools.benchmarks.measure import Bench, Figures
from tools.benchmarks.steps import random_weights

H100 = Card("NVIDIA H100 80GB HBM3", multiprocessors=132)
TARGET = f"""
gpu_device_info {{
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  core_count: {H100.multiprocessors} fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0"
}}
platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }}
device_description_str: "{H100.name}"
"""

INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)", re.MULTILINE)
NOT_LAUNCHED = {"parameter", "bitcast", "get-tuple-element", "tuple", "constant"}
SERIALISED = "wgmma.mma_async instructions are serialized"


def count(bench: Bench, what: str) -> Figures:
    """`what` is "forward", "gradient" or "train step". Every kernel that fits is taken."""
    jax.config.update("jax_enable_compilation_cache", False)  # ptxas reports only when it runs
    function, arguments = (_train_step if what == "train step" else _pass)(bench.config, what)
    devices = topologies.get_topology_desc("h100", "cuda", target_config=TARGET, topology="1x1x1")
    whole = NamedSharding(Mesh(devices.devices, (AXIS,)), PartitionSpec())
    if what == "train step":
        function = jax.shard_map(
            function, mesh=whole.mesh, in_specs=whole.spec, out_specs=whole.spec, check_vma=False
        )
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=whole), arguments
    )
    with _output_of_ptxas() as lines:
        donated = (0,) if what == "train step" else ()
        compiled = jax.jit(function, donate_argnums=donated).lower(*shapes).compile()
    moved = list(launches(compiled.as_text()))
    return {
        "launches": len(moved),
        "bytes_moved": sum(moved),
        "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
    } | read_ptxas("".join(lines))


def launches(program: str) -> Iterator[int]:
    """The bytes of each launch's operands and results. An operand that is sliced counts whole."""
    sizes: dict[str, int] = {}
    for name, result, opcode, operands in INSTRUCTION.findall(program[program.index("\nENTRY") :]):
        sizes[name] = sum(
            int(bits or 8) // 8 * math.prod(map(int, filter(None, shape.split(","))))
            for bits, shape in re.findall(r"(?:pred|(?:bf|f|s|u)(\d\d))\[([\d,]*)\]", result)
        )
        if opcode not in NOT_LAUNCHED:
            read = set(re.findall(r"%([\w.-]+)", operands))
            yield sizes[name] + sum(sizes[operand] for operand in read)


def read_ptxas(output: str) -> Figures:
    spills = [int(size) for size in re.findall(r"(\d+) bytes spill (?:stores|loads)", output)]
    return {
        "kernels": len(re.findall(r"Used \d+ registers", output)),
        "most_spilled_bytes": max(spills, default=0),
        "serialised": output.count(SERIALISED),
    }


def with_all_that_fits(model: Model, nestings: list[Nesting], card: Card) -> Model:
    """As `model.kernels=auto` would leave it if every kernel passed its trial."""
    verdicts = kernel_choice.decide(
        nestings, lambda calls: {call.key: trial.obstacle(call, card) for call in calls}
    )
    return kernel_choice.with_plan(model, card, nestings, verdicts)


def _on_an_h100(model: Model, config: RunConfig) -> Model:
    if config.model.kernels == "off":
        return model
    nestings = model.calls(config.train.batch_size, config.data.window)
    # XLA compiles cuDNN's attention only with a card, so its own is counted in that place.
    return with_all_that_fits(model, [n for n in nestings if n[-1].kernel != ops.CUDNN], H100)


def _pass(config: RunConfig, what: str) -> tuple[Any, tuple]:
    """The backbone under a squared error, without the noise and the optimizer."""
    model = replace(build_model(config), precision="bf16", plan=Plan(gradients=what == "gradient"))
    model = _on_an_h100(model, config)

    def loss(params: Any, x: jax.Array, levels: jax.Array) -> jax.Array:
        return jnp.square(model.denoise(params, x, levels) - x).mean()

    x, levels = model.window_shapes(config.train.batch_size, config.data.window)
    return jax.grad(loss) if what == "gradient" else loss, (random_weights(config), x, levels)


def _train_step(config: RunConfig, what: str) -> tuple[Any, tuple]:
    stepper, data = build_stepper(config), config.data
    stepper = replace(stepper, model=_on_an_h100(stepper.model, config))
    clips = (1, config.train.batch_size)
    shard = Shard(
        jnp.zeros((*clips, data.window, *data.frames), jnp.uint8),
        jnp.zeros((*clips, data.window, data.frame_skip), int),
        jnp.zeros(clips, int),
    )
    state = from_items(fresh_items(random_weights(config), config.train), config.train)
    inputs = (state, shard, jnp.int32(0), jnp.bool(False))
    return lambda *inputs: stepper.train(*inputs, True, True), inputs


@contextlib.contextmanager
def _output_of_ptxas() -> Iterator[list[str]]:
    """Mosaic GPU prints it from C++, past `sys.stdout`."""
    os.environ["MOSAIC_GPU_DUMP_PTXAS"] = "1"
    lines: list[str] = []
    with tempfile.TemporaryFile("w+") as file:
        kept = os.dup(1)
        os.dup2(file.fileno(), 1)
        try:
            yield lines
        finally:
            os.dup2(kept, 1)
            os.close(kept)
        file.seek(0)
        lines += file.readlines()
