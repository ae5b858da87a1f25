"""A study's report.html, from whichever cells have finished."""

from collections.abc import Sequence
from pathlib import Path

from cct_jax._support import files, part_names, settings
from cct_jax._support.wording import counted
from cct_jax.config import as_flat
from cct_jax.metrics.recordings import ONE_RECORDING
from cct_jax.report import control, leak, losses, notices
from cct_jax.report.draw.figures import Panel
from cct_jax.report.draw.page import Page
from cct_jax.report.draw.tables import Entry, Table
from cct_jax.report.draw.written import Report
from cct_jax.report.names import architecture, dataset_name, display
from cct_jax.report.published import CAVEAT
from cct_jax.report.run_scores import about_the_floor
from cct_jax.study import effects, inputs
from cct_jax.study.comparable import on_other_inputs
from cct_jax.study.config import StudyConfig
from cct_jax.study.grid import Cell, describe, group_by
from cct_jax.study.report import figures, findings, samples, setup, tables
from cct_jax.study.results import StudyScores
from cct_jax.study.tasks import Task
from cct_jax.workdir import records
from cct_jax.workdir.formats import Record
from cct_jax.workdir.log import read_log

MEANS = "Means over seeds; 95% intervals cover seeds and clips (with one seed, clips alone)."
BOLD = "Bold marks the best mean of a setting, which need not be a detectable difference."
DETECTED = (
    "An effect is bold where its 95% interval leaves out zero. It is paired on seeds and clips, so "
    "it can show where the scores' own intervals overlap."
)
FACTORIAL = (
    "Each change is averaged over the other's two states, and the interaction is the clean "
    "prefix's effect with the masked loss minus that without."
)
FIRST_EFFECT_COLUMN = 3
SHARE_A_RUN = ("rollout.", "eval.", "train.steps")


def write_report(study: StudyConfig, tasks: Sequence[Task], root: Path) -> Report:
    cells = [task.cell for task in tasks if task.result == "scores"]
    outdated = on_other_inputs(tasks)
    comparable = [task for task in tasks if task not in outdated]
    results = StudyScores(comparable)
    subtitle = (
        f"{len(results.features)} of {counted(len(cells), 'cell')} scored, from "
        f"{counted(len({task.run for task in tasks}), 'training run')} on "
        f"{', '.join(dict.fromkeys(dataset_name(cell.config.data) for cell in cells))}"
    )
    page = Page(root, root.resolve().name, subtitle)
    headline = _headline(study, results)
    if headline:
        compared = effects.scheme_effects(cells) or effects.axis_effects(cells)
        if said := findings.sentences(results, compared, headline[0]):
            page.text(" ".join(said))
            print(*said)
    _add_gaps(page, root, tasks, outdated)
    _add_notices(page, comparable, results)
    caption = "Where cells differ, each value is listed."
    page.table("setup", "What was run", caption, setup.in_brief(cells, results))
    if headline:
        _add_effects(page, cells, results, headline)
        _add_scores(page, results, headline)
        _add_control(page, results)
        samples.add_rollouts(page, results, headline[0])
    _add_probes(page, tasks)
    _add_training(page, tasks)
    caption = "The architectures, and the settings of training and sampling."
    page.table("table_2", "Table 2", caption, setup.hyperparameters(cells, results))

    page.section("Cells")
    rows: list[list[Entry]] = [
        [task.label, "to do" if task in outdated else task.status(), f"runs/{task.run}"]
        for task in tasks
    ]
    caption = "Each run's folder is an ordinary workdir, with a report of its own."
    page.table("cells", "Cells", caption, Table(["Cell", "Status", "Run"], rows))
    page.details("All settings", {"study": settings.as_dict(study)} | _settings_of(cells))
    return page.write()


def _settings_of(cells: Sequence[Cell]) -> dict[str, str]:
    """Each setting with all the values that it has in the cells, whatever the base config says."""
    configs = [as_flat(cell.config) for cell in cells]
    return {key: " | ".join(dict.fromkeys(str(c[key]) for c in configs)) for key in configs[0]}


def _headline(study: StudyConfig, results: StudyScores) -> list[str]:
    chosen = [name for name in study.metrics if name in results.metrics]
    distances = [name for name in results.metrics if results.metric(name).kind == "clips"]
    return chosen or distances or results.metrics[:1]


