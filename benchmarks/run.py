"""Runs benchmarks by name, and writes each one's figures to `results/NAME.json`."""

import argparse
import importlib
import json
import os
import tempfile
from pathlib import Path

from measure import QUIET

QUICK = ["interfaces", "routes", "app", "growth", "aggregation", "transport", "scale", "images"]
# These need CIFAR-10 or Fashion-MNIST, and the first pre-trains ResNet-18 unless it is cached.
SLOW = ["backbone", "triggers", "frozen", "lenet", "defences"]
ON_REQUEST = ["gpu", "sweep", "suspicion", "byzantine", "text"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(QUICK + SLOW + ON_REQUEST)}")
    parser.add_argument("--cifar10", default="cifar10", help="data.source for CIFAR-10")
    parser.add_argument("--fashion", default="fashion-mnist", help="likewise, for `suspicion`")
    parser.add_argument("--banking77", type=Path, help="its folder of CSV files, for `text`")
    for peer in ("byzfl", "flpoison", "backfed"):
        parser.add_argument(f"--{peer}", type=Path, help="a checkout, ready to run; else skipped")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*QUICK, *SLOW, *ON_REQUEST}:
        parser.error(f"no benchmark is called {unknown.pop()}")
    os.environ.update(QUIET)
    from fbftl_flwr.store.environment import environment

    for name in arguments.names or QUICK + SLOW:
        rows = []
        with tempfile.TemporaryDirectory(prefix="bench") as scratch:
            for row in importlib.import_module(f"bench_{name}").run(arguments, Path(scratch)):
                print(name, json.dumps(row), flush=True)
                rows.append(row)
        text = ",\n".join(f"  {json.dumps(row)}" for row in rows)
        Path(__file__).with_name("results").joinpath(f"{name}.json").write_text(
            f'{{"environment": {json.dumps(environment())},\n "rows": [\n{text}\n]}}\n'
        )


if __name__ == "__main__":
    main()
