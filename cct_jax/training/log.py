"""The training log: a JSON line a step, TensorBoard events and a progress bar."""

import json
import math
import os

from tqdm import tqdm

from cct_jax.workdir import Workdir


class TrainLog:
    """Opening it drops what was logged after `start`, since those steps will run again."""

    def __init__(self, workdir: Workdir, start: int, stop: int) -> None:
        # tensorboardX imports PyTorch if it can, and only training should wait for that.
        from cct_jax.training.events import EventFile

        workdir.train_log.touch()
        self._lines = workdir.train_log.open("r+b")
        self._lines.seek(self._bytes_up_to(start))
        self._lines.truncate()
        self._events = EventFile(workdir.tensorboard, start)
        self._bar = tqdm(desc="train", initial=start, total=stop, unit="step", mininterval=1)
        self._shown: dict[str, float] = {}

    def write(self, step: int, values: dict[str, float]) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        record = {"step": step} | {name: finite.get(name) for name in values}
        self._lines.write(json.dumps(record).encode() + b"\n")
        self._events.write(step, finite)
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
