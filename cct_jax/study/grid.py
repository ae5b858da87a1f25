"""Expands a study's axes into cells. Cells that train alike share a run."""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from cct_jax._support import files, part_names, settings
from cct_jax._support.errors import InputError, require
from cct_jax.config import PART_KEYS, SCHEMES, SOURCES, RunConfig, as_flat, training_identity
from cct_jax.report.draw.tables import ALL
from cct_jax.report.names import display, scheme_of
from cct_jax.study import schemes
from cct_jax.study.config import StudyConfig
from cct_jax.study.known_parts import KnownParts

MAX_CELLS = 2_000
NAMED_AXES = {
    "dataset": "data.name",
    "backbone": "model.backbone",
    "norm": "model.norm",
    "weighting": "scheme.weighting",
    "protocol": "rollout.protocol",
    "process": "diffusion.process",
    "codec": "model.codec",
    "objective": schemes.OBJECTIVE,
}
# Effects are taken between schemes and over seeds, so these are no part of a cell's setting.
_WITHIN_A_SETTING = ("scheme", schemes.OBJECTIVE, *SCHEMES["df"], "seed")
_PHRASES = {
    "data.name": "{}",
    "model.backbone": "{}",
    "model.norm": "{} norm",
    "scheme.weighting": "weighting {}",
    "rollout.protocol": "{} protocol",
    "diffusion.process": "{} process",
    "model.codec": "{} codec",
}

Setting = tuple[tuple[str, Any], ...]  # (dotted key, value) for each axis that tells cells apart


@dataclass(frozen=True)
class Cell:
    config: RunConfig
    setting: Setting = ()
    objective: str = ""  # what this study calls an outside one
    frame_causal: bool = False

    @property
    def scheme(self) -> str:
        return scheme_of(self.config, self.objective)

    @property
    def label(self) -> str:
        parts = [describe(self.setting, ""), display(self.scheme), f"seed {self.config.seed}"]
        return ", ".join(filter(None, parts))

    @cached_property
    def training(self) -> str:
        """Equal for the cells of one study that share a run."""
        sources = [value for key, value in as_flat(self.config).items() if key in SOURCES]
        return files.digest([training_identity(self.config), sources])

    @cached_property
    def key(self) -> str:
        """Equal for the cells of one study that an axis does not tell apart."""
        config = self.config
        sampling = [settings.as_dict(section) for section in (config.rollout, config.eval)]
        return files.digest([self.training, config.train.steps, config.model.kernels, sampling])


def describe(setting: Setting, otherwise: str = ALL) -> str:
    def phrase(key: str, value: Any) -> str:
        if key not in _PHRASES:
            return f"{key}={value}"
        return _PHRASES[key].format(display(value))

    return ", ".join(phrase(*pair) for pair in setting) or otherwise


