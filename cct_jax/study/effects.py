"""Which comparisons a grid allows. Each is a weighted sum of arms, for `StudyScores`."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cct_jax.report.names import SCHEME_NAMES, display
from cct_jax.study import schemes
from cct_jax.study.grid import Cell, Setting, describe

Arm = tuple[Setting, str]  # a setting and a scheme: the cells that differ only in their seed
Contrast = dict[str, float]

FACTORIAL: dict[str, Contrast] = {
    "Clean prefix": {"clean_only": 0.5, "df": -0.5, "full": 0.5, "mask_only": -0.5},
    "Masked loss": {"mask_only": 0.5, "df": -0.5, "full": 0.5, "clean_only": -0.5},
    "Interaction": {"full": 1, "mask_only": -1, "clean_only": -1, "df": 1},
    "Full minus DF": {"full": 1, "df": -1},
}


class Effect(NamedTuple):
    where: str
    name: str
    terms: dict[Arm, float]
    is_interaction: bool = False  # a difference of differences is neither better nor worse


def scheme_effects(cells: Sequence[Cell]) -> list[Effect]:
    return [
        Effect(describe(setting), name, _terms(setting, weights), name == "Interaction")
        for setting in dict.fromkeys(cell.setting for cell in cells)
        for name, weights in _scheme_contrasts(cells).items()
    ]


def interactions(cells: Sequence[Cell], with_leak: bool) -> list[Effect]:
    """How each scheme effect changes with the leak, or else with each of the other axes."""
    return [
        Effect(label, name, _terms(after, weights) | _terms(before, weights, -1), True)
        for label, before, after, leak in _neighbours(cells)
        if leak == with_leak
        for name, weights in _scheme_contrasts(cells).items()
    ]


def axis_effects(cells: Sequence[Cell]) -> list[Effect]:
    """What each other axis does under each scheme."""
    return [
        Effect(label, display(scheme), {(after, scheme): 1, (before, scheme): -1})
        for label, before, after, _ in _neighbours(cells)
        for scheme in schemes_in(cells)
    ]


def schemes_in(cells: Sequence[Cell]) -> list[str]:
    return schemes.in_order(cell.scheme for cell in cells)


def _scheme_contrasts(cells: Sequence[Cell]) -> dict[str, Contrast]:
    present, factorial = schemes_in(cells), {}
    pairs = list(itertools.combinations(present, 2))
    if SCHEME_NAMES.keys() <= set(present):
        # An outside objective then stands against the two ends, and against other outside ones.
        halves, factorial = ("mask_only", "clean_only"), FACTORIAL
        pairs = [(a, b) for a, b in pairs if a not in halves and b not in SCHEME_NAMES]
    return factorial | {
        f"{display(after)} minus {display(before)}": {after: 1, before: -1}
        for before, after in pairs
    }


def _terms(setting: Setting, weights: Contrast, sign: int = 1) -> dict[Arm, float]:
    return {(setting, scheme): sign * weight for scheme, weight in weights.items()}


def _neighbours(cells: Sequence[Cell]) -> Iterator[tuple[str, Setting, Setting, bool]]:
    """Settings that differ on one axis: leaky against causal, or a value against the first."""
    causal = {cell.setting: cell.frame_causal for cell in cells}
    first_values = dict(pair for setting in reversed(causal) for pair in setting).items()
    for before, after in itertools.combinations(causal, 2):
        changed = [(key, value) for key, value in before if dict(after).get(key, value) != value]
        leak = causal[before] != causal[after]
        if len(changed) != 1 or not (leak or changed[0] in first_values):
            continue
        if leak and causal[after]:
            before, after = after, before
        shared = tuple(pair for pair in before if pair in after)
        names = (describe(tuple(p for p in side if p not in shared)) for side in (after, before))
        label = " minus ".join(names) + (f" ({describe(shared)})" if shared else "")
        yield label, before, after, leak
