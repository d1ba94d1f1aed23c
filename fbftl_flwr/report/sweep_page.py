"""The page that compares several runs."""

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from fbftl_flwr.report import comparison_tables as tables
from fbftl_flwr.report.blocks import Block, Cell, Charts, Folded, Link, Notes, Page, Table
from fbftl_flwr.report.charts.comparisons import by_round, heat_maps
from fbftl_flwr.report.figures import percent
from fbftl_flwr.report.finding import finding
from fbftl_flwr.report.groups import Group, group_runs
from fbftl_flwr.report.ranking import rankings
from fbftl_flwr.report.records import run_records
from fbftl_flwr.report.runs import Run
from fbftl_flwr.report.summary import problems
from fbftl_flwr.report.writing import PAGE_FILE
from fbftl_flwr.store.recommendation import is_recommendation
from fbftl_flwr.store.sweep_folder import CellEntry

MOST_CHARTS = 24  # Of each kind.


def address(folder: Path, start: Path) -> str:
    """Of the page in `folder`, as seen from the one in `start`."""
    return quote(os.fsencode(Path(os.path.relpath(folder / PAGE_FILE, start)).as_posix()))


def sweep_page(path: Path, runs: Sequence[Run], unfinished: Sequence[CellEntry]) -> Page:
    groups = group_runs(runs)
    missing = [f"{_title(cell)}: {cell.error or 'not run yet'}" for cell in unfinished]
    controls = (tables.success_table, tables.accuracy_table, tables.proofs_table)
    blocks: list[Block] = [
        Notes(finding(groups, len(unfinished)), "finding"),
        Notes(missing, "problem"),
        *map(tables.ranking_table, rankings(groups)),
        Charts(list(heat_maps(groups)), MOST_CHARTS),
        Charts(list(by_round(groups)), MOST_CHARTS),
        *map(tables.matrix_table, tables.matrices(groups)),
        *(table for make in controls if (table := make(groups)).rows),
        *[Folded("Every run", [_runs_table(path, groups)], open=True)] * bool(groups),
    ]
    links = [Link("The recommendation", address(path.parent, path))] * is_recommendation(
        path.parent
    )
    return Page("audit", path.name, blocks, run_records(runs), links=links)


def _title(cell: CellEntry) -> str:
    return ", ".join(f"{axis}={label}" for axis, label in cell.labels.items()) or cell.folder


def _runs_table(path: Path, groups: Sequence[Group]) -> Table:
    rows = [
        [
            Cell(
                f"{group.attack} against {group.defence_name}", link=address(run.folder.path, path)
            ),
            *(str(run.result.scenario["seed"]), run.verdict.kind.replace("-", " ")),
            *(percent(run.success), percent(run.result.accuracy), " ".join(problems(run.result))),
        ]
        for group in groups
        for run in group.runs
    ]
    header = ["Run", "Seed", "Verdict", "Success", "Accuracy", "Problems"]
    if not any(row[-1] for row in rows):
        header, rows = header[:-1], [row[:-1] for row in rows]
    caption = "Each run's page has its clients, its triggers, and the command that repeats it."
    return Table("", header, rows, caption)
