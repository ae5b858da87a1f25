"""What an outside backbone, objective or solver must do. Runs and `cct_jax.testing` share these."""

from typing import Any


def path_of(part: Any) -> str:
    """Of a function, or of an instance's class."""
    named = part if hasattr(part, "__qualname__") else type(part)
    return f"{named.__module__}:{named.__name__}"