def _add_gaps(page: Page, root: Path, tasks: Sequence[Task], outdated: set[Task]) -> None:
    """What the report lacks, and how to get it."""
    if failed := [f"{t.label}: {r['error']}" for t in tasks if "error" in (r := t.record())]:
        page.notice("\n".join(["These failed, and are left out:", *failed]))
    again = f"To finish them: {notices.command(root)}"
    if waiting := sum(task.status() == "to do" for task in tasks):
        page.alert(f"{waiting} of {len(tasks)} tasks have not finished, and are left out. {again}")
    if outdated:
        page.alert(
            f"This report leaves out {counted(len(outdated), 'cell')} made from other clips or "
            f"weights than later ones. {again}"
        )
    damaged = [file for task in tasks for file in task.damaged_files()]
    if (root / inputs.RECORD).exists():
        damaged += records.damaged_files(root / inputs.RECORD, "inputs")
    if damaged:
        page.alert(notices.about_damage(root, list(dict.fromkeys(damaged))))


def _add_notices(page: Page, tasks: Sequence[Task], results: StudyScores) -> None:
    said: dict[str, list[Cell]] = {}
    for cell, path in results.score_files.items():
        for text in notices.about_the_clips(records.read(path, "scores")["rollout"]):
            said.setdefault(text, []).append(cell)
    for text, cells in said.items():
        some = len(cells) < len(results.score_files)
        where = "; ".join(dict.fromkeys(describe(cell.setting) for cell in cells))
        page.notice(f"{where}: {text}" if some else text)
    lacking = {name: why for t in tasks for name, why in t.record().get("lacking", {}).items()}
    for name, why in lacking.items():
        page.notice(f"{display(name)} was not scored in some or all cells: {why}")
    distances = [display(m) for m in results.metrics if results.metric(m).kind == "clips"]
    fewest = min((features.clips for features in results.features.values()), default=0)
    for text in notices.about_few_clips(distances, fewest):
        page.notice(text)
    if any(features.origin.count == 1 for features in results.features.values()):
        page.notice(ONE_RECORDING)
    if len(results.settings) > figures.MAX_PANELS:
        page.notice(f"Figures show the first {figures.MAX_PANELS} settings; tables show them all.")
    if any(len(seeds) == 1 for seeds in results.arms.values()):
        page.notice(
            "Some results rest on only one seed. Their intervals cover the choice of clips alone, "
            "and another seed can reverse a ranking. Give study.axes.seed three or more values."
        )


def _add_effects(page: Page, cells: list[Cell], results: StudyScores, metrics: list[str]) -> None:
    of_schemes = effects.scheme_effects(cells)
    factorial = any(effect.is_interaction for effect in of_schemes)
    kinds = {
        ("effects", "Effects of the scheme"): (
            of_schemes,
            FACTORIAL if factorial else "One scheme minus another.",
        ),
        ("effects_against_leak", "Effects against the leak"): (
            effects.interactions(cells, with_leak=True),
            "Each effect in a leaky model minus the same effect in a frame-causal one. If the "
            "scheme only repairs the leak, these favour the leaky model. Between backbones, more "
            "than the leak differs.",
        ),
        ("effects_of_axes", "Effects of the other axes"): (
            effects.axis_effects(cells),
            "One setting minus another, under each scheme.",
        ),
        ("effects_against_axes", "Effects against the other axes"): (
            effects.interactions(cells, with_leak=False),
            "Each effect of the scheme in one setting minus the same effect in another.",
        ),
    }
    found = {
        names: (table, caption)
        for names, (comparisons, caption) in kinds.items()
        if (table := tables.effect_table(results, comparisons, metrics)).rows
    }
    if not found:
        return
    page.section("Effects")
    page.text(
        "Each effect is a difference paired on seeds and on clips, with a 95% interval that covers "
        "both. Drift is the last segment minus the first. "
        "The intervals are not adjusted for their number: of twenty effects that do not exist, "
        "about one will seem to."
    )
    for (name, title), (table, caption) in found.items():
        if name == "effects":
            legend = "A point is hollow where its interval spans zero."
            page.figure("effects_plot", title, legend, figures.forest(table, FIRST_EFFECT_COLUMN))
        page.table(name, title, f"{caption} {DETECTED}", table)
    everything = [effect for comparisons, _ in kinds.values() for effect in comparisons]
    if (table := findings.sensitivity(results, everything, metrics)).rows:
        page.table("sensitivity", "What the study could have seen", findings.SENSITIVITY, table)


