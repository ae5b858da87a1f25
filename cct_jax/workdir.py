"""A run's folder: where each file lives, and who may write there.

config.json        the settings, with a format version
checkpoints/STEP/  see `training.checkpoints`
train_log.jsonl    a line a step: step, loss, grad_norm, and sometimes held_out_loss or skipped
tensorboard/
kernels.json       on a card with fused kernels, which of them the run uses, and why not the others
rollouts/NAME/     rollout.json, generated/, real/, preview.gif, preview.mp4, scores/
probes/NAME/       probe.json, influence.png, influence.pdf
metrics.json       a copy of the scores last asked for; its "rollout" names their folder
probe.json         a copy of the probe last asked for
report.html
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from cct_jax import files, settings
from cct_jax.config import RunConfig, training_identity
from cct_jax.errors import CctError, InputError, require
from cct_jax.formats import require_known_format, upgraded, write_record

NETWORK_KEYS = ("model.", "diffusion.")  # the settings that give stored weights their meaning


@dataclass(frozen=True)
class Workdir:
    root: Path

    config_file = property(lambda self: self.root / "config.json")
    checkpoints = property(lambda self: self.root / "checkpoints")
    kernels_file = property(lambda self: self.root / "kernels.json")
    train_log = property(lambda self: self.root / "train_log.jsonl")
    tensorboard = property(lambda self: self.root / "tensorboard")
    rollouts = property(lambda self: self.root / "rollouts")
    probes = property(lambda self: self.root / "probes")
    metrics_file = property(lambda self: self.root / "metrics.json")
    probe_file = property(lambda self: self.root / "probe.json")
    report = property(lambda self: self.root / "report.html")

    def saved_values(self) -> dict[str, Any]:
        """config.json as plain values: a run's, a study's or a consistency benchmark's."""
        require(self.config_file.is_file(), f"{self.root} is not a workdir: it has no config.json")
        try:
            values = files.read_json(self.config_file)
        except ValueError as error:
            raise InputError(f"{self.config_file} is not valid JSON: {error}") from error
        require_known_format(values, self.config_file)
        return upgraded({key: value for key, value in values.items() if key != "format_version"})

    def load_config(self) -> RunConfig:
        values = self.saved_values()
        for other in values.keys() & {"study", "consistency"}:
            raise InputError(f"{self.root} holds a {other} config, not a single run")
        return settings.build(RunConfig, values)

    def save_config(self, config: RunConfig) -> None:
        """Without the choice of checkpoint or video, which would mislead later commands."""
        lasting = settings.replace(config, {"rollout.checkpoint": -1, "rollout.video": ""})
        write_record(self.config_file, settings.as_dict(lasting))

    def checkpoint_steps(self) -> list[int]:
        names = (path.name for path in self.checkpoints.glob("*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def has_results(self) -> bool:
        """Until it has, its config may change: after running out of memory, say."""
        return bool(self.checkpoint_steps()) or self.rollouts.exists() or self.metrics_file.exists()

    def require_fits(self, config: RunConfig) -> None:
        """Refuses a folder whose files `config` would overwrite or misread."""
        require(not self.root.is_file(), f"--workdir {self.root} is a file, not a folder")
        if not self.config_file.exists():
            ours = (
                self.checkpoints,
                self.train_log,
                self.metrics_file,
                self.probe_file,
                self.report,
            )
            for path in filter(Path.exists, ours):
                raise InputError(
                    f"{self.root} has {path.name} but no config.json, so it is not a workdir; "
                    "choose another --workdir"
                )
            return
        if not self.has_results():
            return
        imported = self.checkpoint_steps() == [0]  # such weights fix only the network
        changes = self.differences(config, NETWORK_KEYS if imported else ("",))
        require(
            not changes,
            f"{self.root} holds a run with a different config: {changes}. "
            "Choose another --workdir, or give --workdir alone to use the saved config",
        )

    def differences(self, config: RunConfig, prefixes: tuple[str, ...]) -> str:
        """The settings under `prefixes` in which `config` trains otherwise than the saved one."""
        saved, wanted = training_identity(self.load_config()), training_identity(config)
        del wanted["data.path"]  # data may move: training compares the clips themselves
        return "; ".join(
            f"{key} is {_brief(saved[key])} there and {_brief(value)} here"
            for key, value in wanted.items()
            if key.startswith(prefixes) and saved.get(key, value) != value
        )

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """The system releases this lock if the process dies, so it is never stale."""
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.root / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise CctError(f"another process is using {self.root}") from None
        with held:
            yield


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
