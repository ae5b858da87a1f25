"""Drift in autoregressive video diffusion: train, roll out, score and probe."""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cct_jax._support.errors import CctError, InputError
    from cct_jax.inference.run import Run, load
    from cct_jax.metrics.protocol import score as score_videos
    from cct_jax.probes.influence import influence_matrix, leak_summary
    from cct_jax.probes.layers import leaking_layers

__all__ = [
    "CctError",
    "InputError",
    "Run",
    "influence_matrix",
    "leak_summary",
    "leaking_layers",
    "load",
    "score_videos",
]

# Imported on first use, so that `cct --help` does not wait for JAX.
_HOMES = {
    "CctError": "_support.errors:CctError",
    "InputError": "_support.errors:InputError",
    "Run": "inference.run:Run",
    "influence_matrix": "probes.influence:influence_matrix",
    "leak_summary": "probes.influence:leak_summary",
    "leaking_layers": "probes.layers:leaking_layers",
    "load": "inference.run:load",
    "score_videos": "metrics.protocol:score",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_HOMES[name]}")
