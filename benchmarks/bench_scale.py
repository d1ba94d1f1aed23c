"""The time for one message as the federation grows, with 50 random images for each client."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from measure import ROOT, Row, flwr_run, options, spread, timed

from fbftl_flwr.store.run_folder import RunFolder

CASES = [
    ("fbftl run", 10, 10),
    ("fbftl run", 1000, 100),
    ("flwr run", 10, 10),
    ("flwr run", 100, 100),
]


def run(arguments: Namespace, scratch: Path) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    for interface, clients, sampled in CASES:
        source, out = scratch / f"{clients}.npz", scratch / f"{interface}-{clients}"
        images = rng.integers(0, 256, (50 * clients + 1200, 32, 32), np.uint8)
        labels = np.arange(len(images)) % 10
        np.savez(
            source,
            x_train=images[1200:],
            y_train=labels[1200:],
            x_test=images[:1200],
            y_test=labels[:1200],
        )
        settings = {"data.source": str(source), "data.public_from_test": 1000, "pretrain.epochs": 1}
        settings |= {"clients.count": clients, "clients.fraction": sampled / clients}
        settings |= {"attack.name": "none", "rounds": 8}
        cache = {"FBFTL_CACHE": scratch / "cache"}
        if interface == "flwr run":
            measured = flwr_run(ROOT, scratch, clients, settings | {"out": str(out)}, **cache)
        else:
            measured = timed("fbftl", "run", "--out", out, *options(settings), **cache)
        later = RunFolder(out).read_rounds()[1:]
        yield {
            "interface": interface,
            "clients": clients,
            "sampled": sampled,
            "ms_a_message": spread([1000 * line.attacked.seconds / sampled for line in later]),
            "peak_mb": measured.peak_mb,
        }
