"""Builds report.html from top to bottom, saving each figure and table under report/ as well."""

import base64
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from cct_jax._support import files, settings
from cct_jax.data.video.video_writer import save_video
from cct_jax.report import assets
from cct_jax.report.draw import animation, figures
from cct_jax.report.draw.latex import to_latex
from cct_jax.report.draw.tables import Table
from cct_jax.report.draw.written import Report

MEDIA_TYPES = {
    ".png": "image/png",
    ".webp": "image/webp",
    ".pdf": "application/pdf",
    ".csv": "text/csv",
    ".md": "text/markdown",
    ".tex": "application/x-tex",
}


class Page:
    """All text is plain text. `name` is a file name without a suffix, chosen by the code."""

    def __init__(self, workdir: Path, title: str, subtitle: str) -> None:
        self._workdir, self._title, self._subtitle = workdir, title, subtitle
        self._assets = workdir / "report"
        self._blocks: list[dict[str, Any]] = []
        self._report = Report(workdir / "report.html", {}, {})
        self._earlier = assets.take_over(workdir)

    def section(self, heading: str) -> None:
        self._add("section", text=heading)

    def text(self, text: str) -> None:
        self._add("text", text=text)

    def notice(self, text: str) -> None:
        self._add("notice", text=text)

    def alert(self, text: str) -> None:
        """A notice that asks for action, and so also goes to the terminal."""
        print(text, file=sys.stderr)
        self.notice(text)

    def table(self, name: str, title: str, caption: str, table: Table) -> None:
        shown = table.for_reading()
        # LaTeX numbers its tables itself.
        tex = to_latex(
            shown, name, caption if title.startswith("Table ") else f"{title}. {caption}"
        )
        forms = {"csv": table.to_csv(), "md": shown.to_markdown(), "tex": tex}
        paths = [self._assets / f"{name}.{suffix}" for suffix in forms]
        for path, text in zip(paths, forms.values(), strict=True):
            files.write_text(path, text)
        self._report.tables[name] = table.to_records()
        self._add("table", title=title, caption=caption, table=shown, downloads=paths)

    def figure(self, name: str, title: str, caption: str, figure: Figure) -> None:
        png, pdf = figures.save(figure, self._assets / name)
        width = round(104 * figure.get_figwidth())
        self._report.figures[name] = figure
        self._add("figure", title=title, caption=caption, image=png, width=width, downloads=[pdf])

    def rollouts(
        self,
        name: str,
        title: str,
        caption: str,
        rows: Mapping[str, Sequence[animation.AnyClip]],
        context: int,
        columns: Sequence[str] = (),
    ) -> None:
        if not any(rows.values()):
            self.text(f"{title}: its clips are missing or damaged. {caption}")
            return
        pictures = animation.side_by_side(list(rows.values()), context)
        path = save_video(self._assets / f"{name}.webp", pictures)
        caption += " The bar is orange during the true context and blue during generated frames."
        shown = {"rows": list(rows), "columns": columns, "count": max(map(len, rows.values()))}
        self._add("rollouts", title=title, caption=caption, image=path, downloads=[], **shown)

    def details(self, summary: str, values: Mapping[str, Any]) -> None:
        self._add("details", summary=summary, entries=settings.flatten(values))

    def write(self) -> Report:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("cct_jax.report.draw", "."),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters["embed"] = _embed
        environment.filters["minus"] = lambda number: number.replace("-", "\N{MINUS SIGN}")
        html = environment.get_template("page.html.jinja").render(
            title=self._title, subtitle=self._subtitle, blocks=self._blocks
        )
        files.write_text(self._report.path, html)
        images = [block["image"] for block in self._blocks if "image" in block]
        downloads = [file for block in self._blocks for file in block.get("downloads", ())]
        assets.settle(self._workdir, self._earlier, images + downloads)
        return self._report

    def _add(self, kind: str, **fields: Any) -> None:
        self._blocks.append({"kind": kind, **fields})


def _embed(path: Path) -> str:
    return f"data:{MEDIA_TYPES[path.suffix]};base64,{base64.b64encode(path.read_bytes()).decode()}"
