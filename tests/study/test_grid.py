import pytest

from cct_jax import presets
from cct_jax._support import settings
from cct_jax._support.errors import InputError
from cct_jax.assembly import build_model
from cct_jax.config import RunConfig
from cct_jax.study import cost, grid, runner
from cct_jax.study.config import StudyConfig
from cct_jax.study.tasks import read_job, tasks_of, write_job
from tests.runs.helpers import refusal
from tests.study.helpers import make_base, planted, simulate


def expand(axes, **changes):
    return grid.expand(make_base(**changes), StudyConfig(axes))


def shipped(name):
    values = presets.read_config(name)
    study = settings.build(StudyConfig, values.pop("study"))
    return grid.expand(settings.build(RunConfig, values), study)


@pytest.mark.parametrize(
    ("name", "cells", "runs"),
    [
        ("paper", 16, 16),
        ("norm_ablation", 4, 4),
        ("confounds", 16, 8),
        ("maze", 18, 18),
        ("smoke", 8, 4),
    ],
)
def test_shipped_studies_have_their_cells_and_runs(name, cells, runs):
    found = shipped(f"study_{name}")
    assert (len(found), len({cell.training for cell in found})) == (cells, runs)


def test_the_paper_study_is_the_sixteen_shipped_configs():
    for cell in shipped("study_paper"):
        name = f"{cell.config.data.name}_{cell.config.model.backbone}_{cell.scheme}"
        assert cell.config == settings.build(RunConfig, presets.read_config(name))


def test_the_norm_neither_repeats_nor_labels_a_dit():
    cells = expand({"backbone": ("unet", "dit"), "norm": ("temporal", "frame")})
    labels = ["U-Net, temporal norm", "U-Net, frame norm", "DiT"]
    assert [grid.describe(cell.setting) for cell in cells] == labels


def test_any_key_is_an_axis_and_only_training_keys_split_runs():
    sampling = {"weights": ("live", "ema"), "history_guidance": (1, 1.5), "steps": (10, 20)}
    cells = expand({"rollout": sampling, "model": {"causal": (True, False)}}, train__ema_decay=0.9)
    assert len({cell.key for cell in cells}) == 16
    runs = grid.group_by(cells, lambda cell: cell.training).values()
    assert [{cell.config.model.causal for cell in run} for run in runs] == [{True}, {False}]


def test_command_line_text_gives_the_same_cells_as_values():
    typed = expand({"seed": (0, 1), "scheme": ("df", "full"), "model": {"causal": (True, False)}})
    assert (
        expand({"model": {"causal": "true,False"}, "scheme": "df, full", "seed": "0,1,1"}) == typed
    )


def test_a_grown_study_keeps_its_cells(tmp_path):
    small = expand({"scheme": ("df", "full")})
    grown = expand({"scheme": ("full", "df"), "seed": (1, 0), "protocol": ("frame", "block")})
    before, after = (
        {(t.run, t.name) for t in tasks_of(cells, tmp_path) if t.result == "scores"}
        for cells in (small, grown)
    )
    assert before < after


def test_a_run_stops_at_each_checkpoint_that_is_scored_earliest_first(tmp_path):
    cells = expand({"rollout": {"checkpoint": (-1, 7_000, 20)}})
    job = write_job([task for task in tasks_of(cells, tmp_path) if task.result == "scores"])
    assert [task.cell.config.train.steps for task in read_job(job)] == [20, 7_000, 100_000]
    assert {task.cell.key for task in read_job(job)} == {cell.key for cell in cells}


def test_a_datasets_name_cannot_lead_out_of_the_study(tmp_path):
    task, _ = tasks_of(expand({"dataset": ["../../x/y"]}), tmp_path)
    assert task.run.startswith("______x_y-unet-df-seed0-")


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"seeds": (0, 1)}, "did you mean seed"),
        ({"scheme": ("df", "ful")}, "choose from df"),
        ({"seed": ()}, "is empty"),
        ({"seed": ("a",)}, "at seed=a"),
        ({"norm": ("frame",), "model": {"norm": ("frame",)}}, "twice"),
        ({"scheme": ("df",), "scheme.clean_prefix": (True,)}, "twice"),
        ({"norm": ("frame", "temporal"), "rollout": {"cache": "on"}}, "at model.norm=temporal"),
        ({"rollout": {"video": ("a.mp4",)}}, "held-out"),
        ({"seed": tuple(range(1000)), "rollout": {"seed": tuple(range(1000))}}, "1,000,000 cells"),
    ],
)
def test_bad_axes_are_refused_by_name(axes, message):
    with pytest.raises(InputError, match=message):
        expand(axes)


@pytest.mark.parametrize("flag", ["seed=5", "rollout.protocol=pyramid", "scheme.clean_prefix=True"])
def test_an_override_that_an_axis_shadows_is_refused(tmp_path, flag):
    message = refusal("--config=study_smoke", f"--workdir={tmp_path}", f"--config.{flag}")
    assert f"--config.{flag.partition('=')[0]} would have no effect" in message
    assert not list(tmp_path.iterdir())


def test_an_override_that_every_cell_takes_is_accepted():
    study = StudyConfig({"seed": (3,), "scheme": ("df", "full")})
    base = make_base(seed=3, scheme__weighting="fused_snr")
    grid.require_unshadowed(base, study, ["seed", "scheme.weighting"])
    assert {(c.config.seed, c.config.scheme.weighting) for c in grid.expand(base, study)} == {
        (3, "fused_snr")
    }


def test_the_cost_model_counts_the_papers_dit():
    parameters, operations = cost.model_size(build_model(make_base(model__backbone="dit")), 32)
    tokens, width, depth = 32 * 64, 256, 11
    matmuls = 2 * tokens * depth * (16 * width**2 + 2 * width * (64 + 32))
    assert parameters == 18_840_256
    assert operations == pytest.approx(matmuls, rel=0.08)


def test_a_dry_run_writes_nothing_and_counts_only_what_is_left(tmp_path, capsys):
    base, axes = make_base(model__backbone="dit"), {"protocol": ("block", "pyramid")}
    runner.run_study(base, StudyConfig(axes), tmp_path / "new", dry_run=True)
    _, first, second, *totals = capsys.readouterr().out.splitlines()
    assert not (tmp_path / "new").exists()
    checkpoints, clips = 3 * 3 * 4 * 18_840_256, 2 * 12 * 132 * 64 * 64 * 3
    assert f"{(checkpoints + clips) / 1e9:.2f} GB" in first
    assert f"{clips / 1e9:.2f} GB" in second  # it shares the first one's training
    assert totals[0].startswith("Cells: 2. Training runs: 1.")

    study, _ = simulate(tmp_path, base, axes, planted)
    runner.run_study(base, study, tmp_path, dry_run=True)
    assert "Disk still needed: 0.00 GB" in capsys.readouterr().out
