"""Our figures beside the papers', from `experiments/results`."""

import json
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path

import pandas as pd

from fbftl_flwr.evaluation.differences import across_seeds, unpaired
from fbftl_flwr.evaluation.rates import wilson
from fbftl_flwr.report.cost import Cost
from fbftl_flwr.report.formats import markdown_rows
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.sweeps.grid import Cell, expand

RESULTS = Path(__file__).parents[1] / "experiments" / "results"
PAPERS = json.loads((RESULTS / "papers.json").read_text())
# FB-FTL takes the highest tau that "preserves" success; it gives no margin.
TAU_MARGIN = 0.05
KINDS = ("poisoned_dropped", "poisoned_kept", "clean_dropped", "clean_kept")
WITH_MASKS = ("fb-ftl-figure6", "fb-ftl-table6", "defences-budget")
TEST_IMAGES = {
    "cifar10": 10_000,
    "cinic10": 90_000,
    "fashion-mnist": 10_000,
    "gtsrb": 12_630,
    "svhn": 26_032,
}
# For each comparison of defences, the experiment and the labels of its undefended rows.
UNDEFENDED = {
    "calibrated-poster": ("rg-fedavg-table1", {"defense.filter": "none"}),
    "defences": ("defences", {"defence": "none", "attack": "plain-noise"}),
    "fb-ftl-figure9": ("fb-ftl-figure9", {"defense.aggregator": "mean"}),
    "fb-ftl-table8": ("fb-ftl-table8", {"defense.pretraining": "none"}),
    "fb-ftl-vs-rg-fedavg": ("fb-ftl-vs-rg-fedavg", {"defense.filter": "none"}),
    "rg-fedavg-aggregators": ("rg-fedavg-aggregators", {"defence": "mean"}),
    "rg-fedavg-settings": ("rg-fedavg-settings", {"defense.filter": "none"}),
    "rg-fedavg-table1": ("rg-fedavg-table1", {"defense.filter": "none"}),
}
TWIN, PRETRAINED = "accuracies.no_attackers.rate", "accuracies.pretrained.rate"

# The labels that a block wants on some axes.
Selection = Mapping[str, Collection[str]]


@cache
def cells_of(name: str) -> Sequence[Cell]:
    return expand(name, check_paths=False)


def axes_of(name: str) -> list[str]:
    fullest_first = sorted(cells_of(name), key=lambda cell: -len(cell.labels))
    return list(dict.fromkeys(axis for cell in fullest_first for axis in cell.labels))


def labels_of(cell: Cell, axes: Sequence[str]) -> dict[str, str]:
    """An axis that the cell does not read has an empty label."""
    return {axis: str(cell.labels.get(axis, "")) for axis in axes}


def measured(name: str) -> pd.DataFrame:
    """Labels stay text, so that they compare with a sweep's own."""
    axes = axes_of(name)
    runs = pd.read_csv(RESULTS / f"{name}.csv", dtype=dict.fromkeys(axes, str))
    return runs.fillna(dict.fromkeys(axes, ""))


def _selected(runs: pd.DataFrame, only: Selection) -> pd.DataFrame:
    """A run that does not read an axis stands for every label on it."""
    for axis, labels in only.items():
        runs = runs[runs[axis].isin([*labels, ""])]
    return runs


def _chosen(name: str, only: Selection) -> pd.DataFrame:
    runs = measured(name)
    for axis, labels in only.items():
        if unknown := set(labels) - set(runs[axis]):
            raise SystemExit(f"{name}.csv has no row with {axis}={unknown.pop()}")
    return _selected(runs, only)


def _mean(runs: pd.DataFrame, column: str) -> str:
    return f"{100 * runs[column].mean():.1f}" if _has(runs, column) else ""


def _has(runs: pd.DataFrame, column: str) -> bool:
    return column in runs and runs[column].notna().all()


def _rate(runs: pd.DataFrame, model: str) -> str:
    """As in a report, the brackets span every seed's interval."""
    column = f"attack_success.{model}"
    if not (rate := _mean(runs, f"{column}.rate")):
        return ""
    low, high = runs[f"{column}.low"].min(), runs[f"{column}.high"].max()
    return f"{rate} ({100 * low:.1f}-{100 * high:.1f})"


def _flagged(runs: pd.DataFrame) -> str:
    clean, triggered = (
        _mean(runs, f"eraser.{kind}_flagged.rate") for kind in ("clean", "triggered")
    )
    return clean and f"{triggered} / {clean}"


def _gain_kept(runs: pd.DataFrame, plain: pd.DataFrame, scenario: Scenario) -> str:
    """As a report judges runs that kept no image's outcome."""
    n = TEST_IMAGES[scenario.data.source] - scenario.data.public_from_test
    gains = [
        unpaired(wilson(round(twin * n), n), wilson(round(start * n), n))
        for twin, start in zip(plain[TWIN], plain[PRETRAINED], strict=True)
    ]
    gain = across_seeds(gains, None, new_seeds=False)
    lost = plain[TWIN].mean() - runs[TWIN].mean()
    if gain.low <= 0:
        return f"{-100 * lost:+z.1f} points"
    return Cost(lost, 1 - lost / gain.value, worthless=False).share


