"""The study's own figures: the four schemes, drift by segment, and the effects."""

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from cct_jax.config import SCHEMES
from cct_jax.data.config import DataConfig
from cct_jax.report.draw import figures
from cct_jax.report.draw.figures import Panel, Series
from cct_jax.report.draw.tables import Number, Table
from cct_jax.report.names import SCHEME_NAMES, display
from cct_jax.study.grid import describe
from cct_jax.study.results import StudyScores

SUPERVISED = "#e69f00"
MAX_PANELS = 18  # settings that a figure shows


def shade_of(scheme: str, schemes: list[str]) -> int:
    """The paper's four keep their colours, whichever of them a study has."""
    return list(dict.fromkeys([*SCHEME_NAMES, *schemes])).index(scheme)


@mpl.rc_context(figures.STYLE)
def scheme_diagram(data: DataConfig) -> Figure:
    figure, all_axes = figures.grid(len(SCHEME_NAMES), 2, (3.3, 0.8))
    levels = np.random.default_rng(0).uniform(0.35, 1, data.window)
    frames = np.arange(data.window)
    for axes, (scheme, title) in zip(all_axes, SCHEME_NAMES.items(), strict=True):
        flags = SCHEMES[scheme]
        clean = flags["scheme.clean_prefix"] & (frames < data.context)
        greys = mpl.colormaps["Greys"](np.where(clean, 0, levels))
        axes.bar(frames, 1, 0.86, color=greys, edgecolor=figures.GREY, linewidth=0.6)
        first = data.context if flags["scheme.mask_prefix_loss"] else 0
        axes.fill_between([first - 0.43, data.window - 0.57], -0.4, -0.2, color=SUPERVISED)
        axes.set(title=title, ylim=(-0.45, 1.05))
        axes.set_axis_off()
    return figure


def panel_grid(panels: list[Panel], shared: bool = False) -> Figure:
    """With `shared`, all panels have one range of scores."""
    figure = figures.line_figure(panels[:MAX_PANELS], columns=2 if len(panels) == 4 else 3)
    if shared:
        lows, highs = zip(*(axes.get_ylim() for axes in figure.axes), strict=True)
        for axes in figure.axes:
            axes.set_ylim(min(lows), max(highs))
    return figure


def segment_panels(results: StudyScores, metric: str) -> list[Panel]:
    panels = []
    for setting in results.settings[:MAX_PANELS]:
        series = []
        for arm in results.arms_of(setting):
            means = {span.last: results.mean(arm, metric, span) for span in results.segments(arm)}
            if points := [(x, *mean[:3]) for x, mean in means.items() if mean]:
                x, y, low, high = zip(*points, strict=True)
                line = "--" if arm[1] == "df" else "-"
                shade = shade_of(arm[1], results.schemes)
                series.append(Series(display(arm[1]), x, y, low, high, shade, line))
        floors = {span.last: results.floor(arm, metric, span) for span in results.segments(arm)}
        if series and None not in floors.values():
            series.append(Series("Floor", [*floors], [*floors.values()], shade=7, line=":"))
        if series:
            title = describe(setting, "")
            panels.append(Panel(series, "segment's last frame", results.heading(metric), title))
    return panels


@mpl.rc_context(figures.STYLE)
def forest(effects: Table, column: int) -> Figure:
    """One line for each row of an effect table, filled where its interval leaves out zero."""
    settings = list(dict.fromkeys(row[0] for row in effects.rows))[:MAX_PANELS]
    rows = [row for row in effects.rows if row[0] in settings]
    labels = [f"{row[0]}: {row[1]}" if len(settings) > 1 else str(row[1]) for row in rows]
    size = (5.5 + 0.07 * max(map(len, labels)), 0.8 + 0.24 * len(rows))
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.add_subplot()
    for y, row in enumerate(rows):
        if isinstance(found := row[column], Number) and None not in (found.low, found.high):
            ends, shade = (
                np.array([found.low, found.high]),
                figures.colour(1 + settings.index(row[0])),
            )
            fill = "white" if ends.prod() <= 0 else shade
            axes.plot(ends, [y, y], color=shade)
            axes.plot(found.value, y, "o", color=shade, markerfacecolor=fill, markersize=5.5)
    axes.set_yticks(range(len(labels)), labels)
    axes.axvline(0, color=figures.GREY, linewidth=1)
    axes.set(xlabel=f"change in {effects.names[column]}", ylim=(len(labels) - 0.5, -0.5))
    axes.grid(visible=False, axis="y")
    return figure