def group_by[Item, Group: Hashable](
    items: Iterable[Item], key: Callable[[Item], Group]
) -> dict[Group, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def expand(base: RunConfig, study: StudyConfig, known: KnownParts | None = None) -> list[Cell]:
    """Seed by seed, so that a study which is cut short has whole comparisons."""
    known, axes = known or KnownParts(), _axes(study)
    varying = [key for key in axes if len(axes[key]) > 1 and key not in _WITHIN_A_SETTING]
    configs = list(map(known.pinned, _configs(base, study)))
    flats = list(map(as_flat, configs))
    short = schemes.short_names(flat[key] for flat in flats for key in PART_KEYS)
    cells = []
    for config, flat in zip(configs, flats, strict=True):
        setting = tuple((key, short.get(flat[key], flat[key])) for key in varying)
        objective = short.get(config.scheme.objective, "")
        cells.append(Cell(config, setting, objective, known.frame_causal(config.model)))
    # An axis that means nothing to a cell, as the norm to a DiT, neither repeats nor labels it.
    return [
        replace(first, setting=tuple(p for p in first.setting if all(p in c.setting for c in rest)))
        for first, *rest in group_by(cells, lambda cell: cell.key).values()
    ]


def require_unshadowed(base: RunConfig, study: StudyConfig, overridden: Iterable[str]) -> None:
    """Refuses a setting from the command line that an axis would replace."""
    given, configs = as_flat(base), list(map(as_flat, _configs(base, study)))
    for name in settings.flatten(study.axes):
        shadowed = SCHEMES["df"] if name == "scheme" else [NAMED_AXES.get(name, name)]
        for key in set(shadowed).intersection(overridden):
            require(
                all(config[key] == given[key] for config in configs),
                f"--config.{key} would have no effect, because study.axes.{name} sets it in every "
                f"cell; give --config.study.axes.{name} instead",
            )
    for key, _, option in (key.rpartition(".") for key in overridden):
        if key in PART_KEYS:
            wanted = part_names.options_for(given[key], given[key])[option]
            used = (part_names.options_for(given[key], config[key]) for config in configs)
            require(
                any(options.get(option, ...) == wanted for options in used),
                f"--config.{key}.{option} would have no effect, because an axis replaces it in "
                f"every cell; give it in the axis, as module:Name({option}=...)",
            )


def _configs(base: RunConfig, study: StudyConfig) -> list[RunConfig]:
    axes = _axes(study)
    size = math.prod(map(len, axes.values()))
    require(size <= MAX_CELLS, f"study.axes give {size:,} cells; the limit is {MAX_CELLS:,}")
    schemes.require_one_objective(base, axes)
    points = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    configs = [_configure(base, point, axes.get("scheme", ())) for point in points]
    for config, metric in itertools.product(configs, study.metrics):
        require(metric in config.eval.metrics, f"study.metrics: add {metric} to eval.metrics")
    return configs


@dataclass(frozen=True)
class _Axis:
    values: tuple[Any, ...]  # lets `settings` split a command line's "a,b"


def _axes(study: StudyConfig) -> dict[str, tuple[Any, ...]]:
    axes = {}
    for name, values in settings.flatten(study.axes).items():
        key = NAMED_AXES.get(name, name)
        require(key not in axes, f"study.axes gives {key} twice, under two names")
        axes[key] = settings.build(_Axis, {"values": values}).values
        require(axes[key], f"study.axes.{name} is empty; give at least one value")
    require(
        "scheme" not in axes or not axes.keys() & SCHEMES["df"].keys(),
        "study.axes sets the scheme twice: by name, and by its flags",
    )
    first = ["seed", *(key for key in NAMED_AXES.values() if key not in _WITHIN_A_SETTING)]
    order = [*first, *sorted(axes.keys() - {*first, *_WITHIN_A_SETTING}), *_WITHIN_A_SETTING]
    return {key: axes[key] for key in order if key in axes}


def _configure(base: RunConfig, point: dict[str, Any], scheme_axis: Sequence[str]) -> RunConfig:
    changes = dict(point)
    if "scheme" in changes:
        changes |= schemes.changes_for(str(changes.pop("scheme")), list(map(str, scheme_axis)))
    for key in changes.keys() & PART_KEYS:  # The same class in the base config lends its options.
        name, own = str(changes[key]), operator.attrgetter(key)(base)
        if lent := part_names.options_for(name, own):
            path, options, _ = part_names.parse(name)
            changes[key] = str(part_names.PartName(path, lent | options))
    try:
        config = settings.replace(base, changes)
    except InputError as error:
        where = ", ".join(f"{key}={value}" for key, value in point.items())
        raise InputError(f"study.axes, at {where}: {error}") from error
    require(not config.rollout.video, "a study scores held-out clips; unset rollout.video")
    require(config.model.codec != "latents", "a study scores pixels; give model.codec a decoder")
    # Training that stops at a step keeps its checkpoint, which rotation would otherwise delete.
    if 0 < config.rollout.checkpoint < config.train.steps:
        return settings.replace(config, {"train.steps": config.rollout.checkpoint})
    return config
