"""The scores' part of a run's report, drawn from metrics.json."""

from collections.abc import Iterable, Sequence
from typing import Any

from cct_jax._support.part_names import is_outside
from cct_jax._support.wording import clips_from
from cct_jax.config import RunConfig
from cct_jax.metrics.features import Span
from cct_jax.metrics.recordings import ONE_RECORDING
from cct_jax.metrics.table import METRICS, metrics_among
from cct_jax.report.draw.figures import Panel, Series, line_figure
from cct_jax.report.draw.page import Page
from cct_jax.report.draw.tables import Entry, Number, Table, digits_for
from cct_jax.report.names import display, heading
from cct_jax.report.notices import OLD_WINDOWS, about_few_clips
from cct_jax.report.published import CAVEAT, Where, published
from cct_jax.workdir.formats import FROM_FRAME_0, Record

# The shade and line style of each set of clips.
STYLES = {
    "generated": (1, "-"),
    "real": (0, "--"),
    "floor": (0, ":"),
    "autoencoder": (5, "-."),
    "frozen": (2, "--"),
    "shuffled": (3, "--"),
}
FLOOR = (
    "The floor scores other real clips in place of the generated ones: sampling error alone "
    "for a distance between sets, and chance for a frame-by-frame metric."
)
AUTOENCODER = (
    "The autoencoder's row scores the true clips after encoding and decoding: what a model would "
    "score if its latents were exactly right."
)


def add_scores(page: Page, config: RunConfig, scores: dict[str, Any]) -> None:
    about = scores["protocol"]
    entries = {name: scores[name] for name in scores if metrics_among([name])}
    scored = {name: entry for name, entry in entries.items() if entry["value"] is not None}
    clips = clips_from(about["clips"], about.get("recordings"))
    basis = f"95% intervals over {clips}, all held out, for this one seed."
    page.section("Scores")
    if about.get("recordings") == 1:
        page.notice(ONE_RECORDING)
    for name in entries:
        if name not in scored:
            page.notice(f"{display(name)} was not scored: {entries[name]['reason']}")
    distances = [display(n) for n in scored if n in METRICS and METRICS[n].kind == "clips"]
    for notice in about_few_clips(distances, about["clips"]):
        page.notice(notice)

    if plain := {name: entry for name, entry in scored.items() if "controls" not in entry}:
        table = _score_table(config, plain, about["frames"])
        floor = about_the_floor(entry["floor"] for entry in plain.values())
        caption = f"{basis} Drift is the last segment minus the first. {floor}"
        if any("autoencoder" in entry for entry in plain.values()):
            caption += f" {AUTOENCODER}"
        page.table("scores", "Scores", caption + f" {CAVEAT}" * table.cites_paper, table)
        panels = [_segment_panel(n, e) for n, e in plain.items() if len(e["segments"]) > 1]
        if panels:
            caption = f"Each segment scored on its own; drift shows as a slope. {basis}"
            page.figure("segments", "Drift", caption, line_figure(panels))

    curves = scores["curves"]
    page.figure(
        "appearance",
        "Motion and colour",
        "Mean change between frames, shift of the mean colour since the context, and contrast, on "
        "pixels from 0 to 1. A rollout that freezes, tints or fades leaves the real curve.",
        line_figure([_curve_panel(name, curves[name]) for name in curves if name not in entries]),
    )
    if controlled := {name: entry for name, entry in scored.items() if "controls" in entry}:
        _add_consistency(page, controlled, curves, basis)


def about_the_floor(floors: Iterable[Record]) -> str:
    """What it is, and why any of `floors` is absent."""
    reasons = dict.fromkeys(floor["reason"] for floor in floors if "reason" in floor)
    return " ".join([FLOOR, *(f"It is absent here: {reason}." for reason in reasons)])


def add_comparisons(page: Page, records: Sequence[Record], shown: Record | None) -> None:
    """Every set of scores in the workdir. Those from frame 0 never share a table with others."""
    earlier = [record for record in records if record["rollout"]["windows"] == FROM_FRAME_0]
    current = [record for record in records if record not in earlier]
    caption = "All that were scored in this workdir. A study gives their paired differences."
    for name, title, text, group in (
        ("all_rollouts", "Other rollouts", caption, current),
        ("earlier_rollouts", "Rollouts from frame 0", OLD_WINDOWS, earlier),
    ):
        if len(group) > 1 or (group and group[0]["rollout"] != (shown or {}).get("rollout")):
            page.table(name, title, text, _comparison(group))


