"""A run's report.html. It reads only the workdir's files, and shows whichever stages are there."""

from pathlib import Path
from typing import Any

from cct_jax import files, settings
from cct_jax.formats import upgraded
from cct_jax.models.config import ModelConfig
from cct_jax.report import animation, leak, losses
from cct_jax.report.figures import Panel, line_figure
from cct_jax.report.names import NO_EFFECT, OTHER_DATA, architecture, display, scheme_of
from cct_jax.report.page import Page
from cct_jax.report.run_scores import add_comparison, add_scores, band, number
from cct_jax.report.tables import Entry, Table, digits_for
from cct_jax.workdir import Workdir

CLIPS_SHOWN = 6
CONTEXT_SHADES = {"true": 1, "shuffled": 3, "other_clip": 0}


def write_run_report(workdir: Path) -> Path:
    folder = Workdir(workdir)
    config = folder.load_config()
    scores, probe = (
        files.read_json(path) if path.exists() else None
        for path in (folder.metrics_file, folder.probe_file)
    )
    steps = folder.checkpoint_steps()
    origin = "imported" if steps == [0] else display(config.data.name)
    subtitle = (
        f"{architecture(config.model)}; {origin}; "
        f"{display(scheme_of(config))} scheme; seed {config.seed}; "
        + (f"trained to step {steps[-1]:,}" if steps else "no checkpoint yet")
    )
    page = Page(workdir, workdir.resolve().name, subtitle)
    _add_rollouts(page, folder, scores)
    if scores:
        scored = {f"data.{key}": value for key, value in scores["rollout"]["data"].items()} | {
            "train.steps": scores["rollout"]["step"],
            "rollout.horizon": scores["protocol"]["frames"],
            "eval.segment": scores["protocol"]["segment"],
        }
        add_scores(page, settings.replace(config, scored), scores)
        if others := sorted(folder.rollouts.glob("*/scores/[!.]*.json")):
            add_comparison(page, [files.read_json(path) for path in others])
    if probe:
        _add_probe(page, probe)
    _add_training(page, folder)
    page.details("All settings", settings.as_dict(config))
    return page.write()


def _add_rollouts(page: Page, folder: Workdir, scores: Any) -> None:
    """The rollout that was scored last, and the newest one if that is another."""
    found = sorted(folder.rollouts.glob("*/rollout.json"), key=lambda path: path.stat().st_mtime)
    records = {record["name"]: record for record in map(files.read_json, found[-1:])}
    scored = {scores["rollout"]["name"]: scores["rollout"]} if scores else {}
    if scored | records:
        page.section("Rollouts")
    for index, (name, record) in enumerate((scored | records).items(), 1):
        chosen = record["settings"]
        extra = record["refinement_calls"]
        caption = (
            f"{chosen['video'] or display(record['data']['name'])}. "
            f"Step {record['step']:,}, {record['weights']} weights, {chosen['protocol']} protocol, "
            f"{chosen['steps']} {chosen['solver']} steps: {record['network_calls']:,} network calls"
            f"{f' ({extra:,} of them refinement)' if extra else ''} for {chosen['horizon']:,} "
            f"frames. Saved in rollouts/{name}."
        )
        if record["other_data"]:
            page.notice(f"rollouts/{name}: {OTHER_DATA}.")
        rows = {
            label: animation.load_clips(folder.rollouts / name / kind, range(CLIPS_SHOWN))
            for label, kind in (("Truth", "real"), ("Model", "generated"))
        }
        title = "The scored rollout" if name in scored else "The newest rollout"
        page.rollouts(f"rollout_{index}", title, caption, rows, record["data"]["context"])


def _add_probe(page: Page, probe: dict[str, Any]) -> None:
    page.section("Leak probe")
    step = "" if probe["step"] is None else f" of step {probe['step']:,}"
    page.text(f"The {probe['settings']['method']} probe, on {probe['weights']} weights{step}.")
    model = architecture(settings.build(ModelConfig, upgraded(probe["model"])))
    leak.add_influence(page, "influence", "Influence", {model: probe})
    if not (test := probe["context_test"]):
        return

    page.section("Use of context")
    lengths = test["context_frames"]

    def panel(key: str, y_label: str) -> Panel:
        series = [
            band(name.replace("_", " "), list(map(str, lengths)), line, CONTEXT_SHADES[name])
            for name, line in test[key].items()
        ]
        return Panel(series, "context frames", y_label)

    caption = (
        f"The loss on one frame at noise level {test['level']}, with its noise fixed, as its "
        f"context changes. 95% intervals over {test['clips']:,} clips; the gaps are paired."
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


def _add_training(page: Page, folder: Workdir) -> None:
    log = losses.read_log(folder.train_log)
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
