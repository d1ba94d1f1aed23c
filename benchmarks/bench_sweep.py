"""Every aggregator x 3 seeds x 20 rounds on CIFAR-10, with models, triggers and twins cached."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from cifar import EXPERIMENT
from measure import Row, options, timed

from fbftl_flwr.methods import stages
from fbftl_flwr.methods.catalogue import names
from fbftl_flwr.scenario.loading import experiments


def run(arguments: Namespace, scratch: Path) -> Iterator[Row]:
    axes = f'[sweep]\nseed = [0, 1, 2]\n"defense.aggregator" = {names(stages.AGGREGATOR)}\n'
    (scratch / "grid.toml").write_text(experiments()[EXPERIMENT].read_text() + axes)
    settings = options({"data.source": arguments.cifar10, "rounds": 20, "clients.attackers": 1})
    sweep = ("fbftl", "sweep", scratch / "grid.toml", *settings)
    # An attack in the last round alone makes the same triggers and twins, in half of the time.
    timed(*sweep, *options({"attack.start": 20}), "--out", scratch / "filling")
    measured = timed(*sweep, "--out", scratch / "cached")
    yield {
        "cells": 3 * len(names(stages.AGGREGATOR)),
        "seconds": round(measured.seconds, 1),
        "peak_mb": measured.peak_mb,
    }
