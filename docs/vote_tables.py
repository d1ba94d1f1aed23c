"""The vote's measured figures beside its proven ones, from `experiments/results`."""

from result_tables import PRETRAINED, TWIN, _link, _mean, measured

from fbftl_flwr.report.formats import markdown_rows

COLUMNS = {
    "Accuracy, no attackers": TWIN,
    "Accuracy, attacked": "accuracy",
    "Proven accuracy": "certificate.clients.accuracy.rate",
    "Success, no attackers": "attack_success.no_attackers.rate",
    "Success, attacked": "attack_success.attacked.rate",
    "Success bound": "certificate.clients.success_bound.rate",
}


def against_fedavg() -> str:
    runs, axes = measured("vote"), ["federation", "heads"]
    settings = runs.groupby(axes, sort=False)
    rows = [[*labels, *(_mean(own, key) for key in COLUMNS.values())] for labels, own in settings]
    return (
        f"{markdown_rows([*axes, *COLUMNS], rows)}\nEach figure is a percentage, and the mean of "
        f"{settings.size().min()} seeds. The pre-trained model's accuracy is "
        f"{_mean(runs, PRETRAINED)}. {_link('vote')}\n"
    )
