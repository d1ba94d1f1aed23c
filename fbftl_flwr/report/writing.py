"""A page as files: one offline HTML file, with CSV, Markdown, LaTeX and figures beside it."""

import base64
import hashlib
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from fbftl_flwr.disk.files import write_bytes
from fbftl_flwr.report.blocks import Charts, Page, Table, split_columns
from fbftl_flwr.report.charts.chart import WIDTH, Chart
from fbftl_flwr.report.formats import as_csv, as_markdown, slugs
from fbftl_flwr.report.latex import as_latex
from fbftl_flwr.report.style import STYLE
from fbftl_flwr.report.template import PAGE, TOOLTIPS
from fbftl_flwr.runtime.errors import InputError

PAGE_FILE, FIGURES = "report.html", "figures"
SIGNATURE = "Written by fbftl"
MOST_COLUMNS = 8  # So many fit on paper.
# How each of our files begins, now and in release 0.1.0. A user's own may have the same name.
OLD_TITLES = "(Attack and controls|Accuracy|Attacks by defence)"
SIGNATURES = {
    PAGE_FILE: r"<!doctype html>.*<title>Backdoor (audit|scan|recommendation): ",
    "results.csv": r"\ufeff((run|class),.*model_digest|candidate,worst_case,|\s*$)",
    "tables.md": rf"<!-- {SIGNATURE}|## {OLD_TITLES}\n\n\| (Model|Defence) \|",
    "tables.tex": rf"% {SIGNATURE}|\\begin{{table}}\n\\centering\n\\caption{{{OLD_TITLES}\. ",
}


def write_page(path: Path, page: Page, *, samples: bool, figures: Sequence[str] = ()) -> Path:
    for name, signature in SIGNATURES.items():
        if (path / name).exists() and not re.match(signature, _start(path / name), re.DOTALL):
            raise _not_ours(path / name)
    tables = [block for block in page.blocks if isinstance(block, Table)]
    texts = {
        # Spreadsheets need the byte-order mark to read accents.
        "results.csv": "\ufeff" + as_csv(page.records),
        "tables.md": "\n".join([f"<!-- {SIGNATURE} -->\n", *map(as_markdown, tables)]),
        "tables.tex": f"% {SIGNATURE}\n{as_latex(tables)}",
    }
    offered = {name: _encoded(text) for name, text in (texts | dict(page.downloads)).items()}
    html = _template().render(page=page, samples=samples, downloads=offered).lstrip()
    files = {path / name: _encoded(text) for name, text in {PAGE_FILE: html, **texts}.items()}
    if drawn := _figure_files(path / FIGURES, page, figures):
        (path / FIGURES).mkdir(exist_ok=True)
    for file, content in (files | drawn).items():
        write_bytes(file, content, durable=False)
    return path / PAGE_FILE


def links_to(path: Path, address: str) -> bool:
    """Whether the folder has a page, and it leads there."""
    return (path / PAGE_FILE).is_file() and f'<nav><a href="{address}"' in _start(path / PAGE_FILE)


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")


def _start(file: Path) -> str:
    with file.open(encoding="utf-8", errors="replace") as stream:
        return stream.read(2**16)


def _not_ours(file: Path) -> InputError:
    return InputError(f"{file} was not written by fbftl; move it to make the report")


def _figure_files(folder: Path, page: Page, suffixes: Sequence[str]) -> dict[Path, bytes]:
    from fbftl_flwr.report.charts.rendering import as_file

    charts = [chart for block in page.blocks if isinstance(block, Charts) for chart in block.charts]
    named = zip(slugs([chart.title for chart in charts]), charts, strict=True)
    files = {folder / f"{name}.{suffix}": chart for name, chart in named for suffix in suffixes}
    for file in files:
        if file.exists() and SIGNATURE.encode() not in file.read_bytes():
            raise _not_ours(file)
    return {file: as_file(chart, file.suffix[1:], SIGNATURE) for file, chart in files.items()}


def _inline(chart: Chart) -> dict[str, Any]:
    from fbftl_flwr.report.charts.rendering import as_inline

    (svg, plot), readings = as_inline(chart), chart.readings
    # Each distinct reading is stored once, since a large federation has millions of cells.
    texts: dict[str, int] = {}
    cells = [[texts.setdefault(text, len(texts)) for text in row] for row in readings.cells]
    data = readings._asdict() | {"plot": plot, "cells": cells, "texts": list(texts)}
    return {"svg": svg, "readings": data, "scale": chart.width / WIDTH}


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(
        base64=lambda content: base64.b64encode(content).decode(),
        kind=lambda block: type(block).__name__,
        inline=_inline,
        around_spans=re.compile(r"(\(?-?[\d.]+(?:-| to -?| ± )[\d.]+\)?)").split,
        narrow=lambda table: split_columns(table, [1] * len(table.header), MOST_COLUMNS),
    )
    # Only a very long word may break, or a narrow column would split every number.
    environment.tests["plain"] = lambda text: max(map(len, text.split()), default=0) <= 16
    digest = hashlib.sha256(TOOLTIPS.encode()).digest()
    return environment.from_string(PAGE, {"style": STYLE, "script": TOOLTIPS, "digest": digest})
