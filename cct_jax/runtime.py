"""The process's devices and peers."""

import contextlib
import ctypes
import json
import os
import platform
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from cct_jax._support import files
from cct_jax._support.errors import CctError, says_out_of_memory

DETERMINISTIC_FLAG = "--xla_gpu_deterministic_ops=true"
KEEP_MEMORY = {-1: -1, -4: 0}  # for mallopt: M_TRIM_THRESHOLD is never, and M_MMAP_MAX is none


def use_compilation_cache() -> None:
    """This is a setting of the whole process, so it is for commands and not for the library."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_dir("xla")))


def ask_for_determinism() -> None:
    """XLA reads its flags once, so this must come before JAX's first use of a device."""
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {DETERMINISTIC_FLAG}".strip()


def keep_freed_memory() -> None:
    """XLA on a CPU frees its scratch memory after every step, and faults it in again at the next.

    This makes glibc keep it, for the whole process, so it is for commands and not for imports.
    It must come before JAX's first use of a device.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # only the main thread's heap is kept
    if platform.libc_ver()[0] == "glibc" and jax.default_backend() == "cpu":
        for option, value in KEEP_MEMORY.items():
            ctypes.CDLL(None).mallopt(option, value)


def is_lead() -> bool:
    """Whether this process writes the files that all processes share."""
    return jax.process_index() == 0


def wait_for_peers(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def gather(value: Any) -> list[Any]:
    """Each process's JSON value."""
    text = np.frombuffer(json.dumps(value).encode(), np.uint8)
    longest = multihost_utils.process_allgather(len(text)).max()
    padded = np.pad(text, (0, longest - len(text)), constant_values=ord(" "))
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def say(message: str) -> None:
    if is_lead():
        print(message, flush=True)


@contextlib.contextmanager
def out_of_memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not says_out_of_memory(str(error)):
            raise
        cause = str(error).splitlines()[0]
        raise CctError(f"the device ran out of memory; {advice} ({cause})") from error
