"""A report that has been written. Importing this does not import Matplotlib."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Report(NamedTuple):
    """A figure or table has the name of its files under report/.

    Attributes:
        path: report.html.
        figures: Matplotlib figures, which pyplot does not know of.
        tables: the rows of each CSV file as dicts, which `pandas.DataFrame` takes.
    """

    path: Path
    figures: dict[str, "Figure"]
    tables: dict[str, list[dict[str, Any]]]

    def __repr__(self) -> str:
        return f"Report({self.path}, figures={[*self.figures]}, tables={[*self.tables]})"
