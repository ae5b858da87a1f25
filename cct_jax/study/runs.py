"""Finds a cell's run among a study's folders by what each records, whatever it is called."""

import contextlib
import itertools
import re
from collections import defaultdict
from pathlib import Path

from cct_jax._support import files, part_names
from cct_jax._support.errors import CctError
from cct_jax.config import RunConfig, training_identity
from cct_jax.study.grid import Cell
from cct_jax.study.inputs import Inputs, name_of
from cct_jax.workdir import Workdir, lineage


class StoredRuns:
    def __init__(self, root: Path) -> None:
        self._folder = root / "runs"
        self._by_settings: dict[str, dict[Workdir, RunConfig]] = defaultdict(dict)
        for workdir in map(Workdir, sorted(self._folder.glob("*/"))):
            with contextlib.suppress(CctError):  # the cell that needs such a run names the fault
                config = workdir.load_config()
                self._by_settings[files.digest(training_identity(config))][workdir] = config

    def name_for(self, cell: Cell, inputs: Inputs | None) -> str:
        """Without `inputs`, a run can only be told by the paths that it was given."""
        config, trained_with = cell.config, training_identity(cell.config)
        alike = self._by_settings[files.digest(trained_with)]
        # An earlier release trained again for each spelling of a path.
        for workdir in sorted(alike, key=lambda run: _paths(alike[run]) != _paths(config)):
            saved = alike[workdir]
            if _holds(workdir, inputs, config) if inputs else name_of(saved) == name_of(config):
                return workdir.root.name

        names = (part_names.title(config.data.name), part_names.title(config.model.backbone))
        words = "-".join(word[:40] for word in (*names, cell.scheme, f"seed{config.seed}"))
        contents = [inputs.source, inputs.origin] if inputs else [name_of(config)]
        for attempt in itertools.count():
            name = re.sub(
                r"[^\w-]", "_", f"{words}-{files.digest([trained_with, contents, attempt])}"
            )
            workdir = Workdir(self._folder / name)
            if workdir not in alike or not any(workdir.checkpoint_records()):
                break
        return name


def origin_of(workdir: Workdir, config: RunConfig) -> str:
    """The checksum of the weights that a run started from, or UNKNOWN.

    Formats before 3 do not record it. Such a run took the newest checkpoint that its source had
    when it began, and both folders record those times.
    """
    origin = lineage.of_run(workdir).origin
    if origin != lineage.UNKNOWN:
        return origin
    source, saved = lineage.source_of(config), lineage.source_of(workdir.load_config())
    events = " ".join(path.name for path in workdir.tensorboard.glob("events.out.tfevents.*"))
    began = min(map(int, re.findall(r"tfevents\.(\d+)", events)), default=0)
    if config.train.init_from and source.root.resolve() == saved.root.resolve():
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
            for record in source.checkpoint_records():
                orbax = source.checkpoints / str(record["step"]) / "params/_CHECKPOINT_METADATA"
                if files.read_json(orbax)["commit_timestamp_nsecs"] < began * 10**9:
                    return record["checksums"]["params"]
    return lineage.UNKNOWN


def _holds(workdir: Workdir, inputs: Inputs, config: RunConfig) -> bool:
    record = next(workdir.checkpoint_records(), None)
    same_clips = record is not None and record["data_fingerprint"] == inputs.source
    return same_clips and origin_of(workdir, config) == inputs.origin


def _paths(config: RunConfig) -> tuple[str, str]:
    return config.data.path, config.train.init_from
