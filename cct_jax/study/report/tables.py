"""The study's tables: the paper's Tables 1, 3, 4 and 5, and the paired effects."""

from collections.abc import Sequence
from dataclasses import replace

from cct_jax.metrics.features import Span
from cct_jax.report.draw.tables import Entry, Number, Table, digits_for, mark_best
from cct_jax.report.names import NO_EFFECT, display
from cct_jax.report.published import Where, published
from cct_jax.study.effects import Arm, Effect
from cct_jax.study.grid import Setting, describe
from cct_jax.study.results import StudyScores
from cct_jax.study.statistics import Estimate

ACROSS = ("model.backbone", "model.norm", "data.name")  # the columns of Table 1
FLOORS = ("Floor", "Autoencoder")
Column = tuple[str, str, Where | None]  # a heading, a metric, and where it is measured


def endpoints(results: StudyScores, metrics: Sequence[str]) -> Table:
    """As in the paper: a row for each scheme, and a column for each metric, model and dataset."""
    across = {setting: _part(setting, ACROSS) for setting in results.settings}
    places = list(dict.fromkeys(across.values()))
    backbones = list(dict.fromkeys(_part(place, ACROSS[:2]) for place in places))
    places.sort(key=lambda place: backbones.index(_part(place, ACROSS[:2])))

    columns: list[Column] = [(results.heading(m), m, None) for m in metrics]
    found: dict[tuple[str, Entry], dict[Setting, Sequence[Entry]]] = {}
    for setting, place in across.items():
        rest = describe(tuple(pair for pair in setting if pair not in place))
        for _, scheme, *entries in _by_arm(results, [setting], columns).rows:
            found.setdefault((rest, scheme), {})[place] = entries

    rows: list[list[Entry]] = []
    for (rest, scheme), by_place in found.items():
        seeds = (seeds for seeds, *_ in by_place.values() if isinstance(seeds, Number))
        scores = (
            by_place[place][1 + index] if place in by_place else None
            for index in range(len(metrics))
            for place in places
        )
        rows.append([rest, scheme, min(seeds, key=lambda n: n.value, default=None), *scores])
    settings = list(dict.fromkeys(row[0] for row in rows))
    order = [*map(display, results.schemes), *FLOORS]
    rows.sort(key=lambda row: (settings.index(row[0]), order.index(str(row[1]))))
    tiers = [keys for keys in (ACROSS[:2], ACROSS[2:]) if any(_part(p, keys) for p in places)]
    headings = (
        (title, *(describe(_part(place, keys), "") for keys in tiers))
        for title, _, _ in columns
        for place in places
    )
    return Table(["Setting", "Scheme", "Seeds", *headings], rows)


def _part(setting: Setting, keys: Sequence[str]) -> Setting:
    return tuple((key, dict(setting)[key]) for key in keys if key in dict(setting))


def by_segment(results: StudyScores, metric: str) -> Table:
    columns = [*_segment_columns(results, metric), ("Drift", metric, "drift")]
    return _by_arm(results, results.settings, columns)


def by_horizon(results: StudyScores, metrics: Sequence[str]) -> Table:
    """A block of rows for each metric, since a column for each would not fit a page."""
    ends = {
        last
        for cell, features in results.features.items()
        for last in (*cell.config.eval.horizons, features.frames)
        if last <= features.frames
    }
    rows: list[list[Entry]] = []
    for metric in metrics:
        columns: list[Column] = [(f"Frames 1-{n}", metric, Span(1, n)) for n in sorted(ends)]
        block = _by_arm(results, results.settings, columns, floors=False)
        rows += [[results.heading(metric), *row] for row in block.rows]
    return Table(["Metric", *block.columns], rows)


def norm_ablation(results: StudyScores, metric: str) -> Table | None:
    """The U-Net's settings under DF and Full, if the study varies its norm."""
    settings = [
        setting
        for setting in results.settings
        if "model.norm" in dict(setting)
        and {(setting, "df"), (setting, "full")} <= results.arms.keys()
    ]
    if len({dict(setting)["model.norm"] for setting in settings}) < 2:
        return None
    columns = [*_segment_columns(results, metric), ("All frames", metric, None)]
    rows: list[list[Entry]] = []
    for setting in settings:
        df, full = (setting, "df"), (setting, "full")
        before, after = _rows(results, [df, full], columns, ablation=True)
        benefit = _effect(results, Effect("", "", {df: 1, full: -1}, True), metric, None)
        papers = [row[-1].paper for row in (before, after) if isinstance(row[-1], Number)]
        if benefit and len(papers) == 2 and papers[0] and papers[1]:
            benefit = replace(benefit, paper=papers[0] - papers[1])
        rows += [[describe(setting), *before, None], [describe(setting), *after, benefit]]
    headings = [title for title, _, _ in columns]
    return Table(["Setting", "Scheme", "Seeds", *headings, "DF minus Full"], rows)


