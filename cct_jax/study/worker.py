"""Does one run's tasks in a process of its own, so that no crash can stop the study."""

import os
import signal
import sys
import threading
import traceback
from pathlib import Path

import filelock

from cct_jax import pipeline, runtime
from cct_jax._support.errors import CctError, exit_on_error
from cct_jax.study.tasks import MODES, read_job, unrecorded


def run_job(job: Path) -> None:
    first = read_job(job)[0]
    if first.cell.config.train.deterministic:
        runtime.ask_for_determinism()
    runtime.use_compilation_cache()
    runtime.keep_freed_memory()
    # An interrupted study's worker may still be saving its checkpoint.
    with filelock.FileLock(job.with_suffix(".lock")):
        for task in unrecorded(job):
            try:
                config, modes = task.cell.config, MODES[task.result]
                results = pipeline.run(config, task.workdir.root, modes, task.comparison)
                task.succeed(getattr(results, task.result))
            except CctError as error:
                print(f"error: {error}", file=sys.stderr)
                task.fail(str(error))
            except Exception as error:
                traceback.print_exc()
                task.fail(f"{type(error).__name__}: {error}")
        if first.workdir.config_file.exists():
            with exit_on_error():
                pipeline.run(first.workdir.load_config(), first.workdir.root, ["report"])


def _stop_with_the_study() -> None:
    """The study holds the other end of standard input, which closes however the study ends."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the study's to handle
    threading.Thread(target=_stop_with_the_study, daemon=True).start()
    run_job(Path(sys.argv[1]))
