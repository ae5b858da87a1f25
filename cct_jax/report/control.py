"""The part of a run's report on how the model follows its actions."""

import numpy as np

from cct_jax._support.wording import clips_from, counted
from cct_jax.report import notices
from cct_jax.report.draw.figures import filmstrip_figure
from cct_jax.report.draw.page import Page
from cct_jax.report.draw.tables import Entry, Table
from cct_jax.report.names import NO_EFFECT
from cct_jax.report.run_scores import number
from cct_jax.workdir import Workdir, records
from cct_jax.workdir.formats import Record

RECORD, PICTURES = "control.json", "actions.npy"  # in a rollout's folder
COLUMNS = ["True actions", "Another clip's", "Control", "Reading"]
MEANING = (
    "PSNR in dB of a rollout's first frames, from the same context and noise. Control is the "
    "paired difference."
)


def entries(score: Record) -> list[Entry]:
    low, high = score["interval"]
    verdict = "follows its actions" if low > 0 else "worse under its own" if high < 0 else NO_EFFECT
    beside = (number(score[name], 2) for name in ("true", "other"))
    return [*beside, number(score, 2, signed=True), verdict]


def add_control(page: Page, workdir: Workdir, scores: Record) -> None:
    if not (score := scores.get("control")):
        return
    page.section("Control")
    frames = counted(score["frames"], "frame")
    clips = clips_from(score["clips"], score.get("recordings"))
    caption = f"{MEANING} {frames}; 95% intervals over {clips}."
    page.table("control", "Control score", caption, Table(COLUMNS, [entries(score)]))

    path = workdir.rollouts / scores["rollout"]["name"] / RECORD
    if damaged := records.damaged_files(path, "control"):
        page.alert(notices.about_damage(workdir.root, damaged, ["--mode=evaluate"]))
        return
    strips = np.load(path.with_name(PICTURES))
    rows = dict(zip(records.read(path, "control")["labels"], strips, strict=True))
    has_context = bool(scores["protocol"]["context"])
    figure = filmstrip_figure(rows, range(not has_context, strips.shape[1] + (not has_context)))
    caption = "One held-out context, which ends at t = 0, continued as each action is held."
    page.figure("actions", "Each action", caption, figure)
