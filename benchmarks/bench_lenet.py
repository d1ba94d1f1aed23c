"""A round on Fashion-MNIST with nothing frozen, 10 clients and 4 attackers, beside two peers.

A round includes its evaluation on every side. Each peer's checkout must hold Fashion-MNIST where
torchvision looks for it: `data/FashionMNIST` for FLPoison, and `data/MNIST/MNIST` for BackFed.
"""

import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from measure import Row, Timed, empty_cache, options, spread, timed
from torch import nn

from fbftl_flwr.models.transfer import Backbone

ROUNDS = 4
OURS = {"data.source": "fashion-mnist", "model.frozen": "false", "pretrain.epochs": 0}
OURS |= {"clients.attackers": 4, "attack.name": "square", "attack.target": 7, "rounds": ROUNDS}
OURS |= {"clients.learning_rate": 0.01, "clients.momentum": 0.9, "evaluation.triggered": 10_000}
OURS |= {"attack.poison_rate": 0.3, "device": "cpu"}
# FLPoison's "local epochs" are batches: 94 of them make one epoch.
FLPOISON = (
    f"main.py -config configs/FedOpt_MNIST_config.yaml -data FashionMNIST -e {ROUNDS} -le 94 "
    "-num_clients 10 -num_adv 4 -att BadNets"
)
FLPOISON_LOG = (  # It logs nowhere else.
    "logs/FedOpt/FashionMNIST_lenet/iid/FashionMNIST_lenet_iid_BadNets_Mean_4_10_0.01_FedOpt.txt"
)
BACKFED = (
    f"main.py --config-name emnist dataset=MNIST checkpoint=null num_rounds={ROUNDS} "
    "num_clients=10 num_clients_per_round=10 "
    "partitioner=uniform training_mode=sequential num_workers=0 "
    "pin_memory=false client_config.local_epochs=1 client_config.lr=0.01 "
    "client_config.mixed_precision=false aggregator_config.unweighted_fedavg.eta=1 "
    "atk_config.dataset=MNIST atk_config.num_classes=10 atk_config.fraction_adversaries=0.4 "
    "atk_config.poison_start_round=1 atk_config.poison_epochs=1 atk_config.poisoned_lr=0.01 "
    "atk_config.selection_scheme=all-adversary disable_progress_bar=true"
)


def wide_lenet() -> Backbone:
    """As wide as BackFed's model in its convolutions, which are most of the work."""
    layers = [nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.ReLU()]
    layers += [nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.ReLU()]
    return Backbone(nn.Sequential(*layers), grid=4, stochastic=False)


def run(arguments: Namespace, scratch: Path) -> Iterator[Row]:
    # FLPoison enlarges the images to 32 pixels.
    models = {"lenet": {"model.name": "lenet", "data.size": 32}}
    models["wide"] = {"model.name": f"{__file__}:wide_lenet"}
    own_cache = empty_cache(scratch)
    for model, settings in models.items():
        for side in ("ours, with its control twin", "ours, twin cached"):
            command = [
                "fbftl",
                "run",
                *options(OURS | settings),
                "--out",
                scratch / f"{model} {side}",
            ]
            measured = timed(*command, FBFTL_CACHE=own_cache)
            yield _row(side, model, measured, r"Round \d+/\d+: accuracy ([\d.]+)%", 100)
    if arguments.flpoison:
        follow = f': > "$1"; "$0" {FLPOISON} & tail -F -s 0.01 --pid $! "$1"'
        (log := arguments.flpoison.absolute() / FLPOISON_LOG).parent.mkdir(
            parents=True, exist_ok=True
        )
        command = ["sh", "-c", follow, _python(arguments.flpoison), log]
        measured = timed(*command, cwd=arguments.flpoison)
        yield _row("FLPoison", "lenet", measured, r"Test Acc: ([\d.]+)", 1)
    if arguments.backfed:
        measured = timed(
            _python(arguments.backfed), *BACKFED.split(), cwd=arguments.backfed, COLUMNS=400
        )
        yield _row("BackFed", "wide", measured, r"test_clean_acc\W+([\d.]+)", 1)


def _python(checkout: Path) -> Path:
    own = checkout.absolute() / ".venv" / "bin" / "python"
    return own if own.exists() else Path(sys.executable)


def _row(side: str, model: str, measured: Timed, accuracy: str, scale: float) -> Row:
    marks = [(when, found) for when, line in measured.lines if (found := re.search(accuracy, line))]
    marks = marks[-ROUNDS:]
    return {
        "side": side,
        "model": model,
        "round_seconds": spread([after - before for (before, _), (after, _) in pairwise(marks)]),
        "accuracy": round(float(marks[-1][1][1]) / scale, 4),
        "peak_mb": measured.peak_mb,
    }
