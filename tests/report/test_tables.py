import csv
import io
import re

import pytest

from cct_jax.report.draw.latex import to_latex
from cct_jax.report.draw.tables import SCIENTIFIC, Number, Table, digits_for, mark_best


def read(table):
    return list(csv.reader(io.StringIO(table.to_csv(), newline="")))


@pytest.mark.parametrize("text", ["=1+1", "+x", "-x", "@SUM(A1)", "\t=1", "\rx", "  =1"])
def test_csv_text_never_starts_a_formula(text):
    assert read(Table([text], [[text]])) == [["'" + text]] * 2


def test_csv_keeps_numbers_as_numbers_and_other_text_whole():
    name = 'a, "b"\nc'
    rows = [[name, Number(-1 / 3, 1, low=-2, high=0.0, paper=5)], ["gap", None]]
    assert read(Table(["Run", "FVD"], rows)) == [
        ["Run", "FVD", "FVD low", "FVD high", "FVD paper"],
        [name, repr(-1 / 3), "-2", "0.0", "5"],
        ["gap", "", "", "", ""],
    ]


def test_markdown_escapes_markup_and_keeps_one_line_a_row():
    table = Table(["Run", "FVD"], [["a|b\n<i>*c*_[d](e)", Number(2.5, 1, sd=0.5, best=True)]])
    assert table.to_markdown().splitlines() == [
        "| Run | FVD |",
        "| :-- | --: |",
        r"| a\|b \<i\>\*c\*\_\[d\](e) | **2.5** ± 0.5 |",
    ]


def test_latex_escapes_commands_and_gives_each_number_a_cell():
    number = Number(-2, 0, low=-3, high=1, paper=5, note="worse; one seed only")
    table = Table(["Run", "Δ"], [[r"[1]\input{x} 5% a_b&$#~^--", number]])
    lines = to_latex(table, "effects", "100% sure").splitlines()
    assert lines[3:5] == [r"\caption{100\% sure}", r"\label{tab:effects}"]
    assert lines[7:14] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"Run & $\Delta$ \\",
        r"\midrule",
        r"{[}1{]}\textbackslash{}input\{x\} 5\% a\_b\&\$\#\textasciitilde{}\textasciicircum{}-{}-"
        r" & $-$2$^\mathrm{a,b}$ \\[-2pt]",
        r" & \footnotesize {[}$-$3, 1{]} \\[-2pt]",
        r" & \footnotesize \textit{5} \\[2pt]",
    ]
    assert r"$^\mathrm{a}$~worse. $^\mathrm{b}$~one seed only. Published values" in lines[-2]


def test_neighbours_share_a_heading_only_under_the_same_parent():
    columns = ["Scheme", ("FVD", "DiT", "a"), ("FVD", "DiT", "b"), ("JEDi", "DiT", "a")]
    table = Table(columns, [])
    assert table.header == [
        [("", 1), ("FVD", 2), ("JEDi", 1)],
        [("", 1), ("DiT", 2), ("DiT", 1)],
        [("Scheme", 1), ("a", 1), ("b", 1), ("a", 1)],
    ]
    assert read(table) == [["Scheme", "FVD DiT, a", "FVD DiT, b", "JEDi DiT, a"]]
    assert r"\cmidrule(lr){2-3}\cmidrule(lr){4-4}" in to_latex(table, "t", "")


@pytest.mark.parametrize(("height", "width", "floats"), [(26, 8, 1), (27, 8, 2), (60, 30, 6)])
def test_a_large_table_is_continued_with_each_number_once_beside_its_name(height, width, floats):
    def number(row, column):
        return Number(100 * (row + 1) + column, 0, low=0, high=1)

    rows = [[f"r{r + 1}", *(number(r, c) for c in range(width))] for r in range(height)]
    tex = to_latex(Table(["Run", *map(str, range(width))], rows), "t", "")
    lines = [re.findall(r"\d+", line) for line in re.findall(r"^r(.*)\\\\", tex, re.MULTILINE)]
    found = sorted((int(name), int(value)) for name, *values in lines for value in values)
    assert found == [(r + 1, number(r, c).value) for r in range(height) for c in range(width)]
    assert (tex.count(r"\begin{table}"), tex.count(r"\label")) == (floats, 1)


def test_the_best_value_is_marked_only_among_rivals():
    column = [Number(2), None, Number(1)]
    assert [e and e.best for e in mark_best(column, higher_is_better=False)] == [False, None, True]
    assert [e and e.best for e in mark_best(column, higher_is_better=True)] == [True, None, False]
    assert mark_best(column[:2], higher_is_better=True) == column[:2]


def test_numbers_show_three_figures_and_tell_zero_from_small():
    assert [digits_for(v) for v in (3692, 487, 17.6, -5.78, 0.045, 0)] == [0, 0, 2, 2, 4, 2]
    assert [Number(v, SCIENTIFIC).text for v in (0.0, 1.18e-9)] == ["0", "1.18e-09"]
