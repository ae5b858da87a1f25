"""Tables, and their CSV and Markdown forms. Text stays text in both."""

import csv
import io
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cct_jax._support.text_table import markdown_table, markdown_text


@dataclass(frozen=True)
class Number:
    """A measured value. `paper` is the published one, and `missed` says that the two disagree."""

    value: float
    digits: int = 3
    low: float | None = None
    high: float | None = None
    sd: float | None = None
    paper: float | None = None
    missed: bool = False
    best: bool = False
    signed: bool = False
    note: str = ""

    def show(self, value: float) -> str:
        style = f".{self.digits}f" if self.digits >= 0 else ".2e"
        return format(value, ("+z" if self.signed else "z") + style) if value else "0"

    @property
    def text(self) -> str:
        return self.show(self.value)

    @property
    def spread(self) -> str:
        if self.low is not None and self.high is not None:
            return f"[{self.show(self.low)}, {self.show(self.high)}]"
        return "" if self.sd is None else f"± {self.show(self.sd).lstrip('+')}"

    @property
    def published(self) -> str:
        """With the paper's own digits, not ours."""
        if self.paper is None:
            return ""
        return f"paper {self.paper:{'+' * self.signed}g}{'†' * self.missed}"

    @property
    def remarks(self) -> str:
        return _join(*(f"({text})" for text in (self.note, self.published) if text))


Entry = str | Number | None
Value = str | float | None
Heading = str | tuple[str, ...]  # several tiers, of which neighbours share the upper ones
SCIENTIFIC = -1  # as `digits`
ALL = "all"  # as the setting of a study that has only one


@dataclass(frozen=True)
class Table:
    columns: Sequence[Heading]
    rows: Sequence[Sequence[Entry]]

    @property
    def tiers(self) -> list[tuple[str, ...]]:
        return [(heading,) if isinstance(heading, str) else heading for heading in self.columns]

    @property
    def names(self) -> list[str]:
        """Each heading on one line."""
        return [_join(top, ", ".join(filter(None, rest))) for top, *rest in self.tiers]

    @property
    def header(self) -> list[list[tuple[str, int]]]:
        """For each tier from the top, its texts and how many columns each spans."""
        depth = max(map(len, self.tiers))
        padded = [("",) * (depth - len(tiers)) + tiers for tiers in self.tiers]
        upper = (itertools.groupby(tiers[:n] for tiers in padded) for n in range(1, depth))
        spanning = [[(shared[-1], len(list(run))) for shared, run in tier] for tier in upper]
        return [*spanning, [(tiers[-1], 1) for tiers in padded]]

    def with_columns(self, chosen: Sequence[int]) -> "Table":
        rows = [[row[column] for column in chosen] for row in self.rows]
        return Table([self.columns[column] for column in chosen], rows)

    def for_reading(self) -> "Table":
        """Without a column that sets no row apart. The CSV keeps it, for scripts' sake."""
        every = range(len(self.columns))
        return self.with_columns([c for c in every if {row[c] for row in self.rows} != {ALL}])

    @property
    def numeric(self) -> list[bool]:
        return [bool(self.numbers(column)) for column in range(len(self.columns))]

    @property
    def cites_paper(self) -> bool:
        return any(isinstance(e, Number) and e.published for row in self.rows for e in row)

    def to_records(self) -> list[dict[str, Value]]:
        header, *body = self._values()
        return [dict(zip(map(str, header), row, strict=True)) for row in body]

    def to_csv(self) -> str:
        text = io.StringIO()
        csv.writer(text).writerows(map(_csv_value, row) for row in self._values())
        return text.getvalue()

    def to_markdown(self) -> str:
        rows = [list(map(_markdown, row)) for row in (self.names, *self.rows)]
        return markdown_table(rows, [c for c, numeric in enumerate(self.numeric) if numeric]) + "\n"

    def _values(self) -> list[Sequence[Value]]:
        """Numbers at full precision, with a column for each bound, sd, paper value and note."""
        parts = [
            (column, part)
            for column in range(len(self.columns))
            for part in ("value", "low", "high", "sd", "paper", "note")
            if part == "value" or {getattr(n, part) for n in self.numbers(column)} - {None, ""}
        ]
        header = [self.names[c] + ("" if part == "value" else f" {part}") for c, part in parts]
        return [header, *([_value(row[c], part) for c, part in parts] for row in self.rows)]

    def numbers(self, column: int) -> list[Number]:
        return [entry for row in self.rows if isinstance(entry := row[column], Number)]


def mark_best(entries: Sequence[Entry], higher_is_better: bool) -> list[Entry]:
    values = [entry.value for entry in entries if isinstance(entry, Number)]
    if len(values) < 2:
        return list(entries)
    best = max(values) if higher_is_better else min(values)
    return [replace(e, best=e.value == best) if isinstance(e, Number) else e for e in entries]


def digits_for(*values: float) -> int:
    """Decimals for three significant figures of the largest value; four in PSNR's range."""
    largest = max((abs(v) for v in values if v and math.isfinite(v)), default=1)
    return 2 if 10 <= largest < 40 else max(0, 2 - math.floor(math.log10(largest)))


def _csv_value(value: Value) -> Value:
    """Spreadsheets run text that starts like a formula, unless an apostrophe comes first."""
    return (
        f"'{value}" if isinstance(value, str) and re.match(r"[\t\r]|\s*[=+\-@]", value) else value
    )


def _value(entry: Entry, part: str) -> Value:
    if isinstance(entry, Number):
        return getattr(entry, part)
    return entry if entry and part == "value" else None


def _markdown(entry: Entry) -> str:
    if isinstance(entry, Number):
        value = f"**{entry.text}**" if entry.best else entry.text
        return _join(value, entry.spread, entry.remarks)
    return markdown_text(entry or "")


def _join(*parts: str) -> str:
    return " ".join(filter(None, parts))