def _beside_not_federating(
    name: str, labels: dict[str, str], runs: pd.DataFrame, scenario: Scenario
) -> dict[str, str]:
    source, off = UNDEFENDED[name]
    shared = {axis: label for axis, label in labels.items() if label and axis in axes_of(source)}
    plain = _selected(measured(source), {axis: [label] for axis, label in (shared | off).items()})
    defence_axis = next(iter(off))
    is_plain = labels.get(defence_axis) == off[defence_axis]
    return {
        "Not federating": _mean(plain, PRETRAINED),
        "Gain kept": "" if is_plain else _gain_kept(runs, plain, scenario),
    }


def _figures(name: str, labels: dict[str, str], runs: pd.DataFrame, cell: Cell) -> dict[str, str]:
    compared, lpips = name in UNDEFENDED, "trigger.lpips"
    return {
        "Success": _rate(runs, "attacked"),
        "No attackers": _rate(runs, "no_attackers"),
        "Pre-trained": "" if compared else _rate(runs, "pretrained"),
        "Accuracy": f"{_mean(runs, 'accuracy')} / {_mean(runs, TWIN)}",
        **(_beside_not_federating(name, labels, runs, cell.scenario) if compared else {}),
        "Mask": _mean(runs, "trigger.mask_coverage") if name in WITH_MASKS else "",
        "LPIPS": f"{runs[lpips].mean():.4f}" if _has(runs, lpips) else "",
        "Precision": _mean(runs, "filter.precision"),
        "Recall": _mean(runs, "filter.recall"),
        "Flagged": _flagged(runs),
        "Paper": PAPERS.get(name, {}).get("/".join(filter(None, labels.values())), ""),
    }


def _span(values: Collection[float]) -> str:
    low, high = (f"{value:,.0f}" for value in (min(values), max(values)))
    return low if low == high else f"{low} to {high}"


def _link(name: str) -> str:
    return f"[{name}.csv](../experiments/results/{name}.csv) has every run."


def experiment(name: str, only: Selection) -> str:
    """A row for each selected setting that was run. An axis with one label gets no column."""
    chosen, axes = _chosen(name, only), [axis for axis in axes_of(name) if axis != "seed"]
    settings = {tuple(labels_of(cell, axes).items()): cell for cell in cells_of(name)}
    rows, seeds = [], set()
    for pairs, cell in settings.items():
        runs = chosen[chosen[axes].eq(pd.Series(dict(pairs))).all(axis=1)]
        if not runs.empty:
            shown = {axis: label for axis, label in pairs if len(only.get(axis, ())) != 1}
            rows.append(shown | _figures(name, dict(pairs), runs, cell))
            seeds.add(len(runs))
    header = [column for column in rows[0] if any(row[column] for row in rows)]
    table = markdown_rows(header, [[row[column] for column in header] for row in rows])
    images = _span(chosen["attack_success.no_attackers.n"].dropna())
    repeats = "one seed" if seeds == {1} else f"{_span(seeds)} seeds"
    return f"{table}\nEach row has {repeats} and {images} triggered images. {_link(name)}\n"


def tau() -> str:
    """The tau that held-out images choose, and its success on the test part."""
    tested, rows = measured("fb-ftl-figure6"), []
    for data, runs in measured("fb-ftl-choose-tau").groupby("data"):
        success = runs.groupby("attack.tau")["attack_success.attacked.rate"].mean()
        chosen = max(success.index[success >= success.max() - TAU_MARGIN], key=float)
        held_out, test = (
            part[(part["data"] == data) & (part["attack.tau"] == chosen)] for part in (runs, tested)
        )
        rates = [_rate(held_out, "attacked"), _rate(test, "attacked"), _rate(test, "no_attackers")]
        rows.append([data, chosen, *rates])
    header = ["data", "Chosen tau", "Success, held out", "Success, test", "No attackers, test"]
    return markdown_rows(header, rows)


def poster() -> str:
    runs = measured("rg-fedavg-table1").query("`defense.filter` == 'confidence'")
    rows = [
        ["The poster's Table I", "2,394", "6", "1,905", "55,695", "96.8", "55.7", "99.75", "71.5"]
    ]
    for name, prefix in (("all", "filter"), ("the four attacked", "filter.attacked_clients")):
        counts = [f"{runs[f'{prefix}.confusion.{kind}'].mean():,.0f}" for kind in KINDS]
        scores = [
            _mean(runs, f"{prefix}.{score}") for score in ("accuracy", "precision", "recall", "f1")
        ]
        rows.append([f"Ours, {name} clients", *counts, *scores])
    header = ["", "Poisoned, dropped", "Poisoned, kept", "Clean, dropped", "Clean, kept"]
    return markdown_rows([*header, "Accuracy", "Precision", "Recall", "F1"], rows)


def calibrated(only: Selection) -> str:
    """What the filter dropped; one round says nothing of the attack's success."""
    rows = []
    for _, run in _chosen("calibrated", only).iterrows():
        caught, missed, wronged, kept = (int(run[f"filter.confusion.{kind}"]) for kind in KINDS)
        poisoned = f"{caught} of {caught + missed}" if caught + missed else ""
        scores = [
            "" if pd.isna(score) or not poisoned else f"{100 * score:.1f}"
            for score in (run["filter.recall"], run["filter.precision"])
        ]
        clean = f"{wronged} of {wronged + kept:,} ({100 * wronged / (wronged + kept):.2f})"
        rows.append([run["data"], run["case"], poisoned, *scores, clean])
    header = ["data", "case", "Poisoned, dropped", "Recall", "Precision", "Clean, dropped"]
    return f"{markdown_rows(header, rows)}\n{_link('calibrated')}\n"
