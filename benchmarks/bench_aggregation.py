"""From Flower's reply messages to the next model, with our reply checks included."""

import logging
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from measure import Row, side_by_side

from fbftl_flwr import aggregators as ours
from fbftl_flwr.engines.local import LocalGrid
from fbftl_flwr.strategies import RobustFedAvg

SIZES = [(10, 200_000), (100, 200_000), (1000, 200_000), (10, 11_000_000), (30, 11_000_000)]
LAYERS = 8


def run(arguments: Namespace, scratch: Path) -> Iterator[Row]:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    byzfl = _byzfl(arguments.byzfl)
    for clients, values in SIZES:
        yield from _one_size(clients, values, byzfl)


def _one_size(clients: int, values: int, byzfl: object) -> Iterator[Row]:
    rng, attackers = np.random.default_rng(0), clients // 10
    start = rng.standard_normal(values, np.float32) * 0.05
    vectors = start + rng.standard_normal((clients, values), np.float32) * 0.005
    model, *records = (ArrayRecord(np.split(vector, LAYERS)) for vector in (start, *vectors))
    grid, outputs, replies = LocalGrid(None, clients), {}, []
    asked = [Message(RecordDict(), node, "train") for node in range(clients)]

    def receive() -> None:
        """Some of Flower's rules empty the records, so each call gets its own, shallow ones."""
        replies.clear()
        for message, record in zip(asked, records, strict=True):
            count = MetricRecord({"num-examples": 10})
            content = RecordDict({"arrays": ArrayRecord(dict(record)), "metrics": count})
            replies.append(Message(content, reply_to=message))
        time.sleep(0.15)  # After a product, OpenBLAS's idle threads keep a core busy for a while.

    def through(name: str, strategy: flower.Strategy) -> Callable[[], None]:
        strategy.configure_train(1, model, ConfigRecord(), grid)
        return lambda: outputs.update({name: strategy.aggregate_train(1, replies)[0]})

    rules = {
        "mean": (ours.Mean(), flower.FedAvg(), None),
        "median": (ours.Median(), flower.FedMedian(), byzfl and byzfl.Median()),
        "trimmed mean": (
            ours.TrimmedMean(attackers),
            flower.FedTrimmedAvg(beta=attackers / clients),
            byzfl and byzfl.TrMean(attackers),
        ),
        "Krum": (ours.Krum(attackers), flower.Krum(num_malicious_nodes=attackers), None),
        "Multi-Krum": (
            ours.MultiKrum(attackers),
            flower.MultiKrum(
                num_malicious_nodes=attackers, num_nodes_to_select=clients - attackers
            ),
            None,
        ),
        "Bulyan": (ours.Bulyan(attackers), flower.Bulyan(num_malicious_nodes=attackers), None),
    }
    for name, (rule, theirs, plain) in rules.items():
        calls = {"ours": through("ours", RobustFedAvg(rule)), "flower": through("flower", theirs)}
        if plain:  # ByzFL takes a ready matrix and checks nothing.
            calls["byzfl"] = lambda plain=plain: plain(vectors)
        calls["one_read"] = vectors.max
        if name == "Bulyan" and clients * values > 2e7:  # Flower's would take minutes.
            del calls["flower"]
        seconds = side_by_side(15 if clients * values < 5e7 else 3, receive, **calls)
        if name not in (
            "Bulyan",
            "Krum",
            "Multi-Krum",
        ):  # Flower selects otherwise, and in float32.
            np.testing.assert_allclose(*(out["0"].numpy() for out in outputs.values()), atol=1e-5)
        yield {"rule": name, "clients": clients, "values": values, **seconds}


def _byzfl(checkout: Path | None) -> object:
    if checkout is None:
        return None
    sys.path.append(str(checkout))
    import byzfl

    return byzfl
