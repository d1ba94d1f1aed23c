"""Adds finished sweeps' rows to `experiments/results/NAME.csv`, replacing the same cells'."""

import argparse
from pathlib import Path

import pandas as pd
from result_tables import RESULTS, measured

from fbftl_flwr.report.runs import find_runs
from fbftl_flwr.report.tables import run_records
from fbftl_flwr.sweeps.grid import expand

MEASURES = (
    r"^(accuracy$|accuracies.*rate|attack_success|filter|eraser.*rate|trigger\.(lpips$|mask|flat)"
    r"|repair\.accuracy_change\.(value|low|high))"
)


def publish(name: str, folders: list[Path]) -> None:
    cells = expand(name, check_paths=False)
    axes, keys = list(cells[0].labels), {cell.key for cell in cells}
    runs = [run for folder in folders for run in find_runs(folder)[0]]
    for run in runs:
        if run.name.rpartition("-")[2] not in keys:
            raise SystemExit(f"{run.folder.path} has other settings than any cell of {name}")
        if run.result.faults:
            raise SystemExit(f"{run.folder.path} had faults")
    records = pd.DataFrame(run_records(runs))
    rows = pd.concat([records[axes].astype(str), records.filter(regex=MEASURES)], axis=1)
    if (RESULTS / f"{name}.csv").exists():
        rows = pd.concat([measured(name), rows]).drop_duplicates(axes, keep="last")
    order = [tuple(map(str, cell.labels.values())) for cell in cells]
    rows = rows.set_index(rows[axes].apply(lambda labels: order.index(tuple(labels)), axis=1))
    rows.sort_index().to_csv(RESULTS / f"{name}.csv", index=False, float_format="%.6g")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="an experiment's name")
    parser.add_argument("folders", nargs="+", type=Path, help="the --out of its sweeps")
    publish(**vars(parser.parse_args()))
