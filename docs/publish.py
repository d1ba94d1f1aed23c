"""Adds finished sweeps' rows to `experiments/results/NAME.csv`, replacing the same cells'."""

import argparse
from collections import defaultdict
from pathlib import Path

import pandas as pd
from result_tables import RESULTS, axes_of, cells_of, labels_of, measured

from fbftl_flwr.report.records import run_records
from fbftl_flwr.report.runs import find_runs
from fbftl_flwr.scenario.loading import load_scenario, parse_overrides
from fbftl_flwr.sweeps.grid import Cell, expand

MEASURES = (
    r"^(verdict\.kind|attack_complete|accuracy$|accuracies.*rate|attack_success|filter"
    r"|certificate\.clients\.(groups|.*rate)"
    r"|certificate\.patch\.(.*\.(rate|n|low|high)$|worst_target|accuracy_cost|seconds)"
    r"|eraser.*rate|trigger\.(lpips$|mask|flat|noise_success\.rate)"
    r"|repair\.accuracy_change\.(value|low|high))"
)


def publish(
    name: str, folders: list[Path], overrides: dict | None = None, only: dict | None = None
) -> None:
    """`overrides` and `only` are those that the sweeps were run with. An override, such as a local
    copy of the data, may make cells equal; `only` must then say which of them ran."""
    axes, cells = axes_of(name), defaultdict(list)
    for cell in expand(name, only=only, check_paths=False):
        as_run = Cell({}, load_scenario(cell.scenario, overrides, check_paths=False))
        cells[as_run.key].append(cell)
    runs = [run for folder in folders for run in find_runs(folder)[0]]
    keys = [run.name.rpartition("-")[2] for run in runs]
    for run, key in zip(runs, keys, strict=True):
        if not cells[key]:
            raise SystemExit(f"{run.folder.path} has other settings than any cell of {name}")
        if len(cells[key]) > 1:
            both = " or ".join(cell.title for cell in cells[key][:2])
            raise SystemExit(f"{run.folder.path} could be {both}; say which with --only")
        if run.result.faults:
            raise SystemExit(f"{run.folder.path} had faults")
    measures = pd.DataFrame(run_records(runs)).filter(regex=MEASURES)
    rows = pd.concat(
        [pd.DataFrame([labels_of(cells[key][0], axes) for key in keys]), measures], axis=1
    )
    if (RESULTS / f"{name}.csv").exists():
        rows = pd.concat([measured(name), rows]).drop_duplicates(axes, keep="last")
    order = [tuple(labels_of(cell, axes).values()) for cell in cells_of(name)]
    rows = rows.set_index(rows[axes].apply(lambda own: order.index(tuple(own)), axis=1))
    rows.sort_index().to_csv(RESULTS / f"{name}.csv", index=False, float_format="%.6g")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="an experiment's name")
    parser.add_argument("folders", nargs="+", type=Path, help="the --out of its sweeps")
    for option in ("--set", "--only"):
        parser.add_argument(option, action="append", default=[], help="as given to the sweeps")
    given = parser.parse_args()
    publish(given.name, given.folders, parse_overrides(given.set), parse_overrides(given.only))