def _comparison(records: Sequence[Record]) -> Table:
    """Each under the settings and contents that tell it from the others."""
    described = [_described(record) for record in records]
    names = dict.fromkeys(key for chosen in described for key in chosen)
    varying = [key for key in names if len({str(d[key]) for d in described if key in d}) > 1]
    metrics = metrics_among(name for record in records for name in record)
    better = {m: r[m]["better"] for r in records for m in metrics if "better" in r.get(m, ())}
    rows: list[list[Entry]] = []
    for record, chosen in zip(records, described, strict=True):
        entries = [record.get(name, {}) for name in metrics]
        numbers = [number(entry, digits_for(entry.get("value") or 0)) for entry in entries]
        calls = Number(record["rollout"]["network_calls"], 0)
        label = ", ".join(f"{key}={chosen[key]}" for key in varying or ["step"] if key in chosen)
        rows.append([label, calls, *numbers])
    headings = (heading(name, better.get(name, "")) for name in metrics)
    return Table(["Rollout", "Network calls", *headings], rows)


def _described(record: Record) -> dict[str, Any]:
    made = record["rollout"]
    facts = {key: made[key] for key in ("step", "weights", "source", "windows")}
    facts["recordings"] = record["protocol"].get("recordings", record["protocol"]["clips"])
    weights = {
        f"{name} {'source' if is_outside(name) else 'weights'}": checksum[:8]
        for name in metrics_among(record)
        if (checksum := record[name].get("weights_sha256"))
    }
    return facts | made["data"] | made["settings"] | record["config"] | weights


def number(estimate: dict[str, Any], digits: int, **fields: Any) -> Number | None:
    if estimate.get("value") is None:
        return None
    return Number(estimate["value"], digits, *estimate["interval"], **fields)


def band(label: str, x: Any, estimates: Sequence[dict[str, Any]], *style: Any) -> Series:
    low, high = zip(*(estimate["interval"] for estimate in estimates), strict=True)
    return Series(label, x, [estimate["value"] for estimate in estimates], low, high, *style)


def _sources(entry: dict[str, Any]) -> dict[str, Any]:
    sources = {"generated": entry, **(entry.get("controls") or {"floor": entry["floor"]})}
    if "autoencoder" in entry:
        sources["autoencoder"] = entry["autoencoder"]
    return {name: block for name, block in sources.items() if block["value"] is not None}


def _score_table(config: RunConfig, entries: dict[str, Any], frames: int) -> Table:
    ends = sorted({frames, *(int(last) for e in entries.values() for last in e["horizons"])})
    places: list[Where] = [*(Span(1, last) for last in ends), "drift"]
    rows: list[list[Entry]] = []
    for name, entry in entries.items():
        for source, block in _sources(entry).items():
            by_end = block["horizons"] | {str(frames): block}
            estimates = [*(by_end.get(str(last), {}) for last in ends), block["drift"]]
            numbers = [
                number(
                    estimate,
                    digits_for(entry["value"]),
                    signed=where == "drift",
                    paper=published(config, name, where) if source == "generated" else None,
                )
                for where, estimate in zip(places, estimates, strict=True)
            ]
            rows.append([heading(name, entry["better"]), source, *numbers])
    return Table(["Metric", "Clips", *(f"Frames 1-{last}" for last in ends), "Drift"], rows)


def _segment_panel(name: str, entry: dict[str, Any]) -> Panel:
    x = [segment["frames"][1] for segment in entry["segments"]]
    series = [band(s, x, block["segments"], *STYLES[s]) for s, block in _sources(entry).items()]
    return Panel(series, "segment's last frame", "", heading(name, entry["better"]))


def _curve_panel(name: str, curve: dict[str, Any]) -> Panel:
    series = [
        Series(source, curve["frames"], line["value"], line["low"], line["high"], *STYLES[source])
        for source, line in curve.items()
        if source != "frames"
    ]
    return Panel(series, "generated frame", "", name.replace("_", " "))


def _add_consistency(
    page: Page, entries: dict[str, Any], curves: dict[str, Any], basis: str
) -> None:
    page.section("Temporal consistency")
    by_metric = [_sources(entry) for entry in entries.values()]
    rows: list[list[Entry]] = [
        [source, *(number(blocks[source], 3) for blocks in by_metric)] for source in by_metric[0]
    ]
    caption = (
        "On DINOv2 frame features. A frozen clip wins consistency and smoothness, so look for "
        f"values near those of the real clips. {basis}"
    )
    headings = (heading(name, entry["better"]) for name, entry in entries.items())
    page.table("consistency", "Consistency", caption, Table(["Clips", *headings], rows))
    if panels := [_curve_panel(name, curves[name]) for name in entries if name in curves]:
        page.figure("consistency_by_frame", "Frame by frame", basis, line_figure(panels))
