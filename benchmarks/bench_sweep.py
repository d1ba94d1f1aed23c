"""13 aggregators x 3 seeds x 20 rounds on CIFAR-10, with models, triggers and twins cached."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from cifar import EXPERIMENT
from measure import Row, options, timed

from fbftl_flwr.scenario.loading import experiments
from fbftl_flwr.scenario.methods import AGGREGATORS


def run(arguments: Namespace, scratch: Path) -> Iterator[Row]:
    axes = f'[sweep]\nseed = [0, 1, 2]\n"defense.aggregator" = {list(AGGREGATORS)}\n'
    (scratch / "grid.toml").write_text(experiments()[EXPERIMENT].read_text() + axes)
    settings = options({"data.source": arguments.cifar10, "rounds": 20, "clients.attackers": 1})
    for state in ("filling the cache", "cached"):
        measured = timed(
            "fbftl", "sweep", scratch / "grid.toml", *settings, "--out", scratch / state
        )
        yield {"state": state, "seconds": round(measured.seconds, 1), "peak_mb": measured.peak_mb}
