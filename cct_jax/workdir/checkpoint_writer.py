"""Saves and rotates checkpoints in the background, with Orbax's CheckpointManager."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cct_jax._support.errors import CctError
from cct_jax.workdir import Workdir, checkpoints, orbax_trees, records
from cct_jax.workdir.formats import Record
from cct_jax.workdir.orbax_trees import ocp

ITEMS = ("params", "ema", "optimizer")
MARKER = "commit_success.txt"
TRASH = ".partial-deleted"  # Deleting in place could leave half a numbered folder after a kill.
UNFINISHED = "orbax-checkpoint-tmp"  # the suffix of a folder that Orbax is writing
PATIENCE_SECONDS = 24 * 3600


class CheckpointWriter(contextlib.ExitStack):
    """For one process alone. Leaving its `with` block waits for the last save."""

    def __init__(self, workdir: Workdir, provenance: Record, keep_newest: int = 1) -> None:
        super().__init__()
        self._workdir, self._provenance, self._keep_newest = workdir, provenance, keep_newest
        self._saving: tuple[int, dict[str, Any], bool] | None = None
        self.enter_context(orbax_trees.silenced())
        workdir.checkpoints.mkdir(parents=True, exist_ok=True)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self,
            todelete_subdir=TRASH,
            temporary_path_class=_MovableFolder,
            multiprocessing_options=orbax_trees.alone(),
            async_options=ocp.AsyncOptions(
                timeout_secs=PATIENCE_SECONDS,
                post_finalization_callback=self._seal,
                create_directories_asynchronously=False,
            ),
            create=False,
            lightweight_initialize=True,  # It then reads nothing that could be damaged.
        )
        handlers = {name: orbax_trees.handler() for name in ITEMS}
        folder = workdir.checkpoints.absolute()
        self._manager = ocp.CheckpointManager(folder, options=options, item_handlers=handlers)
        self.callback(self._manager.close)
        self.callback(self._wait)

    def save(self, step: int, items: dict[str, Any], keep: bool = False) -> None:
        """Returns before `items` are on disk. With `keep`, they are exempt from rotation."""
        self._wait()
        self._saving = step, items, keep
        trees = {name: ocp.args.PyTreeSave(tree) for name, tree in items.items()}
        with self._explained():
            self._manager.save(step, args=ocp.args.Composite(**trees), force=True)

    def raise_if_failed(self) -> None:
        """`check_for_errors` would hide the error from the thread that then deletes older ones."""
        if self._saving and not self._manager.is_saving_in_progress():
            self._wait()

    def should_preserve(self, saved: Sequence[Any], *, context: Any) -> list[bool]:
        """The manager asks this at each save, and deletes the others once the new one is whole."""
        steps = [checkpoint.step for checkpoint in saved]
        newest = sorted(steps)[-self._keep_newest :]
        return [step in newest or self._workdir.keep_mark(step).exists() for step in steps]

    def _seal(self) -> None:
        """The manager calls this when the items are written, before the folder gets its number."""
        assert self._saving
        step, items, keep = self._saving
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(items)):
            raise CctError(f"the weights at step {step} are not finite, and were not saved")
        folder = self._workdir.checkpoints / f"{step}.{UNFINISHED}"
        written = [path for path in folder.glob("*/**/*") if path.is_file() and path.name != MARKER]
        checksums = {name: checkpoints.checksum(tree) for name, tree in items.items()}
        record = self._provenance | {"step": step, "checksums": checksums}
        records.write(folder / self._workdir.checkpoint_file(step).name, record, sorted(written))
        if keep:
            (folder / self._workdir.keep_mark(step).name).touch()

    def _wait(self) -> None:
        with self._explained():
            self._manager.wait_until_finished()
        self._sweep()

    def _sweep(self) -> None:
        self._saving = None
        for pattern in (".partial-*", f"*.{UNFINISHED}"):
            for leftover in self._workdir.checkpoints.glob(pattern):
                shutil.rmtree(leftover, ignore_errors=True)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        step = self._saving and self._saving[0]
        try:
            yield
        except CctError:
            self._sweep()
            raise
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            self._sweep()
            raise CctError(
                f"could not save step {step} in {self._workdir.checkpoints}; the earlier "
                "checkpoints are intact, and the same command resumes from them. "
                f"Cause: {str(error)[:400]}"
            ) from error


class _MovableFolder(ocp.path.atomicity.AtomicRenameTemporaryPath):
    """Orbax writes the folder's path into its marker, and never reads it."""

    async def finalize(self) -> None:
        await super().finalize()
        Path(self.get_final(), MARKER).write_bytes(b"")
