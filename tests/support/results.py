"""Runs with chosen outcomes, for testing what is concluded from them."""

import numpy as np

from fbftl_flwr import Scenario
from fbftl_flwr.evaluation.rates import wilson
from fbftl_flwr.evaluation.verdict import judged
from fbftl_flwr.report.runs import Run
from fbftl_flwr.scenario.keys import nest
from fbftl_flwr.store.outcomes import Answers, Outcomes
from fbftl_flwr.store.result import Result

N = 1000


def answers(wanted, counts):
    """Each model hits the first so many images."""
    given = [np.where(np.arange(N) < count, wanted, (wanted + 1) % 10) for count in counts]
    rates = dict(zip(("attacked", "no_attackers", "pretrained"), counts, strict=True))
    return Answers(np.arange(N), wanted, *given), {k: wilson(v, N) for k, v in rates.items()}


def made(rule, successes, correct=900, *, attacked=None, start=800, complete=True, **settings):
    """Counts are out of 1,000. The controls succeed on 100, and the pre-trained model has `start`
    images right."""
    test, accuracies = answers(np.arange(N) % 10, (attacked or correct, correct, start))
    triggered, success = answers(np.zeros(N, int), (successes, 100, 100))
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    scenario = Scenario.model_validate(nest({"defense.aggregator": rule} | settings))
    result = Result.model_validate(
        dict.fromkeys(("trigger", "filter"))
        | {"scenario": scenario.model_dump(mode="json"), "model_digest": "", "accuracy": 0}
        | {"accuracies": accuracies, "attack_success": success, "attack_complete": complete}
        | {"clients": [{"partition": 0, "role": "attacker"}], "faults": [], "warnings": []}
        | {"classes": list("0123456789"), "target": "0", "image_shape": [1, 8, 8]}
        | {"seconds": dict.fromkeys(("pretrain", "triggers", "rounds", "median_round", "total"), 0)}
        | {"environment": {}, "aggregation": dict.fromkeys(AGGREGATION)}
    )
    outcomes = Outcomes(test, triggered)
    return Run(rule, None, judged(result, [], outcomes), outcomes)


def seeds(rule, *counts, **options):
    return [made(rule, count, seed=seed, **options) for seed, count in enumerate(counts)]


AGGREGATION = ("told_attackers", "attackers_share", "attackers_turned_away", "honest_turned_away")
