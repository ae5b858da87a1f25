"""A table as LaTeX floats that need only the booktabs and graphicx packages. Text stays text."""

import itertools
import math
import re
import string
import textwrap
from collections.abc import Iterator, Sequence

from cct_jax.report.draw.tables import Entry, Number, Table

# A float shrinks to fit its page, and past these it would become too small to read.
MAX_LINES, MAX_CHARACTERS = 52, 125
WRAP_AT = 32  # characters
MISSED = r"$^\dagger$"
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    # After a row's closing \\, a bare [ or * would be read as its argument.
    | {character: f"{{{character}}}" for character in "[]*`"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "†": r"\dag{}"}
    | {"↑": r"$\uparrow$", "↓": r"$\downarrow$", "Δ": r"$\Delta$", "±": r"$\pm$"}
    | {"\N{MINUS SIGN}": "$-$"}
)
_SPACING = r"\setlength{\tabcolsep}{4pt}\setlength{\belowcaptionskip}{4pt}"
_WITHIN_THE_PAGE = (
    r"\resizebox*{!}{\ifdim\totalheight>.8\textheight.8\textheight\else\totalheight\fi}{%",
    r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
)
Marks = dict[str, str]  # each note's letter


def to_latex(table: Table, name: str, caption: str) -> str:
    """One float, or several under one number if the table is too large for a page."""
    notes = dict.fromkeys(note for number in _numbers(table) for note in _notes(number))
    marks = dict(zip(notes, string.ascii_letters, strict=False))
    first = [rf"\caption{{{escaped(caption)}}}", rf"\label{{tab:{name}}}"]
    later = [r"\addtocounter{table}{-1}", r"\caption{Continued.}"]
    parts = enumerate(_parts(table, marks))
    return "".join(_float(part, later if index else first, marks) for index, part in parts)


def escaped(text: str) -> str:
    return re.sub("-(?=-)", "-{}", " ".join(filter(None, text.splitlines())).translate(_ESCAPES))


def _parts(table: Table, marks: Marks) -> Iterator[Table]:
    """Each part repeats the columns that name a row."""
    every = range(len(table.columns))
    scores = (
        c for c in every if len(table.tiers[c]) > 1 or any(n.spread for n in table.numbers(c))
    )
    naming = next(scores, len(every))
    widths = [_width(table, column) for column in every]
    room = max(MAX_CHARACTERS - sum(widths[:naming]), WRAP_AT)
    for chosen in _shared_out(every[naming:], sum(widths[naming:]) / room):
        narrow = table.with_columns([*every[:naming], *chosen])
        lines = sum(_height(row, marks) for row in narrow.rows)
        for rows in _shared_out(narrow.rows, lines / MAX_LINES):
            yield Table(narrow.columns, rows)


def _shared_out[Item](items: Sequence[Item], pages: float) -> list[tuple[Item, ...]]:
    if pages <= 1:
        return [tuple(items)]
    return list(itertools.batched(items, math.ceil(len(items) / math.ceil(pages)), strict=False))


def _width(table: Table, column: int) -> float:
    """In characters, with the gap to the next column. Intervals are set smaller."""
    entries = [table.tiers[column][-1], *(row[column] or "" for row in table.rows)]
    return 2 + max(
        max(len(e.text), 0.8 * len(e.spread))
        if isinstance(e, Number)
        else max(map(len, _wrapped(e)))
        for e in entries
    )


def _height(row: Sequence[Entry], marks: Marks) -> int:
    return max(len(_stacked(entry, marks)) for entry in row)


def _float(table: Table, caption: list[str], marks: Marks) -> str:
    alignment = "".join("r" if numeric else "l" for numeric in table.numeric)
    legend = " ".join(_legend(_numbers(table), marks))
    return "\n".join(
        [
            *(r"\begin{table}", r"\centering", _SPACING, *caption),
            *(*_WITHIN_THE_PAGE, rf"\begin{{tabular}}{{{alignment}}}"),
            *(r"\toprule", *_header(table), r"\midrule", *_body(table, marks), r"\bottomrule"),
            r"\end{tabular}}}",
            *([rf"\par\smallskip{{\footnotesize {legend}}}"] if legend else []),
            *(r"\end{table}", ""),
        ]
    )


def _header(table: Table) -> Iterator[str]:
    *upper, lowest = table.header
    for tier in upper:
        yield _line([rf"\multicolumn{{{span}}}{{c}}{{{escaped(text)}}}" for text, span in tier])
        ends = itertools.accumulate(span for _, span in tier)
        yield "".join(
            rf"\cmidrule(lr){{{end - span + 1}-{end}}}"
            for (text, span), end in zip(tier, ends, strict=True)
            if text
        )
    yield from _lines([_stacked(text, {}) for text, _ in lowest])


def _body(table: Table, marks: Marks) -> Iterator[str]:
    groups = [list(rows) for _, rows in itertools.groupby(table.rows, lambda row: row[0])]
    for index, group in enumerate(groups):
        if index and len(groups) < len(table.rows):
            yield r"\midrule"
        for repeated, (first, *rest) in enumerate(group):
            yield from _lines([_stacked(e, marks) for e in (None if repeated else first, *rest)])


def _stacked(entry: Entry, marks: Marks) -> list[str]:
    """A cell holds one number. Its interval and the published value stand beneath it."""
    if not isinstance(entry, Number):
        return [escaped(line) for line in _wrapped(entry or "")]
    beneath = filter(None, (_figures(entry.spread), _published(entry)))
    return [_value(entry, marks), *(rf"\footnotesize {text}" for text in beneath)]


def _lines(stacks: Sequence[list[str]]) -> Iterator[str]:
    """One row, whose lines are closer to each other than to the next row."""
    *above, last = map(_line, itertools.zip_longest(*stacks, fillvalue=""))
    yield from (f"{line}[-2pt]" for line in above)
    yield last + "[2pt]" * bool(above)


def _legend(numbers: Sequence[Number], marks: Marks) -> Iterator[str]:
    used = {note for number in numbers for note in _notes(number)}
    yield from (rf"$^\mathrm{{{marks[n]}}}$~{escaped(n)}." for n in marks if n in used)
    if any(number.sd is not None for number in numbers):
        yield r"$\pm$~a standard deviation."
    if any(number.published for number in numbers):
        yield "Published values are in italics."
    if any(number.missed and number.published for number in numbers):
        yield f"{MISSED}~ours and the paper's disagree."


def _line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, WRAP_AT, break_long_words=False, break_on_hyphens=False) or [""]


def _value(number: Number, marks: Marks) -> str:
    text = rf"\textbf{{{_figures(number.text)}}}" if number.best else _figures(number.text)
    own = ",".join(marks[note] for note in _notes(number))
    return rf"{text}$^\mathrm{{{own}}}$" if own else text


def _published(number: Number) -> str:
    if number.paper is None:
        return ""
    figures = _figures(f"{number.paper:{'+' * number.signed}g}")
    return rf"\textit{{{figures}}}" + MISSED * number.missed


def _numbers(table: Table) -> list[Number]:
    return [entry for row in table.rows for entry in row if isinstance(entry, Number)]


def _notes(number: Number) -> list[str]:
    return list(filter(None, number.note.split("; ")))


def _figures(text: str) -> str:
    return text.translate(_ESCAPES).replace("-", "$-$")
