"""The training log: a JSON line a step, TensorBoard events and a progress bar."""

import json
import math
import os
import time

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tqdm import tqdm

from cct_jax.workdir import Workdir

SECONDS_BETWEEN_FLUSHES = 120  # of the events, since each waits for the disk


class TrainLog:
    """Opening it drops what was logged after `start`, since those steps will run again."""

    def __init__(self, workdir: Workdir, start: int, stop: int) -> None:
        workdir.train_log.touch()
        self._lines = workdir.train_log.open("r+b")
        self._lines.seek(self._bytes_up_to(start))
        self._lines.truncate()
        workdir.tensorboard.mkdir(exist_ok=True)
        # SummaryWriter pickles each value and hands it through two threads, a tenth of a fast step.
        self._events = EventsWriter(str(workdir.tensorboard.absolute() / "events"))
        restart = SessionLog(status=SessionLog.START)  # TensorBoard drops this step and later ones
        self._events.write_event(Event(wall_time=time.time(), step=start + 1, session_log=restart))
        self._flushed = -math.inf
        self._bar = tqdm(desc="train", initial=start, total=stop, unit="step", mininterval=1)
        self._shown: dict[str, float] = {}

    def write(self, step: int, values: dict[str, float]) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        record = {"step": step} | {name: finite.get(name) for name in values}
        self._lines.write(json.dumps(record).encode() + b"\n")
        event = Event(wall_time=time.time(), step=step)
        for name, value in finite.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._events.write_event(event)
        if time.monotonic() > self._flushed + SECONDS_BETWEEN_FLUSHES:
            self._events.flush()
            self._flushed = time.monotonic()
        self._show(finite)

    def sync(self) -> None:
        """Called before a checkpoint is saved, so that the log never ends before it."""
        self._lines.flush()
        os.fsync(self._lines.fileno())
        self._events.flush()

    def close(self) -> None:
        self._bar.close()
        self._events.close()
        self._lines.close()

    def _show(self, values: dict[str, float]) -> None:
        if "loss" in values:
            smoothed = self._shown.get("loss", values["loss"])
            self._shown["loss"] = smoothed + 0.05 * (values["loss"] - smoothed)
        if "held_out_loss" in values:
            self._shown["held_out"] = values["held_out_loss"]
        if "skipped" in values:
            self._shown["skipped"] = self._shown.get("skipped", 0) + 1
        self._bar.set_postfix(self._shown, refresh=False)
        if self._bar.update():
            self._lines.flush()

    def _bytes_up_to(self, step: int) -> int:
        size = 0
        for line in self._lines:
            if not line.endswith(b"\n") or (line.strip() and json.loads(line)["step"] > step):
                break
            size += len(line)
        return size
