"""ALIE and IPM against NNM with the trimmed mean and the median, beside ByzFL's own benchmark.

Both sides train the same networks from scratch on Fashion-MNIST, on two processes, with 4 of 20
clients hostile. Ours also trains each rule's twin. ByzFL's checkout must hold Fashion-MNIST in
`data/FashionMNIST/raw`.
"""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from measure import Row, empty_cache, options, timed
from torch import nn

ROUNDS, BATCH, RATE, STEPS = 10, 25, 0.1, 20
OURS = f"""
rounds = {ROUNDS}
device = "cpu"
data = {{ source = "fashion-mnist", limit = {20 * BATCH * STEPS} }}
model.frozen = false
pretrain.epochs = 0
clients = {{ count = 20, attackers = 4, batch_size = {BATCH}, learning_rate = {RATE} }}
defense.preaggregation = "nnm"

[sweep]
attacker = [
    {{ label = "alie", attack = {{ update = "alie", strength = 1.5 }} }},
    {{ label = "ipm", attack = {{ update = "ipm", strength = 2 }} }},
]
defense.aggregator = ["trimmed-mean", "median"]
"""
# Not the same work: the server pre-trains on 1,000 more images, and clients train linear layers.
FROZEN = {"model.frozen": "true", "pretrain.epochs": 10, "clients.coral": 0}
FROZEN |= {"data.limit": 20 * BATCH * STEPS + 1000, "data.public_share": 1 / 11}
SIDES = {"ours": {}, "ours, frozen": FROZEN}


def perceptron() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 10))


def convolutional() -> nn.Module:
    layers = [nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10))


def run(arguments: Namespace, scratch: Path) -> Iterator[Row]:
    own_cache = empty_cache(scratch)
    (grid := scratch / "grid.toml").write_text(OURS)
    for ours, theirs in (("perceptron", "fc_mnist"), ("convolutional", "cnn_mnist")):
        for side, settings in SIDES.items() if ours == "convolutional" else [("ours", {})]:
            chosen, out = settings | {"model.name": f"{__file__}:{ours}"}, scratch / side / ours
            command = ["fbftl", "sweep", grid, *options(chosen), "--out", out]
            seconds = timed(*command, FBFTL_CACHE=own_cache).seconds
            yield _row(side, ours, seconds, pd.read_csv(out / "results.csv").accuracy)
        if arguments.byzfl:
            yield _byzfl(arguments.byzfl.absolute(), scratch / theirs, theirs) | {"model": ours}


def _row(side: str, model: str, seconds: float, accuracies: pd.Series) -> Row:
    accuracy = {name: round(float(accuracies.agg(name)), 4) for name in ("mean", "min", "max")}
    return {"side": side, "model": model, "seconds": round(seconds, 1), "accuracy": accuracy}


def _byzfl(checkout: Path, folder: Path, model: str) -> Row:
    def named(*names: str) -> list[dict]:
        return [{"name": name, "parameters": {}} for name in names]

    local = {"proportion_selected_clients": 1.0, "local_steps_per_client": STEPS}
    config = {
        "benchmark_config": {
            "training_algorithm": {"name": "FedAvg", "parameters": local},
            "data_distribution": [{"name": "iid", "distribution_parameter": 1.0}],
            "nb_steps": ROUNDS,
            "device": "cpu",
            "nb_honest_clients": 16,
            "f": 4,
            "size_train_set": 1.0,
        },
        "model": {
            "name": model,
            "dataset_name": "fashionmnist",
            "nb_labels": 10,
            "loss": "NLLLoss",
            "learning_rate": RATE,
            "learning_rate_decay": 1.0,
            "milestones": [],
        },
        "aggregator": named("TrMean", "Median"),
        "pre_aggregators": named("NNM"),
        "honest_clients": {"momentum": 0.0, "weight_decay": 0.0, "batch_size": BATCH},
        "attack": named("ALittleIsEnough", "InnerProductManipulation"),
        "evaluation_and_results": {
            "evaluation_delta": 1,
            "batch_size_evaluation": 128,
            "evaluate_on_test": True,
            "store_per_client_metrics": False,
            "store_models": False,
            "data_folder": str(checkout / "data"),
            "results_directory": "results",
        },
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    code = "from byzfl import run_benchmark; run_benchmark(2)"
    measured = timed(sys.executable, "-c", code, cwd=folder, PYTHONPATH=checkout, OMP_NUM_THREADS=1)
    files = folder.glob("results/*/test_accuracy*.txt")
    accuracies = pd.Series([float(file.read_text().split(",")[-1]) for file in files])
    return _row("ByzFL", model, measured.seconds, accuracies)
