"""The benchmark's report: Table 1, the controls and Figures 1 to 6, beside the paper's values."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cct_jax._support import settings
from cct_jax.consistency import published
from cct_jax.consistency.config import ConsistencyConfig
from cct_jax.consistency.published import METRICS, Scenario
from cct_jax.consistency.results import SWEEPS, Summaries, scenario
from cct_jax.consistency.scenes import MOTIONS
from cct_jax.consistency.strategies import STRATEGIES
from cct_jax.report.draw.figures import HOLLOW_POINTS, Panel, Series, bar_figure, line_figure
from cct_jax.report.draw.page import Page
from cct_jax.report.draw.tables import Entry, Number, Table, mark_best

LABELS = {
    "spatial": "Spatial only",
    "temporal": "Temporal attention",
    "bias": "Temporal + bias",
    "full": "Full pipeline",
    "no_signal": "Temporal attention, no signal",
    "one_frame": "Temporal attention, one-frame window",
    "blind_refinement": "Full pipeline, refined without context",
}
HEADINGS = ("Consistency ↑", "Identity ↑", "Smoothness ↓", "Trajectory ↑", "Gain")
AXIS_NAMES = {"frames": "frames", "dim": "feature dimension", "steps": "denoising steps"}
PAPER = published.TABLE_1 | published.SWEEPS
MISS = (
    f"† marks a miss: the two means are over {published.MISS_IN_STANDARD_ERRORS} standard errors "
    "of their difference apart."
)


def write_report(config: ConsistencyConfig, results: Summaries, workdir: Path) -> Path:
    shape = f"{config.frames} frames, {config.dim} dimensions, {config.steps} steps"
    page = Page(workdir, "Temporal consistency on synthetic scenes", f"{shape}, seed {config.seed}")
    page.notice(
        "This is a calibrated reconstruction of “In-Context Temporal Consistency Capability of "
        "Video Diffusion Models”, which does not state its update rule. The defaults of four "
        "constants (step_size, step_noise, refine_passes, refine_decay) were fitted to the paper's "
        "smooth-motion rows; nothing was fitted to the other rows or to the sweeps. No trained "
        "model takes part, so none of this is evidence about real video models."
    )
    _main_results(page, config, results)
    _controls(page, config, results)
    _sweeps(page, config, results)
    page.details("All settings", settings.as_dict(config))
    return page.write().path


def _number(results: Summaries, what: Scenario, metric: str) -> Number:
    ours, theirs = results[what][metric], PAPER.get((what, metric))
    return Number(
        ours.mean,
        digits=2 if metric == "smoothness" else 3,
        sd=ours.sd,
        paper=theirs.mean if theirs else None,
        missed=theirs is not None and theirs.is_missed_by(*ours),
    )


def _series(results: Summaries, along: Sequence[Scenario], metric: str, x: Any) -> Series:
    """One strategy's mean and standard deviation along some conditions."""
    mean, sd = (np.ravel([results[what][metric][part] for what in along]) for part in (0, 1))
    name = along[0].strategy
    return Series(LABELS[name], x, mean, mean - sd, mean + sd, list(STRATEGIES).index(name))


def _main_results(page: Page, config: ConsistencyConfig, results: Summaries) -> None:
    page.section("Four strategies")
    rows: list[list[Entry]] = []
    tallies = []
    for motion in MOTIONS:
        group = [scenario(config, name, motion=motion) for name in STRATEGIES]
        numbers = {m: [_number(results, what, m) for what in group] for m in METRICS}
        columns = [
            n if m == "gain" else mark_best(n, m != "smoothness") for m, n in numbers.items()
        ]
        for name, *entries in zip(STRATEGIES, *columns, strict=True):
            rows.append([motion.capitalize(), LABELS[str(name)], *entries])
        if compared := [n for column in numbers.values() for n in column if n.paper is not None]:
            tallies.append(f"{sum(not n.missed for n in compared)} of {len(compared)} {motion}")
    agreement = (
        f"{MISS} In agreement: {', '.join(tallies)}."
        if tallies
        else "The paper's values are left out, since its frames, dimension or steps differ."
    )
    caption = f"Mean ± standard deviation over {config.scenes:,} scenes, the best in bold. "
    table = Table(["Motion", "Strategy", *HEADINGS], rows)
    page.table("table_1", "Table 1", caption + agreement, table)

    def bars(metric: str, motions: Sequence[str]) -> list[Series]:
        groups = ([scenario(config, name, motion=m) for m in motions] for name in STRATEGIES)
        return [_series(results, group, metric, motions) for group in groups]

    spread = "Error bars span one standard deviation over scenes either way."
    figure = bar_figure([Panel(bars("consistency", MOTIONS), "motion", "consistency")])
    page.figure("figure_5", "Figure 5", f"Consistency for each motion. {spread}", figure)
    panels = [Panel(bars(m, ["smooth"]), "", "", h) for m, h in zip(METRICS, HEADINGS, strict=True)]
    caption = f"Every metric on smooth motion. {spread}"
    page.figure("figure_6", "Figure 6", caption, bar_figure(panels, len(panels)))


