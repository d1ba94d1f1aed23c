"""Tables as CSV, Markdown and LaTeX, in which users' text stays text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fbftl_flwr.report.tables import Table

LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
    }  # A row that starts with these would join the line break.
)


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
    return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", " ".join(text.split()))


def markdown_rows(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def as_markdown(table: Table) -> str:
    header, *rows = ([markdown_text(cell) for cell in row] for row in (table.header, *table.rows))
    title, caption = markdown_text(table.title), markdown_text(table.caption)
    return f"## {title}\n\n{markdown_rows(header, rows)}\n{caption}\n"


def as_latex(table: Table) -> str:
    def text(value: str) -> str:
        return " ".join(value.split()).translate(LATEX)

    header, *rows = (" & ".join(map(text, row)) + r" \\" for row in (table.header, *table.rows))
    lines = [
        *(
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{text(f'{table.title}. {table.caption}')}}}",
        ),
        *(rf"\begin{{tabular}}{{{'l' * len(table.header)}}}", r"\hline", header, r"\hline"),
        *(*rows, r"\hline", r"\end{tabular}", r"\end{table}"),
    ]
    return "\n".join(lines) + "\n"
