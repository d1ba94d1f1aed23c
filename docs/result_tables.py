"""Our figures beside the papers', from `experiments/results`."""

import json
from pathlib import Path

import pandas as pd

from fbftl_flwr.report.formats import markdown_rows
from fbftl_flwr.sweeps.grid import expand

RESULTS = Path(__file__).parents[1] / "experiments" / "results"
PAPERS = json.loads((RESULTS / "papers.json").read_text())


def _mean(runs: pd.DataFrame, column: str) -> str:
    return f"{100 * runs[column].mean():.1f}" if _has(runs, column) else ""


def _has(runs: pd.DataFrame, column: str) -> bool:
    return column in runs and runs[column].notna().all()


def _rate(runs: pd.DataFrame, model: str) -> str:
    rate, low, high = (
        _mean(runs, f"attack_success.{model}.{end}") for end in ("rate", "low", "high")
    )
    return rate and f"{rate} ({low}-{high})"


def _range(runs: pd.DataFrame) -> str:
    column = "attack_success.attacked.rate"
    if len(runs) < 2 or not _has(runs, column):
        return str(len(runs))
    return f"{len(runs)} ({100 * runs[column].min():.1f}-{100 * runs[column].max():.1f})"


def _figures(runs: pd.DataFrame) -> dict[str, str]:
    count, lpips = "attack_success.attacked.n", "trigger.lpips"
    return {
        "Success": _rate(runs, "attacked"),
        "No attackers": _rate(runs, "no_attackers"),
        "Pre-trained": _rate(runs, "pretrained"),
        "n": f"{runs[count].min():.0f}" if _has(runs, count) else "",
        "Seeds": _range(runs),
        "Accuracy": f"{_mean(runs, 'accuracy')} / {_mean(runs, 'accuracies.no_attackers.rate')}",
        "LPIPS": f"{runs[lpips].mean():.4f}" if _has(runs, lpips) else "",
        "Precision": _mean(runs, "filter.precision"),
        "Recall": _mean(runs, "filter.recall"),
    }


def experiment(name: str) -> str:
    """A row for each setting that was run, and a line for those that were not."""
    cells = expand(name, check_paths=False)
    axes = [axis for axis in cells[0].labels if axis != "seed"]
    settings = dict.fromkeys(tuple(str(cell.labels[axis]) for axis in axes) for cell in cells)
    if not (RESULTS / f"{name}.csv").exists():
        return "Not run.\n"
    measured = pd.read_csv(RESULTS / f"{name}.csv", dtype=dict.fromkeys(axes, str))
    rows, absent = [], []
    for labels in settings:
        runs = measured[(measured[axes] == labels).all(axis=1)]
        if runs.empty:
            absent.append(labels)
            continue
        paper = PAPERS.get(name, {}).get("/".join(labels), "")
        rows.append(dict(zip(axes, labels, strict=True)) | _figures(runs) | {"Paper": paper})
    header = [column for column in rows[0] if any(row[column] for row in rows)]
    table = markdown_rows(header, [[row[column] for column in header] for row in rows])
    begun = {row[axes[0]] for row in rows}
    names = dict.fromkeys(
        " ".join(labels) if labels[0] in begun else labels[0] for labels in absent
    )
    return table + (f"\nNot run: {', '.join(names)}.\n" if absent else "")


def poster() -> str:
    runs = pd.read_csv(RESULTS / "rg-fedavg-table1.csv").query("`defense.filter` == 'confidence'")
    rows = [
        ["The poster's Table I", "2,394", "6", "1,905", "55,695", "96.8", "55.7", "99.75", "71.5"]
    ]
    for name, prefix in (("all", "filter"), ("the four attacked", "filter.attacked_clients")):
        kinds = ("poisoned_dropped", "poisoned_kept", "clean_dropped", "clean_kept")
        counts = [f"{runs[f'{prefix}.confusion.{kind}'].mean():,.0f}" for kind in kinds]
        scores = [
            _mean(runs, f"{prefix}.{score}") for score in ("accuracy", "precision", "recall", "f1")
        ]
        rows.append([f"Ours, {name} clients", *counts, *scores])
    header = ["", "Poisoned, dropped", "Poisoned, kept", "Clean, dropped", "Clean, kept"]
    return markdown_rows([*header, "Accuracy", "Precision", "Recall", "F1"], rows)
