"""Runs jobs in processes of their own, which compile side by side and then take turns.

A job that hangs or crashes costs only its own result. `multiprocessing` is not used to start
them, since it would run the user's script again in each.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

Job = Callable[[], Any]  # it and its result must pickle

_parent: Connection | None = None  # set in a job's process, until the job has its turn


class Failure(NamedTuple):
    kind: Literal["raised", "crashed", "hung"]
    message: str


def take_turn() -> None:
    """Waits until this job has the machine to itself, which it then keeps until it ends."""
    global _parent
    if _parent:
        parent, _parent = _parent, None
        parent.send(("ready", None))
        parent.recv()


def side_by_side(
    jobs: Sequence[Job],
    at_once: int,
    seconds_to_prepare: float,
    seconds_a_turn: float,
    environment: Mapping[str, str] | None = None,
) -> Iterator[Any]:
    """Each job's result or `Failure`, in order. A job prepares until it calls `take_turn`."""
    for first in range(0, len(jobs), at_once):
        with contextlib.ExitStack() as stack:
            children = [
                stack.enter_context(contextlib.closing(_Child(job, environment or {})))
                for job in jobs[first : first + at_once]
            ]
            started = time.monotonic()
            states = [child.listen(started, seconds_to_prepare) for child in children]
            for child, (state, result) in zip(children, states, strict=True):
                yield child.run_turn(seconds_a_turn) if state == "ready" else result


class _Child:
    def __init__(self, job: Job, environment: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"import {__name__} as m; m._serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
            )
        self._connection = Connection(ours.detach())
        self._send(job)

    def run_turn(self, seconds: float) -> Any:
        self._send("go")
        return self.listen(time.monotonic(), seconds)[1]

    def listen(self, since: float, seconds: float) -> tuple[str, Any]:
        """("ready", None), or ("done", result) once the process has let go of the device."""
        try:
            if self._connection.poll(max(since + seconds - time.monotonic(), 0)):
                state, result = self._connection.recv()
            else:
                state, result = "done", Failure("hung", f"no answer in {seconds:g} s")
        except (EOFError, ConnectionError):
            code = self._process.wait()
            self._output.seek(0)
            last_line = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
            state, result = "done", Failure("crashed", f"exit code {code} {last_line}".strip())
        if state == "done":
            self.close()
        return state, result

    def close(self) -> None:
        self._process.kill()
        self._process.__exit__(None, None, None)
        self._connection.close()
        self._output.close()

    def _send(self, message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `listen` reports its death
            self._connection.send(message)


def _serve(descriptor: int) -> None:
    global _parent
    _parent = parent = Connection(descriptor)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    try:
        result = parent.recv()()
    except Exception as error:
        result = Failure("raised", f"{type(error).__name__}: {error}")
    parent.send(("done", result))


def _end_with_the_parent() -> None:
    """The parent holds the other end of standard input, which closes however the parent ends."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
