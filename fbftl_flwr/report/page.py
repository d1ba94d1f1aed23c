"""Writing a folder's report: one offline page, with CSV, Markdown and LaTeX beside it."""

import base64
import re
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from fbftl_flwr.disk.files import write_bytes
from fbftl_flwr.report import charts, tables
from fbftl_flwr.report.finding import finding
from fbftl_flwr.report.formats import as_csv, as_latex, as_markdown
from fbftl_flwr.report.groups import Group, group_runs
from fbftl_flwr.report.paths import without_paths
from fbftl_flwr.report.runs import find_runs
from fbftl_flwr.report.summary import details, problems
from fbftl_flwr.report.template import PAGE, STYLE
from fbftl_flwr.runtime.errors import InputError

# Each adds a picture to the page.
MAX_DETAILED_GROUPS = 40

# How each of our files begins. A folder of runs may hold a user's own files of these names.
TITLES = "(Attack and controls|Accuracy|Attacks by defence)"
SIGNATURES = {
    "report.html": r"<!doctype html>.*<title>Backdoor audit: ",
    "results.csv": r"\ufeff(run,.*model_digest|\s*$)",
    "tables.md": rf"## {TITLES}\n\n\| (Model|Defence) \|",
    "tables.tex": rf"\\begin{{table}}\n\\centering\n\\caption{{{TITLES}\. ",
}


def write_report(path: Path) -> Path:
    path = path.expanduser().absolute()
    runs, unfinished = without_paths(*find_runs(path), path)
    refuse_to_overwrite(path, SIGNATURES)
    groups = group_runs(runs)
    single = len(runs) == 1
    if single:
        shown = [tables.controls_table(runs[0].result), *tables.filter_tables(runs[0].result)]
    else:
        shown = [tables.matrix_table(groups), tables.groups_table(groups)]
    page = _template().render(
        title=f"Backdoor audit: {path.name}",
        style=STYLE,
        finding=finding(groups, len(unfinished)),
        unfinished=unfinished,
        single=single,
        tables=shown,
        models=tables.MODELS,
        views=[_view(group) for group in groups[:MAX_DETAILED_GROUPS]],
    )
    files = {
        "report.html": page.lstrip(),
        # Spreadsheets need the byte-order mark to read accents.
        "results.csv": "\ufeff" + as_csv(tables.run_records(runs)),
        "tables.md": "\n".join(map(as_markdown, shown)),
        "tables.tex": "\n".join(map(as_latex, shown)),
    }
    for name, text in files.items():
        write_bytes(path / name, text.encode(errors="replace"), durable=False)
    return path / "report.html"


def refuse_to_overwrite(path: Path, signatures: dict[str, str]) -> None:
    for name, signature in signatures.items():
        if (file := path / name).exists():
            with file.open(encoding="utf-8", errors="replace") as stream:
                if not re.match(signature, stream.read(2**16), re.DOTALL):
                    raise InputError(f"{file} was not written by fbftl; move it to make the report")


@cache
def _template() -> jinja2.Template:
    return jinja2.Environment(autoescape=True, trim_blocks=True).from_string(PAGE)


def _view(group: Group) -> dict[str, Any]:
    run = group.runs[0]
    result, rounds, picture = run.result, run.folder.read_rounds(), run.folder.gallery_file
    return {
        "run": run,
        "title": f"{group.attack} against {group.defence or tables.NO_DEFENCE}",
        "problems": list(problems(result)),
        "details": list(details(result)),
        "controls": tables.controls_table(result),
        "charts": charts.line_charts(result, rounds),
        "shares": charts.share_rows(result, rounds),
        "filters": tables.filter_tables(result),
        "gallery": base64.b64encode(picture.read_bytes()).decode() if picture.is_file() else None,
    }
