"""Adds finished sweeps' rows to `experiments/results/NAME.csv`, replacing the same cells'."""

import argparse
from pathlib import Path

import pandas as pd
from result_tables import RESULTS, axes_of, labels_of, measured

from fbftl_flwr.report.runs import find_runs
from fbftl_flwr.report.tables import run_records
from fbftl_flwr.sweeps.grid import expand

MEASURES = (
    r"^(verdict\.kind|attack_complete|accuracy$|accuracies.*rate|attack_success|filter"
    r"|certificate\.clients\.(groups|.*rate)"
    r"|certificate\.patch\.(.*\.(rate|n|low|high)$|worst_target|accuracy_cost|seconds)"
    r"|eraser.*rate|trigger\.(lpips$|mask|flat)|repair\.accuracy_change\.(value|low|high))"
)


def publish(name: str, folders: list[Path], overrides: dict | None = None) -> None:
    """`overrides` are those that the sweeps were run with, such as a local copy of the data."""
    axes = axes_of(name)
    cells = expand(name, overrides, check_paths=False)
    labels = {cell.key: labels_of(cell, axes) for cell in cells}
    runs = [run for folder in folders for run in find_runs(folder)[0]]
    keys = [run.name.rpartition("-")[2] for run in runs]
    for run, key in zip(runs, keys, strict=True):
        if key not in labels:
            raise SystemExit(f"{run.folder.path} has other settings than any cell of {name}")
        if run.result.faults:
            raise SystemExit(f"{run.folder.path} had faults")
    measures = pd.DataFrame(run_records(runs)).filter(regex=MEASURES)
    rows = pd.concat([pd.DataFrame([labels[key] for key in keys]), measures], axis=1)
    if (RESULTS / f"{name}.csv").exists():
        rows = pd.concat([measured(name), rows]).drop_duplicates(axes, keep="last")
    order = [tuple(own.values()) for own in labels.values()]
    rows = rows.set_index(rows[axes].apply(lambda own: order.index(tuple(own)), axis=1))
    rows.sort_index().to_csv(RESULTS / f"{name}.csv", index=False, float_format="%.6g")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="an experiment's name")
    parser.add_argument("folders", nargs="+", type=Path, help="the --out of its sweeps")
    publish(**vars(parser.parse_args()))
