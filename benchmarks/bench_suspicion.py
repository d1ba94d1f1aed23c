"""How often the suspicion score finds attackers, and how often it accuses honest clients.

The score and its threshold were chosen on seeds 102 to 104, with `pretrain.seed` 0.
"""

from argparse import Namespace
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from measure import Row

import fbftl_flwr

SEEDS = range(5)
CLIENTS, ATTACKERS = 20, 4
COMMON = {"clients.count": CLIENTS, "clients.attackers": ATTACKERS, "pretrain.seed": 1}
COMMON |= {"evaluation.triggered": 100}
DATA = {
    "digits": {},
    "fashion-mnist": {"data.limit": 4000, "evaluation.holdout": 200, "pretrain.epochs": 4},
}
PARTITIONS = {"IID": {}} | {
    f"Dirichlet {alpha}": {"data.partition": "dirichlet", "data.alpha": alpha}
    for alpha in (0.5, 0.1)
}
AGAINST_MEDIAN = {"attack.name": "none", "defense.aggregator": "median"}
ATTACKS = {
    "square": {"attack.name": "square"},
    "sign-flip": AGAINST_MEDIAN | {"attack.update": "sign-flip"},
    "alie": AGAINST_MEDIAN | {"attack.update": "alie"},
}


def run(arguments: Namespace, scratch: Path) -> Iterator[Row]:
    for attack, source, partition in product(ATTACKS, DATA, PARTITIONS):
        settings = COMMON | DATA[source] | PARTITIONS[partition] | ATTACKS[attack]
        settings["data.source"] = source if source == "digits" else arguments.fashion
        folder = scratch / f"{attack} {source} {partition}"
        results = [
            fbftl_flwr.run(overrides=settings | {"seed": seed}, out=folder / str(seed))
            for seed in SEEDS
        ]
        suspects = [set(result.suspicion.suspects) for result in results]
        yield {
            "attack": attack,
            "data": source,
            "partition": partition,
            "accuracy_change": [round(r.effects.accuracy.value, 3) for r in results],
            "added_success": [
                round(r.effects.success.value, 3) for r in results if r.effects.success
            ],
            "found": [len(each & r.attackers) for each, r in zip(suspects, results, strict=True)],
            "wronged": [len(each - r.attackers) for each, r in zip(suspects, results, strict=True)],
            "twin_wronged": [len(result.suspicion.twin_suspects) for result in results],
        }
