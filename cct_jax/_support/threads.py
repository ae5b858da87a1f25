"""Background work in order. Decoders and compressors release the GIL, so threads suffice."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    """A scheduler may grant fewer cores than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """`map`, at most two items a thread ahead of its reader. Closing it ends the threads."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="cct-data")
    # A generator that is kept may be closed while Python exits, too late to run the pool's code.
    shut_down = weakref.finalize(pool, pool.shutdown, cancel_futures=True)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        shut_down()
