"""How this package uses Orbax, which is slow to import: one process at a time, and quietly."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Orbax logs a traceback for each error that it raises, and configures a bare root logger."""
    logger, was_bare = logging.getLogger("absl"), not logging.root.handlers
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
        if was_bare:
            del logging.root.handlers[:1]


with silenced():
    import orbax.checkpoint as ocp


def alone() -> ocp.options.MultiprocessingOptions:
    """Every process holds the whole state, so each reads or writes without the others."""
    process = jax.process_index()
    return ocp.options.MultiprocessingOptions(
        primary_host=process, active_processes={process}, barrier_sync_key_prefix=f"cct{process}"
    )


def handler(**options: Any) -> ocp.PyTreeCheckpointHandler:
    return ocp.PyTreeCheckpointHandler(multiprocessing_options=alone(), **options)


@silenced()
def read(item: Path, may_be_damaged: bool) -> Any:
    """Not through a CheckpointManager, which must not open a folder that another is writing."""
    arrays = _OneAtATime() if may_be_damaged else ocp.type_handlers.NumpyHandler()
    registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, arrays))
    reader = handler(type_handler_registry=registry)
    return ocp.Checkpointer(reader, multiprocessing_options=alone()).restore(item.absolute())


class _OneAtATime(ocp.type_handlers.NumpyHandler):
    """Reads that are still under way when another fails would each print a traceback."""

    async def deserialize(self, infos: Any, args: Any = None) -> Any:
        read_arrays = super().deserialize
        return [(await read_arrays([info]))[0] for info in infos]
