"""A dry run: each cell, with the disk and the time that it still needs, from shapes alone."""

import functools
import math
from collections.abc import Sequence
from datetime import timedelta

import jax

from cct_jax._support.text_table import plain_table
from cct_jax.assembly import build_model, build_sampler, passes_per_step
from cct_jax.config import RunConfig
from cct_jax.core.model import Model
from cct_jax.study.config import StudyConfig
from cct_jax.study.tasks import Task
from cct_jax.training.arithmetic import forward_flops

SECONDS_PER_CELL = 30  # an allowance for starting, compiling and scoring


@functools.cache
def model_size(model: Model, window: int) -> tuple[int, float]:
    """The parameter count, and the floating-point operations of a forward pass on one window."""
    parameters = sum(leaf.size for leaf in jax.tree.leaves(model.param_shapes()))
    return parameters, forward_flops(model, 1, window)


def describe_plan(tasks: Sequence[Task], study: StudyConfig) -> str:
    cells = [task for task in tasks if task.result == "scores"]
    trained = {task.run: max(task.workdir.checkpoint_steps(), default=0) for task in cells}
    rows = [("cell", "run", "status", "disk", "time")]
    total_bytes, total_seconds = 0.0, 0.0
    for task in cells:
        size, seconds, status = 0.0, 0.0, task.status()
        if status != "done":
            size, operations = _cost(task.cell.config, trained[task.run])
            seconds = SECONDS_PER_CELL + operations / (study.teraflops * 1e12)
            trained[task.run] = max(trained[task.run], task.cell.config.train.steps)
        # The end of a run's name stands for its clips, which a dry run does not read.
        run = task.run if task.inputs else f"{task.run.rpartition('-')[0]}-*"
        rows.append((task.label, run, status, _gigabytes(size), _duration(seconds)))
        total_bytes, total_seconds = total_bytes + size, total_seconds + seconds
    return "\n".join(
        [
            plain_table(rows),
            f"Cells: {len(cells)}. Training runs: {len(trained)}. "
            f"Probes: {len(tasks) - len(cells)}.",
            f"Disk still needed: {_gigabytes(total_bytes)}, besides datasets and metric weights.",
            f"Estimated time, one run after another: {_duration(total_seconds)}. This counts "
            f"arithmetic at study.teraflops={study.teraflops:g} (70 is an estimate for an H100; "
            f"a CPU gives under 1) plus {SECONDS_PER_CELL} s a cell.",
        ]
    )


def _cost(config: RunConfig, trained: int) -> tuple[float, float]:
    """Bytes and operations, for a run that has reached step `trained`."""
    data, train, rollout = config.data, config.train, config.rollout
    model, (_, window) = build_model(config), build_sampler(config)
    parameters, per_window = model_size(model, data.window)
    copies = 4 if train.ema_decay else 3  # the weights, Adam's two moments and the EMA

    def checkpoints(steps: int) -> int:
        return min(train.keep_checkpoints, math.ceil(steps / train.checkpoint_every))

    size = 4 * parameters * copies * max(0, checkpoints(train.steps) - checkpoints(trained))
    size += 2 * rollout.num_clips * (data.context + rollout.horizon) * math.prod(model.frames)

    share = window.layout.chunk / data.window if window.cached else 1
    windows = share * rollout.num_clips * window.network_calls(model.process, rollout.horizon)
    windows += passes_per_step(config) * train.batch_size * max(0, train.steps - trained)
    return size, windows * per_window


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.2f} GB"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
