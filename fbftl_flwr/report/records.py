"""The rows of `results.csv`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fbftl_flwr.report.naming import varying_keys
from fbftl_flwr.report.runs import Run, find_runs
from fbftl_flwr.scenario.keys import flatten


def run_records(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """One flat record for each run, with numbers as numbers."""
    always = ["data.source", "model.name", "attack.name", "defense.aggregator", "seed"]
    keys = list(dict.fromkeys([*always, *varying_keys(runs)]))
    left_out = {
        "format",
        "scenario",
        "clients",
        "faults",
        "warnings",
        "classes",
        "inputs",
        "image_shape",
        "origin",
        "ignored_settings",
    }
    excluded: dict[str, Any] = dict.fromkeys([*left_out, "environment"], True)
    excluded["suspicion"] = {"threshold", "scores", "suspects", "twin_suspects"}
    excluded["trigger"] = {"texts"}
    excluded["certificate"] = {"clients": {"curve", "failed_groups"}}
    records = []
    for run in runs:
        measures = flatten(run.result.model_dump(exclude=excluded))
        records.append(
            {"run": run.name, **run.labels, **{key: run.settings.get(key) for key in keys}}
            | {key: value for key, value in measures.items() if value is not None}
            | {"faults": len(run.result.faults)}
        )
    return records


def sweep_records(path: Path) -> list[dict[str, Any]]:
    """A failed cell's record has only its labels and an `error`."""
    runs, failed = find_runs(path)
    records = [record | {"error": None} for record in run_records(runs)]
    return records + [{"run": Path(c.folder).name, **c.labels, "error": c.error} for c in failed]
