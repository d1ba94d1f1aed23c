"""Checks a GPU end to end, and times the CIFAR-10 experiment on it from an empty cache."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import bench_backbone
import torch
from cifar import EXPERIMENT, pretrained
from measure import ROOT, Row, empty_cache, options, timed

from fbftl_flwr import load_result
from fbftl_flwr.runtime.compute import pick_device


def checks(scratch: Path) -> Iterator[Row]:
    """Those of the tests, which use a real GPU where there is one, and both ways to simulate."""
    own = {"FBFTL_CACHE": scratch / "checks-cache", "PYTHONPATH": ROOT / "tests"}
    lines = timed(sys.executable, "-m", "support.gpu_checks", cwd=scratch, **own).lines
    rows = [json.loads(line) for _, line in lines if line.startswith('{"check"')]
    yield from rows
    if failed := [row["check"] for row in rows if row["problem"]]:
        raise RuntimeError(f"these checks failed: {failed}")
    for engine in ("local", "ray"):
        words = ("--engine", engine, "--set", "device=cuda", "--out", scratch / engine)
        seconds = timed("fbftl", "run", *words, FBFTL_CACHE=scratch / f"{engine}-cache").seconds
        if (result := load_result(scratch / engine)).faults or result.accuracy < 0.95:
            raise RuntimeError(f"the default audit went wrong with --engine {engine}")
        yield {"work": f"default audit, {engine}", "seconds": round(seconds, 1)}


def run(arguments: Namespace, scratch: Path) -> Iterator[Row]:
    pick_device("cuda")  # Fails at once without a GPU.
    yield from checks(scratch)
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
    plan, learner = pretrained(arguments, "cuda")
    yield from bench_backbone.compare(plan, learner.reference.model, images=25_000)
