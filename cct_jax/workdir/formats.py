"""The version of a workdir's records, and the steps that lead to it from older versions.

Old files stay as they are. A record is upgraded each time that it is read.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from cct_jax._support import files, settings
from cct_jax._support.errors import require

FORMAT_VERSION = 3
FROM_FRAME_0 = "frame 0"  # the `windows` of a result from before version 3

Record = dict[str, Any]


def write_record(path: Path, values: Record) -> None:
    files.write_json(path, {"format_version": FORMAT_VERSION, **values})


def version_of(record: Record, path: Path) -> int:
    """Before version 3, scores had their version only in their rollout's record."""
    version = record.get("format_version") or record["rollout"]["format_version"]
    require(
        version <= FORMAT_VERSION,
        f"{path} has format version {version}, and this cct_jax reads versions up to "
        f"{FORMAT_VERSION}; if a newer cct_jax wrote it, upgrade",
    )
    return version


def upgraded(kind: str, record: Record, path: Path) -> Record:
    version = version_of(record, path)
    for leads_to, applies_to, step in MIGRATIONS:
        if version < leads_to and applies_to == kind:
            record = step(record, path)
    return record


def _rename_kernel_flag(values: Record, path: Path) -> Record:
    """`model.fused_kernels` became `model.kernels`, wherever in `values` it stands."""
    found = {}
    for key, value in values.items():
        if key.rpartition(".")[2] == "fused_kernels":
            # A study's axis holds several values, and from a command line holds them as text.
            flags = settings.convert(tuple[bool, ...], value, key)
            chosen = tuple("auto" if flag else "off" for flag in flags)
            key = key.replace("fused_kernels", "kernels")
            value = chosen[0] if isinstance(value, bool) else chosen
        found[key] = _rename_kernel_flag(value, path) if isinstance(value, dict) else value
    return found


def _checkpoint_without_settings(record: Record, path: Path) -> Record:
    """For these, config.json is the only witness."""
    kept = {name: record[name] for name in ("step", "data_fingerprint", "checksums")}
    return kept | {"settings": None, "lineage": None, "files": {}}


def _rollout_from_frame_0(record: Record, path: Path) -> Record:
    """It has no key, so no evaluation of today's takes it for its own."""
    chosen = record["settings"]
    clips = [f"{k}/{i:05d}.npy" for k in ("real", "generated") for i in range(chosen["num_clips"])]
    return record | {
        "windows": None if chosen["video"] else FROM_FRAME_0,
        "left_out": 0,
        "unknown_data": record["other_data"] or record["step"] == 0,
        "config": settings.flatten({"data": record["data"], "rollout": chosen}),
        "files": dict.fromkeys(clips),
    }


def _scores_from_frame_0(record: Record, path: Path) -> Record:
    chosen = {name: record["protocol"][name] for name in ("horizons", "segment", "resamples")}
    chosen["metrics"] = [name for name, entry in record.items() if "value" in entry]
    return record | {
        "rollout": _rollout_from_frame_0(record["rollout"], path),
        "config": settings.flatten({"eval": chosen}),
        "files": {f"{path.stem}.npz": None},
    }


def _probe_from_frame_0(record: Record, path: Path) -> Record:
    model = _rename_kernel_flag(record["model"], path)
    sections = {"model": model, "data": record["data"], "probe": record["settings"]}
    return record | {
        "model": model,
        "windows": FROM_FRAME_0 if record["context_test"] else None,
        "left_out": 0,
        "other_data": False,
        "unknown_data": record["step"] == 0,
        "config": settings.flatten(sections),
        "files": {},
    }


# The version that a step leads to, the kind of record that it applies to, and the step.
MIGRATIONS: list[tuple[int, str, Callable[[Record, Path], Record]]] = [
    (2, "config", _rename_kernel_flag),
    (3, "checkpoint", _checkpoint_without_settings),
    (3, "rollout", _rollout_from_frame_0),
    (3, "scores", _scores_from_frame_0),
    (3, "probe", _probe_from_frame_0),
]
