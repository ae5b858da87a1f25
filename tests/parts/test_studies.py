"""Outside parts in a study's grid and report, on simulated scores."""

import pytest

from cct_jax import InputError
from cct_jax.config import SCHEMES
from cct_jax.study import effects, grid, runner
from cct_jax.study.config import StudyConfig
from cct_jax.study.known_parts import KnownParts
from tests.report.helpers import read_table
from tests.study.helpers import make_base, planted, simulate

PARTS = """
    from dataclasses import dataclass

    @dataclass(frozen=True)
    class Shifted:
        mean: float = 0.0
        note: str = "<b>&_"

    @dataclass(frozen=True)
    class Net:
        width: int = 4
        depth: int = 1
        frame_causal = True
"""


@pytest.fixture(autouse=True)
def modules(lab):
    lab.write(parts=PARTS)


def cells_of(axes, **changes):
    return grid.expand(make_base(**changes), StudyConfig(axes))


def test_an_outside_objective_stands_against_df_and_full():
    cells = cells_of({"scheme": "lab.parts:Shifted,lab.parts:Shifted(mean=1)," + ",".join(SCHEMES)})
    assert [effect.name for effect in effects.scheme_effects(cells)][3:] == [
        "Full minus DF",
        "Shifted(mean=0.0) minus DF",
        "Shifted(mean=1.0) minus DF",
        "Shifted(mean=0.0) minus Full",
        "Shifted(mean=1.0) minus Full",
        "Shifted(mean=1.0) minus Shifted(mean=0.0)",
    ]
    assert [cell.config.scheme.objective for cell in cells[2:]] == ["paper"] * 4


def test_the_flags_make_arms_of_an_objective_and_never_replace_it():
    cells = cells_of({"scheme": ("df", "full")}, scheme__objective="lab.parts:Shifted")
    assert [cell.scheme for cell in cells] == ["Shifted", "Shifted + Full"]
    cells = cells_of({"scheme": ("df", "full"), "objective": ("paper", "lab.parts:Shifted")})
    assert {cell.scheme for cell in cells} == {"df", "full", "Shifted", "Shifted + Full"}
    with pytest.raises(InputError, match="would have no effect"):
        cells_of({"scheme": ("df", "lab.parts:Net")}, scheme__objective="lab.parts:Shifted")


def test_each_backbone_has_its_own_options_and_ignores_the_others():
    axes = {"backbone": ("dit", "lab.parts:Net(depth=2)"), "model": {"dit": {"depth": (1, 2)}}}
    cells = cells_of(axes, model__backbone="lab.parts:Net(width=8)")
    assert [grid.describe(cell.setting) for cell in cells][1:] == ["DiT, model.dit.depth=2", "Net"]
    assert cells[2].config.model.backbone.startswith("lab.parts:Net(width=8, depth=2)@")


def test_a_report_is_of_the_code_that_ran_and_needs_none_of_it(lab, tmp_path):
    def score(config, metric, span):
        return planted(config, metric, span) + 2 * (config.scheme.objective != "paper")

    base, root = make_base(model__backbone="lab.parts:Net"), tmp_path / "study"
    axes = {"scheme": ("df", "lab.parts:Shifted"), "seed": (0, 1)}
    study, _ = simulate(root, base, axes, score)
    grid.expand(base, study, known := KnownParts())
    known.save(root)
    (lab.folder / "lab/parts.py").unlink()
    lab.restart()
    runner.write_study_report(base, study, root)
    (row,) = read_table(root, "effects")
    assert (row["Effect"], float(row["PSNR ↑"])) == ("Shifted minus DF", pytest.approx(2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scheme__objective": "lab.parts:Shifted"}, "lab.parts:Shifted"),
        ({"eval__metrics": ("lab.parts:Shifted",)}, "one of the methods"),
        ({"data__name": "lab.parts:Shifted"}, "a method clips"),
        ({"rollout__solver": "lab.nowhere:solve"}, "does not import"),
    ],
)
def test_a_faulty_part_is_named_before_a_study_writes_anything(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        runner.run_study(make_base(**changes), StudyConfig({"seed": (0, 1)}), tmp_path / "study")
    assert not (tmp_path / "study").exists()
