"""What a study's paths lead to: the clips, the evaluation windows and the starting weights.

Results are found by these contents. inputs.json keeps them as they were last found, so that a
report or a dry run needs no data. jobs/seen/ has what the starting weights were trained on.
"""

import contextlib
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cct_jax._support import settings
from cct_jax._support.errors import CctError
from cct_jax.config import SOURCES, RunConfig, as_flat
from cct_jax.data.datasets import WITH_MOVES, Dataset, open_dataset
from cct_jax.pipeline.prepare import Comparison
from cct_jax.study.grid import Cell, group_by
from cct_jax.workdir import keys, lineage, records
from cct_jax.workdir.lineage import Lineage

RECORD = "inputs.json"
SEEN = "jobs/seen"


@dataclass(frozen=True)
class Inputs:
    source: str  # the fingerprint of the clips
    origin: str  # the checksum of the starting weights; empty for random ones
    ancestors: tuple[str, ...]  # the sets of clips that those weights were trained on
    left_out: tuple[str, ...] = ()  # the ancestors of every cell on these clips
    windows: str = ""  # the fingerprint of what is left to score

    @property
    def contents(self) -> dict[str, str]:
        return {"source": self.source, "origin": self.origin, "windows": self.windows}

    def comparison(self, root: Path) -> Comparison:
        contents = {"source": self.source, "windows": self.windows}
        return Comparison(Lineage(root / SEEN, self.left_out), contents, self.origin)


def name_of(config: RunConfig) -> str:
    """Equal for two configs that name their clips and starting weights alike."""
    return keys.identity(_as_named(config))


def name_of_data(config: RunConfig) -> str:
    return keys.identity(_as_named(config) | {"train.init_from": ""})


def last_found(root: Path) -> dict[str, Inputs]:
    """By `name_of`."""
    return {name: settings.build(Inputs, found) for name, (_, found) in _rows(root).items()}


def foresee(cells: Sequence[Cell], root: Path) -> dict[str, Inputs]:
    """The clips as they were last found, and the starting weights as they are now."""
    found = last_found(root)
    for name, config in _distinct(cells).items():
        if name in found and config.train.init_from:
            with contextlib.suppress(CctError):
                found[name] = replace(found[name], origin=_start(config, root).origin)
    return found


def resolve(cells: Sequence[Cell], root: Path) -> tuple[dict[str, Inputs], dict[str, str]]:
    """Prepares the data. By `name_of`: the inputs, and why any of them cannot be read now."""
    configs, before = _distinct(cells), last_found(root)
    opened = functools.cache(open_dataset)
    datasets: dict[str, Dataset] = {}
    found, unreadable = {}, {}
    for name, config in configs.items():
        try:
            start = _start(config, root, before.get(name))
            dataset = datasets[name] = opened(config.data, config.model.actions)
            others = tuple(clips for clips in start.clips if clips != dataset.fingerprint)
            replace(start, clips=others).save_seen(root / SEEN, dataset)
            found[name] = Inputs(dataset.fingerprint, start.origin, start.clips)
        except CctError as error:
            unreadable[name] = str(error)

    for names in group_by(found, lambda name: found[name].source).values():
        left_out = tuple(sorted({clips for name in names for clips in found[name].ancestors}))
        for alike in group_by(names, lambda name: configs[name].data).values():
            everyone = Lineage(root / SEEN, left_out).trained_on(datasets[alike[0]])
            windows = lineage.unseen(datasets[alike[0]], everyone).contents["windows"]
            for name in alike:
                found[name] = replace(found[name], left_out=left_out, windows=windows)

    if found:
        rows = {name: (_as_named(configs[name]), settings.as_dict(found[name])) for name in found}
        records.write(root / RECORD, {"inputs": list((_rows(root) | rows).values())})
    return before | found, unreadable


def _start(config: RunConfig, root: Path, before: Inputs | None = None) -> Lineage:
    """The runs that have started from a source need it no more, so it may have been deleted."""
    if not config.train.init_from:
        return Lineage(root / SEEN)
    if before and not lineage.source_of(config).checkpoint_steps():
        return Lineage(root / SEEN, before.ancestors, before.origin)
    return lineage.newest_of_source(config)[1]


def _distinct(cells: Sequence[Cell]) -> dict[str, RunConfig]:
    return {name_of(cell.config): cell.config for cell in cells}


def _as_named(config: RunConfig) -> keys.Key:
    paths = {"data.path": config.data.path, "train.init_from": config.train.init_from}
    tidied = {key: path and os.path.normpath(path) for key, path in paths.items()}
    sources = {key: value for key, value in as_flat(config).items() if key in SOURCES}
    # The moves of the built-in datasets are part of their clips, and other actions are not.
    own_actions = ("model.actions",) if config.data.name not in WITH_MOVES else ()
    return keys.settings_in(config, "data.", *own_actions) | sources | tidied


def _rows(root: Path) -> dict[str, tuple[keys.Key, dict]]:
    record = records.read_if_whole(root / RECORD, "inputs") or {"inputs": []}
    return {keys.identity(named): (named, found) for named, found in record["inputs"]}
