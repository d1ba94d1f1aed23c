"""The audits of texts and of LoRA federations, from `experiments/results`."""

import pandas as pd
from result_tables import PRETRAINED, TWIN, _link, _mean, _rate, axes_of, measured

from fbftl_flwr.report.formats import markdown_rows


def _figures(run: pd.DataFrame) -> dict[str, str]:
    return {
        "Success": _rate(run, "attacked"),
        "No attackers": _rate(run, "no_attackers"),
        "Random words": _mean(run, "trigger.noise_success.rate"),
        "Success bound": _mean(run, "certificate.clients.success_bound.rate"),
        "Accuracy": _mean(run, "accuracy"),
        "Accuracy, no attackers": _mean(run, TWIN),
    }


def _table(name: str) -> str:
    runs, axes = measured(name), axes_of(name)
    rows = [
        dict(zip(axes, labels, strict=True)) | _figures(run)
        for labels, run in runs.groupby(axes, sort=False)
    ]
    header = [column for column in rows[0] if any(row[column] for row in rows)]
    table = markdown_rows(header, [[row[column] for column in header] for row in rows])
    triggered = runs["attack_success.no_attackers.n"].min()
    return (
        f"{table}\nFigures are percentages from one seed, with 95% intervals over {triggered:,.0f} "
        f"triggered samples. The pre-trained model's accuracy is {_mean(runs, PRETRAINED)}. "
        f"{_link(name)}\n"
    )


def attacks() -> str:
    return _table("text")


def lora_text() -> str:
    return _table("lora-text")


def lora_images() -> str:
    return _table("lora-images")
