"""A study's effects in plain sentences, and the size of those that it may have missed."""

from collections.abc import Sequence
from dataclasses import replace

from cct_jax.report.draw.tables import ALL, Entry, Number, Table, digits_for
from cct_jax.report.names import display
from cct_jax.study.effects import Effect
from cct_jax.study.report.tables import effect_columns, verdict
from cct_jax.study.results import StudyScores
from cct_jax.study.statistics import Estimate

SENSITIVITY = (
    "For each effect with no detectable difference, the size that this study would have found four "
    "times in five, and how many seeds in all would halve that size. Both come from its own spread "
    "over seeds and clips, so with few seeds they are rough."
)
Found = tuple[Effect, Estimate]


def sentences(results: StudyScores, effects: Sequence[Effect], metric: str) -> list[str]:
    """How many effects were found, the largest of them, and how large the others may be."""
    found, name = _estimates(results, effects, metric), display(metric)
    if not found:
        return []
    detected = [pair for pair in found if not pair[1].spans_zero]
    missed = [pair for pair in found if pair[1].spans_zero]
    if len(found) == 1:
        said = [f"The study makes one comparison of {name} over the whole rollout."]
    else:
        said = [
            f"Of {len(found)} comparisons of {name} over the whole rollout, "
            f"{len(detected) or 'none'} {'show' if len(detected) > 1 else 'shows'} a difference."
        ]
    if detected:
        effect, estimate = max(detected, key=lambda pair: abs(pair[1].value))
        reading = verdict(estimate, "" if effect.is_interaction else results.metric(metric).better)
        opening = "The largest is" if len(detected) > 1 else "The difference is"
        said.append(f"{opening} {_stated(effect, estimate)}, which is {reading}.")
    if missed:
        effect, estimate = max(missed, key=lambda pair: pair[1].detectable(pair[1].seeds))
        opening = "The least certain is" if len(found) > 1 else "It finds no difference in"
        said.append(
            f"{opening} {_stated(effect, estimate)}, where an effect below about "
            f"{_size(estimate).text} could have been missed; {_remedy(estimate)}."
        )
    return said


def sensitivity(results: StudyScores, effects: Sequence[Effect], metrics: Sequence[str]) -> Table:
    missed = {
        title: [_reach(results.contrast(effect.terms, metric, where)) for effect in effects]
        for title, metric, where in effect_columns(results, metrics)
    }
    missed = {title: pairs for title, pairs in missed.items() if any(map(any, pairs))}
    rows: list[list[Entry]] = [
        [effect.where, effect.name, *(entry for pair in pairs for entry in pair)]
        for effect, *pairs in zip(effects, *missed.values(), strict=True)
    ]
    headings = ((title, part) for title in missed for part in ("size", "seeds"))
    return Table(["Setting", "Effect", *headings], [row for row in rows if any(row[2:])])


def _reach(estimate: Estimate | None) -> tuple[Entry, Entry]:
    """The size that could have been seen, and the seeds that would halve it."""
    if estimate is None or not estimate.spans_zero:
        return None, None
    if estimate.seeds == 1:
        return replace(_size(estimate), note="one seed only"), None
    if seeds := estimate.seeds_to_halve():
        return _size(estimate), Number(seeds, 0)
    return replace(_size(estimate), note="needs more clips"), None


def _estimates(results: StudyScores, effects: Sequence[Effect], metric: str) -> list[Found]:
    estimates = ((effect, results.contrast(effect.terms, metric, None)) for effect in effects)
    return [(effect, estimate) for effect, estimate in estimates if estimate]


def _stated(effect: Effect, estimate: Estimate) -> str:
    value, low, high = estimate[:3]
    number = Number(value, digits_for(low, high), low, high, signed=True)
    where = "" if effect.where == ALL else f" ({effect.where})"
    return f"{effect.name}{where}, at {number.text} {number.spread}"


def _size(estimate: Estimate) -> Number:
    size = estimate.detectable(estimate.seeds)
    return Number(size, max(digits_for(size) - 1, 0))


def _remedy(estimate: Estimate) -> str:
    if estimate.seeds == 1:
        return "that leaves out the seed, of which there is only one"
    if seeds := estimate.seeds_to_halve():
        return f"{seeds} seeds would halve that"
    return "halving that takes more clips, and not only more seeds"
