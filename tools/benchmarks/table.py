"""The results as Markdown."""

from collections.abc import Sequence
from typing import Any

from cct_jax._support.text_table import markdown_table

HEADER = ("", "", "time", "relative", "peak memory", "share of peak", "")
COUNTS = (
    "",
    "",
    "GB moved",
    "launches",
    "GiB of temporaries",
    "kernels",
    "most bytes spilled",
    "serialised",
)


def markdown(results: dict[str, Any]) -> str:
    machine = results["hardware"]
    return (_times if machine["peak_flops"] else _counts)(machine, results["rows"])


def _counts(machine: dict[str, Any], rows: list[dict[str, Any]]) -> str:
    lines: list[Sequence[str]] = [COUNTS]
    for before, row in zip([{}, *rows], rows, strict=False):
        cells = ["" if row["title"] == before.get("title") else row["title"], row["variant"]]
        if "error" in row:
            lines.append(_failed(cells, row, COUNTS))
            continue
        cells += [
            f"{row['bytes_moved'] / 1e9:.2f}",
            f"{row['launches']:,}",
            f"{row['temporary_bytes'] / 2**30:.2f}",
            *(str(row[key]) for key in ("kernels", "most_spilled_bytes", "serialised")),
        ]
        lines.append(cells)
    title = f"Compiled for an H100 by jax {machine['versions']['jax']}."
    return f"{title}\n\n{markdown_table(lines, right=range(2, len(COUNTS)))}"


def _times(machine: dict[str, Any], rows: list[dict[str, Any]]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    title = (
        f"{machine['devices']} x {machine['device']}; {machine['cores']} cores of "
        f"{machine['processor']}; {versions}. A {machine['precision']} matmul peaks at "
        f"{machine['peak_flops'] / 1e12:.3g} TFLOP/s."
    )
    lines: list[Sequence[str]] = [HEADER]
    baselines: dict[str, float | None] = {}
    for row in rows:
        first = row["title"] not in baselines
        baseline = baselines.setdefault(row["title"], row.get("seconds"))
        cells = [row["title"] if first else "", row["variant"]]
        if "error" in row:
            lines.append(_failed(cells, row, HEADER))
            continue
        seconds = row["seconds"]
        peak = machine["peak_flops"] * row.get("devices", 1)
        cells += [
            duration(seconds),
            f"{seconds / baseline:.2f}" if baseline and not first else "",
            f"{row['peak_bytes'] / 2**30:.2f} GiB" if row["peak_bytes"] else "",
            f"{row['flops'] / seconds / peak:.0%}" if "flops" in row else "",
            row.get("note", ""),
        ]
        lines.append(cells)
    return f"{title}\n\n{markdown_table(lines, right=range(2, 6))}"


def duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def _failed(names: list[str], row: dict[str, Any], header: tuple[str, ...]) -> list[str]:
    blanks = [""] * (len(header) - len(names) - 2)
    return [*names, "failed", *blanks, row["error"].splitlines()[0][:200]]
