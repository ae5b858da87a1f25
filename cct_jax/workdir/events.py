"""Scalars for TensorBoard. `SummaryWriter` would pickle each and hand it through two threads."""

import math
import time
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

SECONDS_BETWEEN_FLUSHES = 120  # each one waits for the disk


class EventFile:
    """A new file in `folder`, which hides what earlier ones hold after step `start`."""

    def __init__(self, folder: Path, start: int) -> None:
        folder.mkdir(exist_ok=True)
        self._writer = EventsWriter(str(folder.absolute() / "events"))
        self._flushed = -math.inf
        restart = SessionLog(status=SessionLog.START)
        self._writer.write_event(Event(wall_time=time.time(), step=start + 1, session_log=restart))

    def write(self, step: int, values: dict[str, float]) -> None:
        event = Event(wall_time=time.time(), step=step)
        for name, value in values.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._writer.write_event(event)
        if time.monotonic() > self._flushed + SECONDS_BETWEEN_FLUSHES:
            self.flush()

    def flush(self) -> None:
        self._writer.flush()
        self._flushed = time.monotonic()

    def close(self) -> None:
        self._writer.close()
