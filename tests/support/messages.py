"""Driving a strategy by hand."""

import numpy as np
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict

from fbftl_flwr import aggregators as rules
from fbftl_flwr.engines.local import LocalGrid
from fbftl_flwr.wire.records import from_record, to_record


def toward_one(arrays, updates):
    return {name: np.ones_like(array) for name, array in arrays.items()}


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
    arrays, metrics = strategy.aggregate_train(number, reversed(replies))
    return from_record(arrays), metrics
