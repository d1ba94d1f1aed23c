"""Tables for a paper: each fits the page, and users' text stays text."""

import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence

from fbftl_flwr.report.blocks import Cell, Table, split_columns
from fbftl_flwr.report.formats import slugs

NEEDS = r"\usepackage{array,booktabs,graphicx}"
# In characters and lines of \footnotesize, on the page of the `article` class.
PAGE_WIDTH, PAGE_HEIGHT, TEXT_WIDTH, GAP = 88, 36, 22, 2
# LaTeX fails once too many floats are waiting.
MOST_WAITING = 16

GREEK = {
    letter: rf"$\{unicodedata.name(letter).split()[-1].lower().replace('lamda', 'lambda')}$"
    for letter in map(chr, range(0x3B1, 0x3CA))
    if letter not in "\N{GREEK SMALL LETTER OMICRON}\N{GREEK SMALL LETTER FINAL SIGMA}"
}
ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': "''"}
    # A row that starts with these would join the line break.
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
    | {"±": r"$\pm$", "†": r"$\dagger$", "≤": r"$\le$", "≥": r"$\ge$"}
    | GREEK
)


def as_latex(tables: Sequence[Table]) -> str:
    """A table that is too wide or too long goes on in further ones."""
    parts = [(part, i) for table in tables for i, part in enumerate(_parts(table))]
    labels = slugs([part.title for part, _ in parts])
    floats = [
        _float(part, label, continued=bool(index))
        + "\\clearpage\n" * (number % MOST_WAITING == MOST_WAITING - 1)
        for number, ((part, index), label) in enumerate(zip(parts, labels, strict=True))
    ]
    return "\n".join([f"% Needs {NEEDS}", *floats])


def _text(value: str) -> str:
    escaped = "".join(filter(str.isprintable, " ".join(value.split()))).translate(ESCAPES)
    return rf"\textbf{{{escaped}}}" if isinstance(value, Cell) and value.best else escaped


def _widths(table: Table) -> list[int]:
    """Headers and long text wrap between words."""
    return [
        max(
            1,
            *(min(len(cell), TEXT_WIDTH) for cell in cells),
            *(len(word) for text in (head, *cells) for word in text.split()),
        )
        for head, *cells in zip(table.header, *table.rows, strict=True)
    ]


def _parts(table: Table) -> Iterator[Table]:
    for narrow in split_columns(table, [width + GAP for width in _widths(table)], PAGE_WIDTH):
        rows, height = list[list[str]](), 0
        for row in narrow.rows:
            lines = max(1 if len(cell) <= TEXT_WIDTH else len(cell) // 16 + 1 for cell in row)
            if rows and height + lines > PAGE_HEIGHT:
                yield narrow._replace(rows=rows)
                rows, height = [], 0
            rows, height = [*rows, row], height + lines
        yield narrow._replace(rows=rows)


def _float(table: Table, label: str, *, continued: bool) -> str:
    columns = list(zip(table.header, *table.rows, strict=True))
    kinds = "".join(map(_column, columns, _widths(table)))
    header = [_heading(column[0], column[1:]) for column in columns]
    caption = f"{table.title}, continued." if continued else f"{table.title}. {table.caption}"
    lines = [
        r"\begin{table}[htbp]",
        r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{_text(caption)}}}\label{{tab:{label}}}\smallskip",
        # Shrinks it only on a narrower page, such as one of two columns.
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{@{{}}{kinds}@{{}}}}",
        *(r"\toprule", " & ".join(header) + r" \\", r"\midrule"),
        *(" & ".join(map(_text, row)) + r" \\" for row in table.rows),
        *(r"\bottomrule", r"\end{tabular}}", r"\end{table}"),
    ]
    return "\n".join(lines) + "\n"


def _wraps(cells: Sequence[str]) -> bool:
    return any(len(cell) > TEXT_WIDTH for cell in cells)


def _side(cells: Sequence[str]) -> str:
    return "l" if any(re.search(r"[^\W\d]{3}", cell) for cell in cells) else "r"


def _column(column: Sequence[str], width: int) -> str:
    cells = column[1:]
    return rf">{{\raggedright\arraybackslash}}p{{{width / 2}em}}" if _wraps(cells) else _side(cells)


def _heading(text: str, cells: Sequence[str]) -> str:
    """Broken into lines that are about as wide as its column."""
    width = max(8, *map(len, cells)) if cells else TEXT_WIDTH
    lines = textwrap.wrap(text, min(width, TEXT_WIDTH), break_long_words=False)
    if len(lines) < 2:
        return _text(text)
    stacked = r" \\ ".join(map(_text, lines))
    return rf"\begin{{tabular}}[b]{{@{{}}{_side(cells)}@{{}}}}{stacked}\end{{tabular}}"
