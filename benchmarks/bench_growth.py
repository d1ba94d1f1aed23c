"""How commands and functions grow from a usual size to ten times it, each from an empty cache."""

import json
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from measure import Row, Timed, options, timed

ENCODER = "hf:sentence-transformers/all-MiniLM-L6-v2"
WORDS = "card bank lost late cash fee pin limit refund account transfer rate app top send wait"


def run(arguments: Namespace, scratch: Path) -> Iterator[Row]:
    for work, (usual, prepare) in WORK.items():
        for size in (usual, 10 * usual):
            (folder := scratch / f"{prepare.__name__}-{size}").mkdir()
            job = prepare(folder, size)
            measured = _command(folder, job)
            row = {"work": work, "size": size, "seconds": round(measured.seconds, 1)}
            if job.command != "report":  # It has no function.
                row["python_seconds"] = round(_function(folder, job).seconds, 1)
            yield row | {"peak_mb": measured.peak_mb}


class Job(NamedTuple):
    command: str
    settings: dict
    source: Path | None = None


def _command(folder: Path, job: Job) -> Timed:
    words = [job.command, *filter(None, [job.source]), *options(job.settings)]
    words += [] if job.command == "report" else ["--out", folder / job.command]
    return timed("fbftl", *words, FBFTL_CACHE=folder / f"{job.command}-cache")


def _function(folder: Path, job: Job) -> Timed:
    given = json.dumps([job.source, job.settings], default=str)
    call = f"fbftl_flwr.{job.command}(*json.loads(sys.argv[1]), out=sys.argv[2])"
    script = sys.executable, "-c", f"import fbftl_flwr, json, sys; {call}"
    return timed(*script, given, folder / "python", FBFTL_CACHE=folder / "python-cache")


def _images(folder: Path, count: int, classes: int) -> dict:
    """Each class is a coarse random pattern, under noise."""
    rng, labels = np.random.default_rng(0), np.arange(count + 2000) % classes
    patterns = rng.integers(0, 192, (classes, 4, 4), np.uint8).repeat(4, axis=1).repeat(4, axis=2)
    images = patterns[labels] + rng.integers(0, 64, (len(labels), 16, 16), np.uint8)
    parts = {"train": slice(2000, None), "test": slice(2000)}
    arrays = {f"x_{name}": images[part] for name, part in parts.items()}
    arrays |= {f"y_{name}": labels[part] for name, part in parts.items()}
    np.savez(folder / "images.npz", **arrays)
    return {"data.source": folder / "images.npz", "data.public_from_test": 1000}


def _federation(folder: Path, clients: int, settings: dict) -> Job:
    settings |= {"clients.count": clients, "clients.attackers": clients // 10}
    settings |= _images(folder, 50 * clients, 10) | {"attack.name": "square"}
    return Job("run", settings)


def tailored(folder: Path, clients: int) -> Job:
    settings = {"attack.update": "tailored", "defense.aggregator": "trimmed-mean", "rounds": 1}
    return _federation(folder, clients, settings)


def vote(folder: Path, clients: int) -> Job:
    return _federation(folder, clients, {"defense.ensemble": "vote", "rounds": 1})


def scan(folder: Path, classes: int) -> Job:
    settings = _images(folder, 1000, classes) | {"attack.name": "none", "rounds": 1}
    _command(folder, Job("run", settings))
    return Job("scan", {}, folder / "run")


def texts(folder: Path, count: int) -> Job:
    words = np.random.default_rng(0).choice(WORDS.split(), (count, 6))
    table = pd.DataFrame({"text": map(" ".join, words), "label": words[:, 0]})
    table.to_csv(folder / "texts.csv", index=False)
    settings = {"data.source": folder / "texts.csv", "data.public_share": 0.05}
    settings |= {"model.name": ENCODER, "attack.name": "rare-word", "attack.poison_rate": 0.1}
    return Job("run", settings)


def report(folder: Path, cells: int) -> Job:
    """Copies of one run, as if it had been swept over ten seeds and many poison rates."""
    _command(folder, Job("run", {"attack.name": "square"}))
    result = json.loads((folder / "run" / "result.json").read_text())
    for cell in range(cells):
        copy = shutil.copytree(folder / "run", folder / "cells" / str(cell), copy_function=_link)
        result["scenario"]["seed"] = cell % 10
        result["scenario"]["attack"]["poison_rate"] = (1 + cell // 10) / 100
        (copy / "result.json").unlink()
        (copy / "result.json").write_text(json.dumps(result))
    return Job("report", {}, folder / "cells")


def _link(source: str, target: str) -> None:
    Path(target).hardlink_to(source)


WORK = {
    "Clients, under `tailored` and the trimmed mean": (100, tailored),
    "Clients, in a vote": (100, vote),
    "Classes, in a scan": (10, scan),
    "Texts, in an audit": (10_000, texts),
    "Runs, in a report": (100, report),
}
