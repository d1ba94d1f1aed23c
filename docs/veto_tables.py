"""The vetoes' bounds and costs, from `experiments/results/veto.csv`."""

import pandas as pd
from result_tables import TWIN, Selection, measured

from fbftl_flwr.report.formats import markdown_rows

PROOF = "certificate.patch"


def _rate(run: pd.Series, column: str) -> str:
    rate, low, high = (100 * run[f"{column}.{part}"] for part in ("rate", "low", "high"))
    return "" if pd.isna(rate) else f"{rate:.1f} ({low:.1f}-{high:.1f})"


def _runs(only: Selection) -> list[pd.Series]:
    runs = measured("veto")
    return [run for _, run in runs.iterrows() if all(run[axis] in only[axis] for axis in only)]


def bounds(only: Selection) -> str:
    rows = [
        [
            run["data"],
            _rate(run, f"{PROOF}.mean_bound"),
            _rate(run, f"{PROOF}.worst_bound"),
            f"{100 * run[TWIN]:.1f} / {100 * run[f'{PROOF}.accuracy_without.rate']:.1f}",
            f"{100 * run[f'{PROOF}.accuracy_cost']:.1f}",
            f"{100 * run[f'{PROOF}.refused.rate']:.1f}",
            f"{1000 * run[f'{PROOF}.seconds']:.1f} / {1000 * run[f'{PROOF}.seconds_without']:.2f}",
        ]
        for run in _runs(only)
    ]
    header = ["data", "Bound, mean target", "Bound, worst target", "Accuracy, with / without"]
    return markdown_rows([*header, "Cost", "Refused", "ms an image, with / without"], rows)


def attacks() -> str:
    rows = [
        [
            *(run["data"], run["defence"], run["attack"]),
            _rate(run, "attack_success.attacked"),
            _rate(run, "attack_success.no_attackers"),
            _rate(run, f"{PROOF}.mask_bound"),
            f"{100 * run[TWIN]:.1f}",
            "" if pd.isna(cost := run[f"{PROOF}.accuracy_cost"]) else f"{100 * cost:.1f}",
        ]
        for run in _runs({})
    ]
    header = ["data", "defence", "attack", "Success", "No attackers", "Bound, real masks"]
    return markdown_rows([*header, "Accuracy", "Vetoes' cost"], rows)