def _add_scores(page: Page, results: StudyScores, headline: list[str]) -> None:
    cited = False

    def add(name: str, title: str, caption: str, table: Table) -> None:
        nonlocal cited
        if table.cites_paper and not cited:
            page.text(CAVEAT)
        cited |= table.cites_paper
        page.table(name, title, f"{caption} {MEANS}", table)

    page.section("Scores")
    page.text("Tables and figures are numbered as in Wei and Zhou's paper.")
    caption = f"Scores of the whole rollout. {about_the_floor(_floors(results, headline))} {BOLD}"
    add("table_1", "Table 1", caption, tables.endpoints(results, headline))
    for index, metric in enumerate(headline):
        if panels := figures.segment_panels(results, metric):
            suffix, caption = (
                _suffix(metric) if index else "",
                f"{display(metric)} of each segment.",
            )
            extra = f" ({display(metric)})" if index else ""
            figure = figures.panel_grid(panels, shared=True)
            page.figure(f"figure_2{suffix}", f"Figure 2{extra}", f"{caption} {MEANS}", figure)
            add(f"table_3{suffix}", f"Table 3{extra}", caption, tables.by_segment(results, metric))
    if table := tables.norm_ablation(results, headline[0]):
        add("table_4", "Table 4", f"{display(headline[0])} with and without the leak.", table)
    if others := [name for name in results.metrics if name not in headline]:
        caption = "The other metrics, at each horizon."
        add("table_5", "Table 5", caption, tables.by_horizon(results, others))


def _floors(results: StudyScores, metrics: list[str]) -> list[Record]:
    stored = (records.read(path, "scores") for path in results.score_files.values())
    return [scores.get(name, {}).get("floor", {}) for scores in stored for name in metrics]


def _add_control(page: Page, results: StudyScores) -> None:
    paths = {
        cell: path.parent.with_name(control.RECORD) for cell, path in results.score_files.items()
    }
    found = {cell: records.read_if_whole(path, "control") for cell, path in paths.items()}
    rows = [[cell.label, *control.entries(r["score"])] for cell, r in found.items() if r]
    if rows:
        caption = f"{control.MEANING} Each cell's 95% interval covers its clips alone."
        page.table("control", "Control", caption, Table(["Cell", *control.COLUMNS], rows))


def _suffix(metric: str) -> str:
    if part_names.is_outside(metric):
        return f"_{part_names.title(metric)}_{files.digest(metric)[:6]}"
    return f"_{metric}"


def _add_probes(page: Page, tasks: Sequence[Task]) -> None:
    outputs = {t.cell: path for t in tasks if t.result == "probe" and (path := t.output())}
    by_name = group_by(outputs, lambda cell: architecture(cell.config.model))
    probes = {
        name if len(cells) == 1 else describe(cell.setting): records.read(outputs[cell], "probe")
        for name, cells in by_name.items()
        for cell in cells
    }
    if probes:
        page.section("Leak probe")
        leak.add_influence(page, "figure_3", "Figure 3", probes)


def _add_training(page: Page, tasks: Sequence[Task]) -> None:
    page.section("Training")
    caption = (
        "The four schemes on one window. Darker frames are noisier; the orange bar marks the "
        "frames in the loss."
    )
    page.figure("figure_1", "Figure 1", caption, figures.scheme_diagram(tasks[0].cell.config.data))
    runs = [first for first, *_ in group_by(tasks, lambda task: task.run).values()]
    panels, schemes = [], effects.schemes_in([task.cell for task in runs])
    for setting, group in group_by(runs, lambda task: task.cell.setting).items():
        series = []
        for scheme in effects.schemes_in([task.cell for task in group]):
            logs = [read_log(t.workdir.train_log) for t in group if t.cell.scheme == scheme]
            shade = figures.shade_of(scheme, schemes)
            series += losses.loss_series(logs, "loss", display(scheme), shade)
        trained = tuple(pair for pair in setting if not pair[0].startswith(SHARE_A_RUN))
        if series:
            panels.append(Panel(series, "step", "loss", describe(trained, ""), log_y=True))
    if panels:
        figure = figures.panel_grid(panels)
        page.figure("loss", "Loss", f"{losses.CAPTION} Means over seeds.", figure)