def effect_columns(results: StudyScores, metrics: Sequence[str]) -> list[Column]:
    drifts = any(len(results.segments(arm)) > 1 for arm in results.arms)
    columns: list[Column] = []
    for metric in metrics:
        columns.append((results.heading(metric), metric, None))
        columns += [(f"{display(metric)} drift", metric, "drift")] if drifts else []
    return columns


def effect_table(results: StudyScores, effects: Sequence[Effect], metrics: Sequence[str]) -> Table:
    """Leaves out what cannot be paired: unfinished arms, and arms scored on different clips."""
    columns = effect_columns(results, metrics)
    rows: list[list[Entry]] = []
    for effect in effects:
        numbers = [_effect(results, effect, metric, where) for _, metric, where in columns]
        if any(numbers):
            seeds = set.intersection(*(set(results.arms[arm]) for arm in effect.terms))
            rows.append([effect.where, effect.name, Number(len(seeds), 0), *numbers])
    return Table(["Setting", "Effect", "Seeds", *(title for title, _, _ in columns)], rows)


def verdict(found: Estimate, better: str) -> str:
    """`better` is "lower" or "higher"; with anything else, the verdict is only a direction."""
    direction = "higher" if found.value > 0 else "lower"
    if found.spans_zero:
        reading = NO_EFFECT
    elif better in ("lower", "higher"):
        reading = "better" if direction == better else "worse"
    else:
        reading = direction
    return reading + ("; one seed only" if found.seeds == 1 else "")


def _effect(
    results: StudyScores, effect: Effect, metric: str, where: Where | None
) -> Number | None:
    found = results.contrast(effect.terms, metric, where)
    if found is None:
        return None
    # Less drift can come from a worse start, so it is not called better.
    neutral = effect.is_interaction or where == "drift"
    note = verdict(found, "" if neutral else results.metric(metric).better)
    digits = min(digits_for(found.low, found.high), _digits(results, [*effect.terms], metric) + 1)
    detected = not found.spans_zero
    return Number(found.value, digits, found.low, found.high, best=detected, signed=True, note=note)


def _digits(results: StudyScores, arms: Sequence[Arm], metric: str) -> int:
    means = (results.mean(arm, metric, None) for arm in arms)
    return digits_for(*(mean.value for mean in means if mean))


def _segment_columns(results: StudyScores, metric: str) -> list[Column]:
    spans = sorted({span for arm in results.arms for span in results.segments(arm)})
    return [(f"Frames {span.first}-{span.last}", metric, span) for span in spans]


def _by_arm(
    results: StudyScores,
    settings: Sequence[Setting],
    columns: Sequence[Column],
    floors: bool = True,
) -> Table:
    rows: list[list[Entry]] = []
    for setting in settings:
        arms = results.arms_of(setting)
        block = _rows(results, arms, columns)
        for title, score in zip(FLOORS, (results.floor, results.autoencoder), strict=True):
            floor: list[Entry] = []
            for _, metric, where in columns:
                value = score(arms[0], metric, where) if floors and where != "drift" else None
                floor.append(
                    None if value is None else Number(value, _digits(results, arms, metric))
                )
            block += [[title, None, *floor]] if any(floor) else []
        rows += [[describe(setting), *row] for row in block]
    return Table(["Setting", "Scheme", "Seeds", *(title for title, _, _ in columns)], rows)


def _rows(
    results: StudyScores, arms: Sequence[Arm], columns: Sequence[Column], ablation: bool = False
) -> list[list[Entry]]:
    """A row for each arm, with the best of each column marked."""

    def number(arm: Arm, metric: str, where: Where | None) -> Number | None:
        found = results.mean(arm, metric, where)
        if found is None:
            return None
        config = results.first_cell(arm).config
        paper = published(config, metric, where or results.whole(arm), ablation)
        digits, signed = _digits(results, arms, metric), where == "drift"
        return Number(found.value, digits, found.low, found.high, paper=paper, signed=signed)

    body: list[Sequence[Entry]] = []
    for _, metric, where in columns:
        numbers, better = (
            [number(arm, metric, where) for arm in arms],
            results.metric(metric).better,
        )
        ranked = better in ("lower", "higher") and where != "drift"
        body.append(mark_best(numbers, better == "higher") if ranked else numbers)
    return [
        [display(arm[1]), Number(len(results.arms[arm]), 0), *(column[row] for column in body)]
        for row, arm in enumerate(arms)
    ]
