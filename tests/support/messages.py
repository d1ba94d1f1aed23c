"""Driving a strategy by hand."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import SimpleClientManager

from fbftl_flwr import aggregators as rules
from fbftl_flwr.engines.local import LocalGrid
from fbftl_flwr.wire.records import from_record, to_record

OK = Status(Code.OK, "")


def toward_one(arrays, updates):
    return {name: np.ones_like(array) for name, array in arrays.items()}


class PlainServer:
    """Runs any arrays as a model whose outputs are its first values times the input."""

    def noise(self, count):
        return np.linspace(0.5, 1, count)

    of_one_class = noise

    def logits(self, arrays, inputs):
        return np.outer(inputs, next(iter(arrays.values())).ravel()[:1000])

    hidden = logits


class Served:
    def __init__(self, rule):
        self.rule = rule

    def aggregate(self, updates):
        return self.rule.aggregate(replace(updates, context=PlainServer()))


RULES = {
    "mean": rules.Mean(),
    "median": rules.Median(),
    "trimmed-mean": rules.TrimmedMean(1),
    "around-median": rules.AroundMedian(1),
    "krum": rules.Krum(1),
    "multi-krum": rules.MultiKrum(1),
    "bulyan": rules.Bulyan(1),
    "rfa": rules.Rfa(),
    "clip": rules.Clip(),
    "rlr": rules.Rlr(),
    "fltrust": rules.FLTrust(toward_one),
    "foolsgold": rules.FoolsGold(),
    "flame": rules.Flame(),
    "centered-clip": rules.CenteredClip(),
    "dnc": rules.Dnc(1),
    "signguard": rules.SignGuard(),
    "alignins": rules.AlignIns(),
    "deepsight": Served(rules.DeepSight(noise_inputs=1)),
    "flare": Served(rules.Flare(images=2)),
    "fldetector": rules.FLDetector(),
}


def content(arrays, count=10, **metrics):
    counted = {} if count is None else {"num-examples": count}
    return RecordDict({"arrays": to_record(arrays), "metrics": MetricRecord(counted | metrics)})


def play(strategy, model, contents, number=1):
    """Node i answers with `contents[i]`, or not at all if that is None."""
    grid = LocalGrid(None, len(contents))
    sent = strategy.configure_train(number, to_record(model), ConfigRecord(), grid)
    answers = [(contents[message.metadata.dst_node_id], message) for message in sent]
    replies = [Message(body, reply_to=message) for body, message in answers if body is not None]
    arrays, metrics = strategy.aggregate_train(number, replies[::-1])
    return from_record(arrays), metrics


def fit_result(arrays, count=10, **metrics):
    return FitRes(OK, ndarrays_to_parameters(list(arrays.values())), count, metrics)


def play_legacy(strategy, model, results):
    """Client i answers with `results[i]`, or raises it."""
    manager = SimpleClientManager()
    for node in range(len(results)):
        manager.register(SimpleNamespace(cid=f"{node:02}"))
    sent = strategy.configure_fit(
        server_round=1,
        parameters=ndarrays_to_parameters(list(model.values())),
        client_manager=manager,
    )
    answers = [(client, results[int(client.cid)]) for client, _ in sent]
    failures = [answer for _, answer in answers if isinstance(answer, Exception)]
    answered = [pair for pair in answers if not isinstance(pair[1], Exception)]
    parameters, metrics = strategy.aggregate_fit(1, answered, failures)
    return dict(zip(model, parameters_to_ndarrays(parameters), strict=True)), metrics
