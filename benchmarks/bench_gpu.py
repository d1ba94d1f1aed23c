"""The CIFAR-10 experiment on a GPU from an empty cache, and the backbone beside eager float32."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import bench_backbone
import torch
from cifar import EXPERIMENT, pretrained
from measure import Row, empty_cache, options, timed

from fbftl_flwr import load_result


def run(arguments: Namespace, scratch: Path) -> Iterator[Row]:
    plan, learner = pretrained(arguments, "cuda")  # Fails at once without a GPU.
    settings = options({"data.source": arguments.cifar10, "device": "cuda"})
    measured = timed(
        "fbftl",
        "run",
        EXPERIMENT,
        *settings,
        "--out",
        scratch / "out",
        FBFTL_CACHE=empty_cache(scratch),
    )
    result = load_result(scratch / "out")
    yield {
        "work": "whole experiment",
        "card": torch.cuda.get_device_name(),
        "seconds": round(measured.seconds, 1),
        "stages": result.seconds.model_dump(),
        "accuracy": result.accuracy,
        "success": result.attack_success.attacked.rate,
    }
    yield from bench_backbone.compare(plan, learner.reference.model, images=25_000)
