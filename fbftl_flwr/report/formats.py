"""Tables as CSV and Markdown, in which users' text stays text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fbftl_flwr.report.blocks import Cell, Table


def as_csv(records: Sequence[Mapping[str, Any]]) -> str:
    columns = list(dict.fromkeys(key for record in records for key in record))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_spreadsheet_text, columns))
    writer.writerows([_spreadsheet_text(record.get(key)) for key in columns] for record in records)
    return text.getvalue()


def _spreadsheet_text(value: object) -> object:
    """A leading apostrophe stops a spreadsheet from running a cell as a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[-=+@]|[\t\r]", value) else value


def markdown_text(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", " ".join(text.split()))
    return f"**{escaped}**" if isinstance(text, Cell) and text.best else escaped


def markdown_rows(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def as_markdown(table: Table) -> str:
    header, *rows = ([markdown_text(cell) for cell in row] for row in (table.header, *table.rows))
    title, caption = markdown_text(table.title), markdown_text(table.caption)
    return f"## {title}\n\n{markdown_rows(header, rows)}\n{caption}\n"


def slugs(titles: Sequence[str]) -> list[str]:
    """For files and labels: a different name for each title, of letters, digits and hyphens."""
    found: dict[str, None] = {}
    for title in titles:
        name = stem = re.sub(r"[^a-z0-9]+", "-", title.lower())[:80].strip("-")
        number = 1
        while name in found:
            name = f"{stem}-{(number := number + 1)}"
        found[name] = None
    return list(found)
