"""The version of a workdir's records, and the steps from older versions.

Version 2 has `model.kernels` where version 1 had `model.fused_kernels`.
"""

from pathlib import Path
from typing import Any

from cct_jax import files, settings
from cct_jax.errors import require

FORMAT_VERSION = 2


def require_known_format(record: dict[str, Any], path: Path) -> None:
    require(
        record.get("format_version") in range(1, FORMAT_VERSION + 1),
        f"{path} has format version {record.get('format_version')}, and this cct_jax reads "
        f"versions up to {FORMAT_VERSION}; if a newer cct_jax wrote it, upgrade",
    )


def write_record(path: Path, values: dict[str, Any]) -> None:
    files.write_json(path, {"format_version": FORMAT_VERSION, **values})


def upgraded(values: dict[str, Any]) -> dict[str, Any]:
    """Stored settings of any version under today's names, wherever in `values` they stand."""
    found = {}
    for key, value in values.items():
        if key.rpartition(".")[2] == "fused_kernels":
            # A study's axis holds several values, and from a command line holds them as text.
            flags = settings.convert(tuple[bool, ...], value, key)
            chosen = tuple("auto" if flag else "off" for flag in flags)
            key = key.replace("fused_kernels", "kernels")
            value = chosen[0] if isinstance(value, bool) else chosen
        found[key] = upgraded(value) if isinstance(value, dict) else value
    return found
