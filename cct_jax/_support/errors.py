"""Errors that the command line prints as one message, without a traceback."""

import contextlib
import math
import re
import sys
from collections.abc import Iterable, Iterator


class CctError(Exception):
    """Something the user can put right; the message names the cause."""


class InputError(CctError, ValueError):
    """A setting, file or array that cannot be used as given."""


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except (CctError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def says_out_of_memory(message: str) -> bool:
    """XLA, CUDA's libraries, PyTorch and Python each say so in their own words."""
    words = "out of (device )?memory|RESOURCE_EXHAUSTED|ALLOC_FAILED|MemoryError"
    return bool(re.search(words, message, re.IGNORECASE))


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_choice(key: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    require(value in choices, f"{key} is {value!r}; choose from {', '.join(choices)}")


def require_range(key: str, value: float, low: float, high: float = math.inf) -> None:
    bounds = f"at least {low:,}" if high == math.inf else f"between {low:,} and {high:,}"
    require(low <= value <= high, f"{key} is {value}; it must be {bounds}")
