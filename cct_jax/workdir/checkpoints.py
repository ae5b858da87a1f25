"""Checkpoints: Orbax trees of host arrays, so that they open on any number of devices.

checkpoints/STEP/checkpoint.json  the step, settings, lineage, data's fingerprint and checksums
checkpoints/STEP/ITEM/            params, and where the run has them, ema and optimizer
checkpoints/STEP/keep             present if the checkpoint is exempt from rotation
"""

import hashlib
import math
import shutil
import sys
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from cct_jax._support import files
from cct_jax._support.errors import CctError, require
from cct_jax.workdir import Workdir, records
from cct_jax.workdir.formats import Record
from cct_jax.workdir.records import DamagedError

# How TensorStore reports data that is garbled, cut short or missing.
_LOST_DATA = ("DATA_LOSS", "OUT_OF_RANGE", "NOT_FOUND", "FAILED_PRECONDITION")


class Checkpoint(NamedTuple):
    step: int
    items: dict[str, Any]
    record: Record


def save(workdir: Workdir, step: int, items: dict[str, Any], provenance: Record) -> None:
    """Writes beside the target and renames, so that a numbered folder is always whole."""
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(items)):
        raise CctError(f"the weights at step {step} are not finite, and were not saved")
    scratch = _scratch(workdir)
    try:
        for name, tree in items.items():
            _checkpointer().save(scratch.absolute() / name, tree)
        markers = set(scratch.glob("*/commit_success.txt"))
        for marker in markers:  # Orbax writes the folder's path there, and never reads it
            marker.write_bytes(b"")
        checksums = {name: _checksum(tree) for name, tree in items.items()}
        written = sorted(filter(Path.is_file, set(scratch.rglob("*")) - markers))
        record = provenance | {"step": step, "checksums": checksums}
        records.write(scratch / "checkpoint.json", record, written)
        scratch.rename(workdir.checkpoints / str(step))
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        shutil.rmtree(scratch, ignore_errors=True)
        raise CctError(
            f"could not save step {step} in {workdir.checkpoints}; the earlier checkpoints are "
            f"intact, and the same command resumes from them. Cause: {str(error)[:400]}"
        ) from error


def restore(workdir: Workdir, step: int) -> Checkpoint:
    """Raises DamagedError only on proof of damage, since that lets training roll back."""
    path = workdir.checkpoint_file(step)
    try:
        record = records.read(path, "checkpoint")
        for file in records.damaged_files(path, "checkpoint"):
            raise DamagedError(f"{file} is missing, or does not match its checksum")
        items = {
            name: _read(path.parent / name) if record["files"] else _read_old(path.parent / name, c)
            for name, c in record["checksums"].items()
        }
    except CctError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many types
        raise CctError(
            f"could not read checkpoint {step} of {workdir.root}. Nothing shows that it is "
            "damaged, so nothing was changed; mend the cause and try again. "
            f"Cause: {type(error).__name__}: {str(error)[:400]}"
        ) from error
    return Checkpoint(step, items, record)


def restore_newest(workdir: Workdir, up_to: float = math.inf) -> Checkpoint:
    """The newest whole checkpoint. Damaged ones are named, and left as they are."""
    for step in reversed(steps_up_to(workdir, up_to)):
        try:
            return restore(workdir, step)
        except DamagedError as error:
            print(f"checkpoint {step} is damaged and is passed over: {error}", file=sys.stderr)
    raise CctError(f"every checkpoint in {workdir.checkpoints} is damaged; none was changed")


def steps_up_to(workdir: Workdir, last: float) -> list[int]:
    steps = [step for step in workdir.checkpoint_steps() if step <= last]
    limit = "" if last == math.inf else f" at or before step {last}"
    require(steps, f"{workdir.root} has no checkpoint{limit}; train it first")
    return steps


def set_aside_after(workdir: Workdir, step: int) -> None:
    """Renames the damaged checkpoints past `step`, whose names training is about to need."""
    for later in workdir.checkpoint_steps():
        if later > step:
            name = f"{later}.damaged-{uuid.uuid4().hex[:6]}"
            (workdir.checkpoints / str(later)).rename(workdir.checkpoints / name)
            print(f"checkpoint {later} is kept as {workdir.checkpoints / name}", file=sys.stderr)


def keep(workdir: Workdir, step: int) -> None:
    (workdir.checkpoints / str(step) / "keep").touch()


def rotate(workdir: Workdir, newest: int) -> None:
    """Deletes all but the `newest` checkpoints and those marked by `keep`."""
    for step in workdir.checkpoint_steps()[:-newest]:
        folder = workdir.checkpoints / str(step)
        if not (folder / "keep").exists():
            folder.rename(_scratch(workdir))  # or a kill could leave half a numbered folder
    for leftover in workdir.checkpoints.glob(".partial-*"):
        shutil.rmtree(leftover)


def _read(item: Path) -> Any:
    return _checkpointer().restore(item.absolute())


def _read_old(item: Path, checksum: str) -> Any:
    """Formats before 3 have no checksums of their files, so damage shows only in reading them."""
    try:  # Orbax would call this file missing whenever it cannot be opened
        files.read_json(item / "_METADATA")
    except (FileNotFoundError, ValueError) as error:
        raise DamagedError(f"{item / '_METADATA'} is missing or garbled") from error
    try:
        tree = _read(item)
    except ValueError as error:
        if not str(error).startswith(_LOST_DATA) or "os_error_code" in str(error):
            raise
        raise DamagedError(f"{item} has lost data ({str(error)[:200]})") from error
    if _checksum(tree) != checksum:
        raise DamagedError(f"{item} does not match its checksum")
    return tree


def _scratch(workdir: Workdir) -> Path:
    return workdir.checkpoints / f".partial-{uuid.uuid4().hex[:8]}"


def _checksum(tree: Any) -> str:
    total = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        total.update(np.ascontiguousarray(leaf).data)
    return total.hexdigest()


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    # Every process holds the whole state, so each reads or writes without the others.
    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
