"""Gives each case a process. They compile side by side, and are timed one at a time."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from cct_jax._support.errors import CctError, says_out_of_memory
from cct_jax._support.isolation import Failure, side_by_side
from cct_jax._support.threads import usable_cores
from cct_jax.config import RunConfig
from tools.benchmarks import measure
from tools.benchmarks.measure import Case, Figures

HOST_BYTES_A_ROW = 5 * 2**30
PATIENCE = 3600  # seconds to compile, and again to be timed


def default_jobs() -> int:
    """More than the cores, since most rows are ready long before the slowest."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(usable_cores() * 3 // 2, memory // HOST_BYTES_A_ROW))


def hardware(
    config: RunConfig, seconds: float | None, environment: Mapping[str, str]
) -> dict[str, Any]:
    job = partial(measure.hardware, config, seconds)
    (found,) = side_by_side([job], 1, PATIENCE, PATIENCE, environment)
    if isinstance(found, Failure):
        raise CctError(f"could not measure this machine: {found.message}")
    return found


def run(
    cases: Sequence[Case],
    config: RunConfig,
    seconds: float,
    at_once: int,
    environment: Mapping[str, str],
) -> Iterator[tuple[int, Figures]]:
    """Each case's index and its figures or `error`, as they come."""

    def results(indices: list[int], at_once: int) -> Iterator[tuple[int, Any]]:
        jobs = [partial(measure.run, cases[index], config, seconds) for index in indices]
        found = side_by_side(jobs, at_once, PATIENCE, PATIENCE + 2 * seconds, environment)
        return zip(indices, found, strict=True)

    # A batch waits for its slowest compiler, so the U-Nets go together.
    order = sorted(range(len(cases)), key=lambda i: cases[i].changes.get("model.backbone") == "dit")
    crowded = []
    for index, result in results(order, at_once):
        if min(at_once, len(cases)) > 1 and _may_fit_alone(result):
            crowded.append(index)
        else:
            yield index, _figures(result)
    for index, result in results(crowded, 1):
        yield index, _figures(result)


def _may_fit_alone(result: Any) -> bool:
    """Rows that wait hold memory. When the host's runs out, the system kills a process."""
    return isinstance(result, Failure) and (
        result.kind == "crashed" or says_out_of_memory(result.message)
    )


def _figures(result: Any) -> Figures:
    return {"error": result.message} if isinstance(result, Failure) else result
