"""A study's findings in words, the effects that it could have seen, and its tables in LaTeX."""

import re
import subprocess

import numpy as np
import pytest
from scipy import stats

from cct_jax.config import SCHEMES
from cct_jax.study import effects, runner
from cct_jax.study.report import figures, findings
from cct_jax.study.results import StudyScores
from cct_jax.study.statistics import Estimate
from tests.study.helpers import make_base, planted, simulate


@pytest.mark.parametrize("seeds", [2, 3, 8])
def test_the_detectable_effect_is_found_four_times_in_five(seeds):
    estimate, rng = Estimate(0, -1, 1, seeds, seed_spread=2.0), np.random.default_rng(0)

    def share_found(effect, count):
        studies = rng.normal(effect, 2.0, (20_000, count))
        return np.mean(stats.ttest_1samp(studies, 0, axis=1).pvalue < 0.05)

    size, more = estimate.detectable(seeds), estimate.seeds_to_halve()
    assert share_found(size, seeds) == pytest.approx(0.8, abs=0.01)
    assert share_found(size / 2, more - 1) < 0.8 < share_found(size / 2, more) + 0.01


def test_more_seeds_cannot_halve_what_the_clips_cause():
    assert Estimate(0, -1, 1, 3, 0.1, clip_error=1.0, clips=50).seeds_to_halve() is None


def test_findings_name_the_largest_effect_and_the_least_certain(tmp_path):
    def score(config, metric, span):
        by_seed = config.scheme.mask_prefix_loss * (1 - config.scheme.clean_prefix) * config.seed
        return planted(config, metric, span) + 9 * by_seed

    axes = {"scheme": ("df", "mask_only", "full"), "seed": (0, 1, 2)}
    _, tasks = simulate(tmp_path, make_base(), axes, score)
    compared = effects.scheme_effects([task.cell for task in tasks])
    count, largest, least = findings.sentences(StudyScores(tasks), compared, "psnr")
    assert count == "Of 3 comparisons of PSNR over the whole rollout, 1 shows a difference."
    assert largest == "The difference is Full minus DF, at +3.51 [+3.51, +3.51], which is better."
    assert least.endswith("below about 29.4 could have been missed; 6 seeds would halve that.")
    rows = findings.sensitivity(StudyScores(tasks), compared, ["psnr"]).to_records()
    assert [row["Effect"] for row in rows] == ["Mask-only minus DF", "Full minus Mask-only"]
    assert [row["PSNR ↑ size"] for row in rows] == pytest.approx([29.4] * 2, abs=0.05)
    assert [row["PSNR ↑ seeds"] for row in rows] == [6, 6]
    assert sum(row["PSNR drift size"] is not None for row in rows) == 1


def test_figure_2s_panels_share_their_axis(tmp_path):
    _, tasks = simulate(
        tmp_path, make_base(scheme__clean_prefix=True), {"norm": ("frame", "temporal")}, planted
    )
    panels = figures.segment_panels(StudyScores(tasks), "psnr")
    apart, shared = (figures.panel_grid(panels, shared).axes for shared in (False, True))
    assert apart[0].get_ylim() != apart[1].get_ylim()
    assert shared[0].get_ylim() == shared[1].get_ylim()


@pytest.mark.slow
def test_every_table_compiles_within_the_page_at_a_size_that_can_be_read(tmp_path):
    base = make_base(eval__metrics=("psnr_pooled", "ssim"), eval__segment=8)
    axes = {
        "dataset": ("dmlab", "a_b%$\\oops"),
        "backbone": ("unet", "dit"),
        "norm": ("temporal", "frame"),
        "scheme": tuple(SCHEMES),
    }
    study, _ = simulate(tmp_path, base, axes, planted)
    runner.write_study_report(base, study, tmp_path)
    names = sorted(path.stem for path in tmp_path.glob("report/*.tex"))
    assert {"effects", "sensitivity", "setup", "table_1", "table_2", "table_3"} <= set(names)
    body = "".join(rf"\input{{report/{name}}}\ref{{tab:{name}}}\clearpage" for name in names)
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\makeatletter"
        r"\let\scaled\Gscale@box\def\Gscale@box#1{\typeout{scaled by #1}\scaled{#1}}"
        rf"\begin{{document}}{body}\end{{document}}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    for _ in range(2):  # The second run resolves the labels.
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
    assert not re.search(r"undefined|multiply|Overfull|too large", done.stdout)
    factors = np.array(re.findall(r"scaled by ([\d.]+)", done.stdout), float)
    assert factors.reshape(-1, 2).prod(axis=1).min() > 0.5  # to the width, and then to the height
