"""Thirty rounds on CIFAR-10 from a pre-trained ResNet-18, beside three rounds of a plain app."""

import shutil
from argparse import Namespace
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from cifar import EXPERIMENT, pretrained
from measure import Row, empty_cache, flwr_run, options, spread, timed
from plain_app.eager import Plain
from safetensors.torch import save_file

from fbftl_flwr.disk import cache
from fbftl_flwr.store.run_folder import RunFolder


def run(arguments: Namespace, scratch: Path) -> Iterator[Row]:
    plan, learner = pretrained(arguments)
    entry = cache.entry("pretrained", plan.pretrainer.key())
    own_cache = empty_cache(scratch)
    (own_cache / "pretrained").mkdir()
    shutil.copy(entry, own_cache / "pretrained")
    # The plain app has no CORAL, so ours goes without too.
    settings = {"data.source": arguments.cifar10, "attack.name": "none", "clients.coral": 0}
    command = ["fbftl", "run", EXPERIMENT, *options(settings | {"device": "cpu"}), "--out"]
    runs = [timed(*command, scratch / str(n), FBFTL_CACHE=own_cache) for n in range(4)]
    rounds = RunFolder(scratch / "3").read_rounds()
    yield {
        "side": "ours",
        "cold_seconds": round(runs[0].seconds, 1),
        "warm_seconds": spread([each.seconds for each in runs[1:]]),
        "round_seconds": spread([line.attacked.seconds for line in rounds[1:]]),
        "accuracy_at_3": rounds[2].attacked.accuracy.rate,
        "peak_mb": runs[0].peak_mb,
    }

    save_file(Plain(learner.reference.model).state_dict(), scratch / "model.safetensors")
    parts = {str(n): plan.data.client(n) for n in range(10)} | {"test": plan.data.test}
    for name, samples in parts.items():
        tensors = {"images": samples.images.contiguous(), "labels": samples.labels}
        save_file(tensors, scratch / f"{name}.safetensors")
    plain = flwr_run(Path(__file__).with_name("plain_app"), scratch, 10, {"folder": str(scratch)})
    marks = [line.split()[2:] for _, line in plain.lines if line.startswith("evaluated")]
    seconds = [float(after[1]) - float(before[1]) for before, after in pairwise(marks)]
    yield {
        "side": "plain",
        "round_seconds": spread(seconds),
        "accuracy_at_3": round(float(marks[3][0]), 4),
        "peak_mb": plain.peak_mb,
    }
