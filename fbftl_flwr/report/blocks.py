"""What a page is made of. All text is plain, and whoever writes it out escapes it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from fbftl_flwr.report.charts.chart import Chart


class Cell(str):
    """A table's text, if it is the best of its column or leads to another page."""

    best: bool
    link: str

    def __new__(cls, text: str, *, best: bool = False, link: str = "") -> "Cell":
        cell = super().__new__(cls, text)
        cell.best, cell.link = best, link
        return cell


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str
    keys: int = 1  # The first so many columns name a row, and are repeated if the table is split.


class Notes(NamedTuple):
    lines: Sequence[str]
    style: str = "note"  # Or "finding", or "problem".


class Charts(NamedTuple):
    charts: "Sequence[Chart]"
    most: int | None = None  # The page shows so many, and says so; all of them become files.


class Picture(NamedTuple):
    title: str
    file: Path  # A PNG.
    description: str
    caption: str


class Code(NamedTuple):
    title: str
    text: str
    caption: str = ""


class Facts(NamedTuple):
    values: Mapping[str, Any]


class Folded(NamedTuple):
    """Shown on request. Its tables stay out of the Markdown and LaTeX."""

    title: str
    blocks: "Sequence[Block]"
    open: bool = False


class Samples(NamedTuple):
    """Blocks that show the user's own data, which a page can be written without."""

    blocks: "Sequence[Block]"


Block = Table | Notes | Charts | Picture | Code | Facts | Folded | Samples


class Link(NamedTuple):
    text: str
    href: str


class Page(NamedTuple):
    kind: str  # "audit", "scan" or "recommendation".
    name: str
    blocks: Sequence[Block]
    records: Sequence[Mapping[str, Any]]  # The rows of its CSV.
    downloads: Mapping[str, str] = {}  # Further files that it offers, by name.
    links: Sequence[Link] = ()


def split_columns(table: Table, widths: Sequence[int], most: int) -> list[Table]:
    """Tables whose `widths` add up to `most` at most. Each has the keys and one column or more."""
    keys, parts = list(range(table.keys)), list[list[int]]()
    for column in range(table.keys, len(table.header)):
        if parts and sum(widths[own] for own in [*parts[-1], column]) <= most:
            parts[-1].append(column)
        else:
            parts.append([*keys, column])
    return [
        table._replace(
            header=[table.header[column] for column in part],
            rows=[[row[column] for column in part] for row in table.rows],
        )
        for part in parts
    ] or [table]
