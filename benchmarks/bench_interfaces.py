"""The default audit through every interface, cold and warm, and the quick answers."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from measure import ROOT, Row, Timed, background, flwr_run, free_address, spread, timed


def run(arguments: Namespace, scratch: Path) -> Iterator[Row]:
    for work, status in (
        ("--help", 0),
        ("run --set round=3", 2),
        ("run --set defense.aggregator=bulyan", 2),
    ):
        runs = [timed("fbftl", *work.split(), status=status) for _ in range(7)]
        yield {"work": f"fbftl {work}", "seconds": spread([each.seconds for each in runs])}

    def grpc(out: Path, cache: Path) -> Timed:
        address = ["--address", free_address()]
        with ExitStack() as clients:
            for partition in range(10):
                command = ["fbftl", "client", *address, "--partition", partition]
                clients.enter_context(background(*command, FBFTL_CACHE=cache))
            return timed("fbftl", "server", *address, "--out", out, FBFTL_CACHE=cache)

    def command(*words: object):
        return lambda out, cache: timed(*words, out, FBFTL_CACHE=cache)

    (grid := scratch / "grid.toml").write_text("[sweep]\nseed = [0]")
    python = "import sys, fbftl_flwr; fbftl_flwr.run(out=sys.argv[1])"
    interfaces = {
        "`fbftl run`": (3, command("fbftl", "run", "--out")),
        "Python": (3, command(sys.executable, "-c", python)),
        "`fbftl sweep`, one cell": (1, command("fbftl", "sweep", grid, "--out")),
        "`--engine ray`": (1, command("fbftl", "run", "--engine", "ray", "--out")),
        "`flwr run`": (
            1,
            lambda out, cache: flwr_run(ROOT, scratch, 10, {"out": str(out)}, FBFTL_CACHE=cache),
        ),
        "gRPC, 11 processes": (1, grpc),
    }
    digests = set()
    for number, (name, (repeats, start)) in enumerate(interfaces.items()):
        row = {"interface": name}
        for state in ("cold", "warm"):
            outs = [scratch / f"{number}-{state}-{repeat}" for repeat in range(repeats)]
            runs = [start(out, scratch / f"cache-{number}-{n}") for n, out in enumerate(outs)]
            results = [next(out.rglob("result.json")) for out in outs]
            digests |= {json.loads(path.read_text())["model_digest"] for path in results}
            row[state] = spread([each.seconds for each in runs])
            row["peak_mb"] = max(row.get("peak_mb", 0), *(each.peak_mb for each in runs))
        if len(digests) > 1:
            raise RuntimeError(f"{name} gave another model")
        yield row
