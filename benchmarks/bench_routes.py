"""The warm default audit on Ray and through `flwr run`, beside an app that does nothing."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from measure import ROOT, Row, flwr_run, timed

EMPTY = Path(__file__).with_name("empty_app")


def run(arguments: Namespace, scratch: Path) -> Iterator[Row]:
    cache = {"FBFTL_CACHE": scratch / "cache"}
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")  # Stops Ray's metadata probe.
    on_ray = ("fbftl", "run", "--engine", "ray", "--out")
    timed(*on_ray, scratch / "warming", **cache)
    routes = {
        ("`--engine ray`", "audit"): lambda: timed(*on_ray, scratch / "ray", **cache),
        ("`--engine ray`", "empty"): lambda: timed(
            sys.executable, EMPTY / "on_our_ray.py", scratch
        ),
        ("`flwr run`", "audit"): lambda: flwr_run(
            ROOT, scratch, 10, {"out": str(scratch / "flwr")}, **cache
        ),
        ("`flwr run`", "empty"): lambda: flwr_run(EMPTY, scratch, 10, {"out": ""}),
        ("`run_simulation`", "empty"): lambda: timed(
            sys.executable, EMPTY / "empty.py", HOME=scratch
        ),
    }
    for (route, app), start in routes.items():
        measured = start()
        if not measured.times_of("Round 10/10" if app == "audit" else "Every round is done"):
            raise RuntimeError(f"the {app} app did not finish on {route}")
        yield {"route": route, "app": app, "seconds": round(measured.seconds, 1)}
