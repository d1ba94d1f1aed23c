"""The warm default audit on Ray and through `flwr run`, beside an app that does nothing."""

import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from measure import ROOT, Row, Timed, flwr_run, spread, timed

EMPTY = Path(__file__).with_name("empty_app")
# The second is the least that any app which trains with PyTorch could take.
EMPTY_IMPORTS = {"empty": "", "empty_with_torch": "torch"}


def run(arguments: Namespace, scratch: Path) -> Iterator[Row]:
    cache = {"FBFTL_CACHE": scratch / "cache"}

    def on_ray(app: str, out: Path) -> Timed:
        if app == "audit":
            return timed("fbftl", "run", "--engine", "ray", "--out", out, **cache)
        script = EMPTY / "on_our_ray.py"
        return timed(sys.executable, script, scratch, EMPTY_IMPORT=EMPTY_IMPORTS[app])

    def through_flower(app: str, out: Path) -> Timed:
        if app == "audit":
            return flwr_run(ROOT, scratch, 10, {"out": str(out)}, **cache)
        return flwr_run(EMPTY, scratch, 10, {"out": ""}, EMPTY_IMPORT=EMPTY_IMPORTS[app])

    on_ray("audit", scratch / "warming")
    for route, start in {"`--engine ray`": on_ray, "`flwr run`": through_flower}.items():
        seconds = {app: [] for app in ("audit", *EMPTY_IMPORTS)}
        for app in list(seconds) * 3:
            measured = start(app, scratch / str(time.monotonic_ns()))
            if not measured.times_of("Round 10/10" if app == "audit" else "Every round is done"):
                raise RuntimeError(f"the {app} app did not finish on {route}")
            seconds[app].append(measured.seconds)
        yield {"route": route} | {app: spread(own) for app, own in seconds.items()}
