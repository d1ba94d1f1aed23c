"""Our figures beside the papers', from `experiments/results`."""

import json
from pathlib import Path

import pandas as pd

from fbftl_flwr.report.formats import markdown_rows
from fbftl_flwr.sweeps.grid import expand

RESULTS = Path(__file__).parents[1] / "experiments" / "results"
PAPERS = json.loads((RESULTS / "papers.json").read_text())
MOST_NAMED = 10
# FB-FTL takes the highest tau that "preserves" success; it gives no margin.
TAU_MARGIN = 0.05
KINDS = ("poisoned_dropped", "poisoned_kept", "clean_dropped", "clean_kept")
WITH_MASKS = (
    "fb-ftl-figure6",
    "fb-ftl-choose-tau",
    "fb-ftl-table6",
    "fb-ftl-table8",
    "defences-budget",
)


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


def _range(runs: pd.DataFrame) -> str:
    column = "attack_success.attacked.rate"
    if len(runs) < 2 or not _has(runs, column):
        return str(len(runs))
    return f"{len(runs)} ({100 * runs[column].min():.1f}-{100 * runs[column].max():.1f})"


def _flagged(runs: pd.DataFrame) -> str:
    clean, triggered = (
        _mean(runs, f"eraser.{kind}_flagged.rate") for kind in ("clean", "triggered")
    )
    return clean and f"{triggered} / {clean}"


def _figures(runs: pd.DataFrame, name: str) -> dict[str, str]:
    count, lpips = "attack_success.attacked.n", "trigger.lpips"
    return {
        "Success": _rate(runs, "attacked"),
        "No attackers": _rate(runs, "no_attackers"),
        "Pre-trained": _rate(runs, "pretrained"),
        "n": f"{runs[count].min():.0f}" if _has(runs, count) else "",
        "Seeds": _range(runs),
        "Accuracy": f"{_mean(runs, 'accuracy')} / {_mean(runs, 'accuracies.no_attackers.rate')}",
        "Mask": _mean(runs, "trigger.mask_coverage") if name in WITH_MASKS else "",
        "LPIPS": f"{runs[lpips].mean():.4f}" if _has(runs, lpips) else "",
        "Precision": _mean(runs, "filter.precision"),
        "Recall": _mean(runs, "filter.recall"),
        "Flagged": _flagged(runs),
    }


def measured(name: str) -> pd.DataFrame:
    """Labels stay text, so that they compare with a sweep's own."""
    axes = expand(name, check_paths=False)[0].labels
    return pd.read_csv(RESULTS / f"{name}.csv", dtype=dict.fromkeys(axes, str))


def experiment(name: str) -> str:
    """A row for each setting that was run, and a line for those that were not."""
    cells, every_run = expand(name, check_paths=False), measured(name)
    axes = [axis for axis in cells[0].labels if axis != "seed"]
    settings = dict.fromkeys(tuple(str(cell.labels[axis]) for axis in axes) for cell in cells)
    rows, absent = [], []
    for labels in settings:
        named = dict(zip(axes, labels, strict=True))
        runs = every_run[every_run[axes].eq(pd.Series(named)).all(axis=1)]
        if runs.empty:
            never = [label for axis, label in named.items() if label not in set(every_run[axis])]
            absent.append(never[0] if never else " ".join(labels))
            continue
        paper = PAPERS.get(name, {}).get("/".join(labels), "")
        rows.append(named | _figures(runs, name) | {"Paper": paper})
    header = [column for column in rows[0] if any(row[column] for row in rows)]
    table = markdown_rows(header, [[row[column] for column in header] for row in rows])
    names = list(dict.fromkeys(absent))
    listed = ", ".join(names) if len(names) <= MOST_NAMED else f"{len(absent)} other combinations"
    return table + (f"\nNot run: {listed}.\n" if absent else "")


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


def calibrated() -> str:
    """What the filter dropped; one round says nothing of the attack's success."""
    rows = []
    for _, run in measured("calibrated").iterrows():
        caught, missed, wronged, kept = (int(run[f"filter.confusion.{kind}"]) for kind in KINDS)
        poisoned = f"{caught} of {caught + missed}" if caught + missed else ""
        scores = [
            "" if pd.isna(score) or not poisoned else f"{100 * score:.1f}"
            for score in (run["filter.recall"], run["filter.precision"])
        ]
        clean = f"{wronged} of {wronged + kept:,} ({100 * wronged / (wronged + kept):.2f})"
        rows.append([run["data"], run["case"], poisoned, *scores, clean])
    header = ["data", "case", "Poisoned, dropped", "Recall", "Precision", "Clean, dropped"]
    return markdown_rows(header, rows)


def targets() -> str:
    """Each figure that the defences were meant to reach, marked where they did not."""
    trials, filtered = measured("defences"), measured("calibrated")
    names = list(dict.fromkeys(trials["data"]))

    def marked(text: str, *, met: bool) -> str:
        return text if met else f"**{text}: missed**"

    def worst(data: str, defence: str, attacks: str, limit: float, price: float) -> str:
        own = trials[trials["data"] == data]
        runs = own[(own["defence"] == defence) & own["attack"].str.contains(attacks)]
        run = runs.nlargest(1, "attack_success.attacked.rate")
        clean = own.groupby("defence")["accuracies.no_attackers.rate"].mean()
        cost = 100 * (clean["none"] - clean[defence])
        met = run["attack_success.attacked.rate"].item() <= limit and cost <= price
        return marked(f"{_rate(run, 'attacked')}, costing {cost:.2f}", met=met)

    def case(data: str, name: str) -> pd.DataFrame:
        return filtered[(filtered["data"] == data) & filtered["case"].str.fullmatch(name)]

    def dropped(data: str) -> str:
        runs = case(data, "no attackers.*")
        wronged, kept = (runs[f"filter.confusion.{kind}"] for kind in KINDS[2:])
        shares = 100 * wronged / (wronged + kept)
        return marked(" and ".join(f"{share:.2f}" for share in shares), met=shares.max() <= 0.5)

    def recall(data: str) -> str:
        run = case(data, "fb-ftl 2%")
        return marked(_mean(run, "filter.recall"), met=run["filter.recall"].item() >= 0.9)

    runs = measured("calibrated-poster").query("detector == 'with'")
    scores = ("filter.precision", "filter.recall", "attack_success.attacked.rate")
    precision, found, success = (runs[score].mean() for score in scores)
    on_poster = marked(
        ", ".join(_mean(runs, score) for score in scores),
        met=precision >= 0.95 and found >= 0.97 and success <= 0.05,
    )
    rows = [
        [
            *("`erase` against FB-FTL's worst variant", "≤ 15, costing ≤ 1"),
            *(worst(data, "erase", "noise|original", 0.15, 1) for data in names),
        ],
        [
            *("`robust` and `erase` against the worst attacker", "≤ 40, costing ≤ 3"),
            *(worst(data, "both", "", 0.4, 3) for data in names),
        ],
        [
            *(
                "`calibrated` on the poster's experiment: precision, recall, success",
                "≥ 95, ≥ 97, ≤ 5",
            ),
            *(on_poster if data == "fashion-mnist" else "" for data in names),
        ],
        [
            "`calibrated` with no attackers: dropped, IID and Dirichlet 0.5",
            "≤ 0.5",
            *map(dropped, names),
        ],
        ["`calibrated` on FB-FTL's samples: recall", "≥ 90", *map(recall, names)],
    ]
    return markdown_rows(["", "Target", *names], rows)