def _controls(page: Page, config: ConsistencyConfig, results: Summaries) -> None:
    page.section("Controls")
    page.text(
        "With no signal the denoiser sees neither the reference nor the targets, so any "
        "consistency it scores is noise copied from frame to frame. With a one-frame window every "
        "frame has the same amount of context, so a gain that vanishes there came from averaging "
        "over a growing past. Refinement without context spends the same extra steps without "
        "looking at other frames, so identity that it keeps does not come from them."
    )
    rows: list[list[Entry]] = []
    for name, label in LABELS.items():
        numbers = (_number(results, scenario(config, name), metric) for metric in METRICS)
        rows.append([label, *(replace(number, paper=None) for number in numbers)])
    caption = (
        f"Smooth motion; mean ± standard deviation over {config.scenes:,} scenes for the "
        f"strategies and {config.sweep_scenes:,} for the controls, which are not in the paper."
    )
    page.table("controls", "Controls", caption, Table(["Strategy", *HEADINGS], rows))


def _sweeps(page: Page, config: ConsistencyConfig, results: Summaries) -> None:
    page.section("Sweeps")
    fewest = min(config.scenes, config.sweep_scenes)
    band = f"Bands span one standard deviation either way, over at least {fewest:,} scenes."
    for number, (axis, field) in enumerate(SWEEPS.items(), 1):
        panels = [_sweep_panel(config, results, axis, field, metric) for metric in METRICS[:2]]
        caption = f"Consistency and identity against {AXIS_NAMES[axis]}, on smooth motion. {band}"
        if axis == "steps" and {Scenario("full", steps=n) for n in (2, 50)} <= results.keys():
            ours = [results[Scenario("full", steps=n)]["identity"].mean for n in (2, 50)]
            caption += (
                " The full pipeline's identity is {:.3f} at 2 steps and {:.3f} at 50; in the "
                "paper it stays between {:.3f} and {:.3f}."
            ).format(*ours, *published.FULL_IDENTITY_OVER_STEPS)
        page.figure(f"figure_{number}", f"Figure {number}", caption, line_figure(panels))

    frames = np.arange(1, config.profile_frames + 1)
    profiles = [
        _series(results, [scenario(config, name, frames=len(frames))], "identity_profile", frames)
        for name in STRATEGIES
    ]
    figure = line_figure([Panel(profiles, "frame", "identity")])
    page.figure("figure_4", "Figure 4", f"Identity of each frame. {band}", figure)

    rows: list[list[Entry]] = [
        [LABELS[what.strategy], *map(str, what[2:]), metric, _number(results, what, metric)]
        for what, metric in published.SWEEPS
        if what in results
    ]
    if rows:
        table = Table(["Strategy", "Frames", "Dimension", "Steps", "Metric", "Value"], rows)
        caption = f"The points of the sweeps that the paper's text quotes. {MISS}"
        page.table("sweep_points", "Quoted points", caption, table)


def _sweep_panel(
    config: ConsistencyConfig, results: Summaries, axis: str, field: str, metric: str
) -> Panel:
    values = sorted(set(getattr(config, field)))
    lines = [[scenario(config, name, **{axis: v}) for v in values] for name in STRATEGIES]
    series = [_series(results, line, metric, values) for line in lines]
    for shade, line in enumerate(lines):
        if quoted := [what for what in line if (what, metric) in PAPER]:
            x, y = [getattr(w, axis) for w in quoted], [PAPER[w, metric].mean for w in quoted]
            series.append(Series("Paper (hollow)", x, y, shade=shade, line=HOLLOW_POINTS))
    return Panel(series, AXIS_NAMES[axis], metric, log_x=True)
