"""Checkpoints: Orbax trees of host arrays, so that they open on any number of devices.

checkpoints/STEP/checkpoint.json  format version, step, the data's fingerprint, checksums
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

from cct_jax import files
from cct_jax.errors import CctError, InputError, require
from cct_jax.formats import require_known_format, write_record
from cct_jax.workdir import Workdir


class Checkpoint(NamedTuple):
    step: int
    items: dict[str, Any]
    checksums: dict[str, str]
    data_fingerprint: str


def save(workdir: Workdir, step: int, items: dict[str, Any], data_fingerprint: str) -> None:
    """Writes beside the target and renames, so that a numbered folder is always whole."""
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(items)):
        raise CctError(f"the weights at step {step} are not finite, and were not saved")
    scratch = _scratch(workdir)
    try:
        for name, tree in items.items():
            _checkpointer().save(scratch.absolute() / name, tree)
        checksums = {name: _checksum(tree) for name, tree in items.items()}
        record = {"step": step, "data_fingerprint": data_fingerprint, "checksums": checksums}
        write_record(scratch / "checkpoint.json", record)
        scratch.rename(workdir.checkpoints / str(step))
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        shutil.rmtree(scratch, ignore_errors=True)
        raise CctError(
            f"could not save step {step} in {workdir.checkpoints}; the earlier checkpoints are "
            f"intact, and the same command resumes from them. Cause: {str(error)[:400]}"
        ) from error


def restore(workdir: Workdir, step: int) -> Checkpoint:
    folder = workdir.checkpoints / str(step)
    record = files.read_json(folder / "checkpoint.json")
    require_known_format(record, folder)
    items = {
        name: _checkpointer().restore(folder.absolute() / name) for name in record["checksums"]
    }
    for name, tree in items.items():
        if _checksum(tree) != record["checksums"][name]:
            raise ValueError(f"the checksum of {name} does not match")
    return Checkpoint(step, items, record["checksums"], record["data_fingerprint"])


def restore_newest(workdir: Workdir, up_to: float = math.inf) -> Checkpoint:
    """The newest whole checkpoint. Damaged ones are named, and left as they are."""
    steps = [step for step in workdir.checkpoint_steps() if step <= up_to]
    limit = "" if up_to == math.inf else f" at or before step {up_to}"
    require(steps, f"{workdir.root} has no checkpoint{limit}; train it first")
    for step in reversed(steps):
        try:
            return restore(workdir, step)
        except (InputError, MemoryError, PermissionError):
            raise
        except Exception as error:  # Orbax raises many types for a damaged folder
            cause = f"{type(error).__name__}: {str(error)[:200]}"
            print(f"checkpoint {step} is damaged and is passed over ({cause})", file=sys.stderr)
    raise CctError(f"every checkpoint in {workdir.checkpoints} is damaged; none was changed")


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
