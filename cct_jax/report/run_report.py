"""A run's report.html. It reads only the workdir's files, and shows whichever stages are there."""

from pathlib import Path

from cct_jax._support import settings
from cct_jax._support.wording import clips_from, counted
from cct_jax.config import RunConfig, as_flat
from cct_jax.models.config import ModelConfig
from cct_jax.report import leak, losses
from cct_jax.report.control import add_control
from cct_jax.report.draw import animation
from cct_jax.report.draw.figures import Panel, line_figure
from cct_jax.report.draw.page import Page
from cct_jax.report.draw.tables import Entry, Table, digits_for
from cct_jax.report.draw.written import Report
from cct_jax.report.names import NO_EFFECT, architecture, dataset_name, display, scheme_of
from cct_jax.report.notices import about_the_clips
from cct_jax.report.run_scores import add_comparisons, add_scores, band, number
from cct_jax.report.stored import StoredResults
from cct_jax.report.watching import add_watching
from cct_jax.workdir import Workdir
from cct_jax.workdir.formats import Record
from cct_jax.workdir.log import read_log

CONTEXT_SHADES = {"true": 1, "shuffled": 3, "other_clip": 0}


def write_run_report(workdir: Path) -> Report:
    """It is titled by the first result that it shows, from that result's own record."""
    folder = Workdir(workdir)
    config = folder.load_config()
    stored = StoredResults(folder, config)
    trained_probe = stored.probe if stored.probe and stored.probe["checksum"] else None
    first = stored.scores or next(iter(stored.rollouts.values()), trained_probe)
    shown = stored.settings_of(first) if first else as_flat(config)
    newest = max(folder.checkpoint_steps(), default=None)
    step = first.get("rollout", first)["step"] if first else newest
    if step is not None:
        shown["train.steps"] = step
    config = settings.build(RunConfig, settings.merge({}, shown))

    page = Page(workdir, workdir.resolve().name, _subtitle(config, step))
    for notice in stored.damage:
        page.alert(notice)
    if newest not in (None, step):
        page.notice(
            f"The newest checkpoint is step {newest:,}; these results are of step {step:,}."
        )
    _add_rollouts(page, folder, stored)
    if stored.scores:
        add_scores(page, config, stored.scores)
        add_control(page, folder, stored.scores)
    add_comparisons(page, stored.all_scores, stored.scores)
    if stored.probe:
        _add_probe(page, stored.probe)
    add_watching(page, folder)
    _add_training(page, folder, newest or 0)
    page.details("All settings", shown)
    return page.write()


def _subtitle(config: RunConfig, step: int | None) -> str:
    model, data = architecture(config.model), dataset_name(config.data)
    if step == 0:
        return f"{model}; imported weights; {data}"
    progress = "no checkpoint yet" if step is None else f"trained to step {step:,}"
    if config.diffusion.process != "ddpm":
        model += f", {config.diffusion.process} process"
    if config.model.codec != "pixels":
        model += f", {display(config.model.codec)} codec"
    return f"{model}; {data}; {display(scheme_of(config))} scheme; seed {config.seed}; {progress}"


def _add_rollouts(page: Page, folder: Workdir, stored: StoredResults) -> None:
    if stored.rollouts:
        page.section("Rollouts")
    for index, (name, record) in enumerate(stored.rollouts.items(), 1):
        chosen = record["settings"]
        extra = record["refinement_calls"]
        steps = counted(chosen["steps"], f"{display(chosen['solver'])} step")
        caption = (
            f"{chosen['video'] or display(record['data']['name'])}. "
            f"Step {record['step']:,}, {record['weights']} weights, {chosen['protocol']} protocol, "
            f"{steps}: {counted(record['network_calls'], 'network call')}"
            f"{f' ({extra:,} of them refinement)' if extra else ''} for "
            f"{counted(chosen['horizon'], 'frame')}. Saved in rollouts/{name}."
        )
        title = "The scored rollout" if stored.scores and index == 1 else "The newest rollout"
        for notice in about_the_clips(record):
            page.notice(f"{title}: {notice}")
        real, generated = animation.load_clips(folder.rollouts / name, range(animation.CLIPS_SHOWN))
        rows = {"Truth": real, "Model": generated}
        page.rollouts(f"rollout_{index}", title, caption, rows, record["data"]["context"])


def _add_probe(page: Page, probe: Record) -> None:
    page.section("Leak probe")
    step = "" if probe["step"] is None else f" of step {probe['step']:,}"
    page.text(f"The {probe['settings']['method']} probe, on {probe['weights']} weights{step}.")
    model = architecture(settings.build(ModelConfig, probe["model"]))
    leak.add_influence(page, "influence", "Influence", {model: probe})
    if not (test := probe["context_test"]):
        return

    page.section("Use of context")
    for notice in about_the_clips(probe):
        page.notice(notice)
    lengths = test["context_frames"]

    def panel(key: str, y_label: str) -> Panel:
        series = [
            band(name.replace("_", " "), list(map(str, lengths)), line, CONTEXT_SHADES[name])
            for name, line in test[key].items()
        ]
        return Panel(series, "context frames", y_label)

    caption = (
        f"The loss on one frame at noise level {test['level']}, with its noise fixed, as its "
        f"context changes. 95% intervals over {clips_from(test['clips'], test.get('recordings'))}; "
        "the gaps are paired."
    )
    figure = line_figure([panel("loss", "loss"), panel("gap_to_true", "gap to true context")])
    page.figure("context_test", "Context test", caption, figure)

    digits = digits_for(test["loss"]["true"][-1]["value"]) + 1
    rows: list[list[Entry]] = []
    for name, gaps in test["gap_to_true"].items():
        low, high = gaps[-1]["interval"]
        verdict = "worse than true" if low > 0 else "better than true" if high < 0 else NO_EFFECT
        loss, gap = number(test["loss"][name][-1], digits), number(gaps[-1], digits, signed=True)
        rows.append([name.replace("_", " "), loss, gap, verdict])
    rows.insert(0, ["true", number(test["loss"]["true"][-1], digits), None, None])
    table = Table(["Context", "Loss", "Gap to true", "Reading"], rows)
    page.table("context_gaps", "Gaps", f"With all {lengths[-1]} context frames.", table)


def _add_training(page: Page, folder: Workdir, steps: int) -> None:
    log = read_log(folder.train_log)
    if lost := steps - len({record["step"] for record in log if record["step"] <= steps}):
        page.notice(f"{folder.train_log.name} has lost {lost:,} of the {steps:,} steps.")
    series = losses.loss_series([log], "loss", "training", 1)
    if not series:
        return
    series += losses.loss_series([log], "held_out_loss", "held out", 3)
    panels = [Panel(series, "step", "loss", log_y=True)]
    if norms := losses.loss_series([log], "grad_norm", "training", 1):
        panels.append(Panel(norms, "step", "gradient norm", log_y=True))
    page.section("Training")
    if skipped := sum("skipped" in record for record in log):
        page.notice(f"{skipped:,} of {len(log):,} steps were not finite, and were skipped.")
    page.figure("loss", "Loss", losses.CAPTION, line_figure(panels))
