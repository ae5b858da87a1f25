"""Runs one case in the current process, and the clocks and counters that cases share."""

import contextlib
import importlib.metadata
import os
import pkgutil
import platform
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax

from cct_jax import runtime
from cct_jax._support import settings
from cct_jax._support.isolation import take_turn
from cct_jax.assembly import build_model
from cct_jax.config import RunConfig
from cct_jax.inference import kernel_choice
from cct_jax.training import arithmetic

SAMPLES = 5
RESIDENT_UNIT = 1 if sys.platform == "darwin" else 1024  # of ru_maxrss, in bytes
Figures = dict[str, Any]  # `seconds`, and any of `samples`, `flops`, `peak_bytes` and `note`


@dataclass(frozen=True)
class Case:
    function: str  # MODULE:NAME in this package, called with a Bench and `options`
    changes: Mapping[str, Any]  # to the settings
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Bench:
    config: RunConfig
    seconds: float  # to spend on timing
    folder: Path  # for scratch files

    def time(
        self,
        call: Callable[[], Any],
        units: int = 1,
        wait: Callable[[Any], Any] = jax.block_until_ready,
    ) -> Figures:
        """Median seconds for each of the `units` in a call, after a call that compiles.

        Only that call shares the machine with other rows. Short calls are queued in groups, so that
        the device never waits for the host.
        """

        def sample(calls: int) -> float:
            start = time.perf_counter()
            for _ in range(calls):
                result = call()
            wait(result)
            return (time.perf_counter() - start) / calls

        sample(1)
        take_turn()
        pilot = sample(1)
        calls = int(self.seconds / pilot)
        samples = [sample(max(calls // SAMPLES, 1)) for _ in range(min(calls, SAMPLES))] or [pilot]
        samples = [seconds / units for seconds in samples]
        return {"seconds": statistics.median(samples), "samples": samples}


def run(case: Case, config: RunConfig, seconds: float) -> Figures:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # a case may start a program of its own
    runtime.use_compilation_cache()
    runtime.keep_freed_memory()  # as `cct` does, and for PyTorch too
    config = settings.replace(config, case.changes)
    config = settings.replace(config, {"rollout.batch_size": config.train.batch_size})
    function = pkgutil.resolve_name(f"{__package__}.{case.function}")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        figures = function(Bench(config, seconds, Path(folder)), **case.options)
    return figures if "peak_bytes" in figures else figures | {"peak_bytes": peak_bytes()}


def peak_bytes() -> int:
    """The first accelerator's, or on a CPU the whole process's."""
    on_device = jax.local_devices()[0].memory_stats() or {}
    return on_device.get("peak_bytes_in_use") or peak_resident_bytes()


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RESIDENT_UNIT


def hardware(config: RunConfig, seconds: float | None) -> dict[str, Any]:
    """The machine, and if its rows are timed for `seconds`, the peak that they are set against."""
    device, precision = jax.local_devices()[0], config.train.precision
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    return {
        "device": device.device_kind,
        "devices": jax.local_device_count(),
        "processor": _processor(),
        "cores": os.cpu_count(),
        "precision": precision,
        "peak_flops": None if seconds is None else arithmetic.peak_flops(precision, seconds),
        "kernel_obstacle": kernel_choice.lacking(config.model.kernels, precision),
        "versions": {name: installed[name] for name in ("jax", "torch") if name in installed},
    }


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def forward_flops(config: RunConfig) -> int:
    return arithmetic.forward_flops(
        build_model(config), config.train.batch_size, config.data.window
    )
