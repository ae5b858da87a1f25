"""Score against step, from what was watched during training."""

from collections.abc import Sequence

from cct_jax._support.wording import counted
from cct_jax.report.draw.figures import HOLLOW_POINTS, Panel, Series, line_figure
from cct_jax.report.draw.page import Page
from cct_jax.report.names import display, heading
from cct_jax.report.notices import command
from cct_jax.report.run_scores import band
from cct_jax.workdir import Workdir, watched
from cct_jax.workdir.formats import Record

BEST_SHADE = 3
SHADES = (1, 2, 4, 5, 6)  # of the series, from the newest back


def add_watching(page: Page, workdir: Workdir) -> None:
    every_series, chosen = watched.all_series(workdir), watched.chosen(workdir)
    if not every_series:
        return
    taken = [record for series in every_series for record in series]
    page.section("Scores during training")
    for name in dict.fromkeys(name for record in taken for name in record["lacking"]):
        missed = [record for record in taken if name in record["lacking"]]
        page.notice(
            f"{display(name)} was not scored at {len(missed):,} of {counted(len(taken), 'step')}. "
            f"At step {missed[-1]['step']:,}: {missed[-1]['lacking'][name]}"
        )
    for record in chosen:
        flags = ["--mode=evaluate", f"--config.rollout.checkpoint={record['step']}"]
        page.text(
            f"Step {record['step']:,} has the best {display(record['best'])}, and its checkpoint "
            f"is kept. To score it on other clips: {command(workdir.root, flags)}"
        )

    better = {name: s["better"] for record in taken for name, s in record["scores"].items()}
    panels = [
        Panel(_lines(name, every_series, chosen), "step", "", heading(name, direction))
        for name, direction in better.items()
    ]
    if not panels:
        return
    newest = [record for record in taken if record["scores"]][-1]
    caption = (
        f"Rollouts of {counted(newest['key']['rollout.horizon'], 'frame')} with "
        f"{newest['weights']} weights, from the same noise at every step. 95% intervals over "
        f"{len(newest['key']['clips']):,} held-out clips, apart from those of the final scores."
    )
    if len(every_series) > 1:
        caption += " The earlier lines had other clips or settings, and do not compare with it."
    page.figure("score_by_step", "Score against step", caption, line_figure(panels))


def _lines(
    name: str, every_series: Sequence[watched.Series], chosen: Sequence[Record]
) -> list[Series]:
    lines = []
    for age, series in enumerate(reversed(every_series)):
        if scored := [record for record in series if name in record["scores"]]:
            steps, scores = [r["step"] for r in scored], [r["scores"][name] for r in scored]
            label = f"until step {series[-1]['step']:,}" if age else "watched clips"
            lines.append(band(label, steps, scores, SHADES[age % len(SHADES)]))
    if best := [record for record in chosen if record["best"] == name]:
        steps, values = [r["step"] for r in best], [r["scores"][name]["value"] for r in best]
        lines.append(Series("best, and kept", steps, values, shade=BEST_SHADE, line=HOLLOW_POINTS))
    return lines
