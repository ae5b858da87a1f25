"""Keeps a study or a benchmark from writing its report over something else."""

from pathlib import Path

from cct_jax.errors import require
from cct_jax.workdir import Workdir


def require_free_for(kind: str, root: Path) -> None:
    """`kind` is the section that marks its config: "study" or "consistency"."""
    folder = Workdir(root)
    require(not root.is_file(), f"--workdir {root} is a file, not a folder")
    if folder.config_file.exists():
        fits = kind in folder.saved_values()
    else:
        fits = not (folder.report.exists() or folder.metrics_file.exists())
    require(fits, f"{root} holds other results; give this {kind} config a --workdir of its own")
