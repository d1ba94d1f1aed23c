"""Runs the leaderboard: every cell on one seed, then each rule's two worst attackers on all."""

import argparse
import logging
from pathlib import Path

from leaderboard_tables import NAME, ROW, worst_attackers
from publish import publish
from result_tables import RESULTS, measured

from fbftl_flwr.scenario.loading import parse_overrides
from fbftl_flwr.sweeps.grid import expand
from fbftl_flwr.sweeps.runner import run_cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the runs; finished ones are reused")
    parser.add_argument("--set", action="append", default=[], help="such as data.source=PATH")
    parser.add_argument("--rule", help="repeat only this rule's rows")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    overrides = parse_overrides(arguments.set)
    cells = expand(NAME, overrides)
    cells = [cell for cell in cells if arguments.rule in (None, cell.labels["rule"])]

    def run(chosen: list, stage: str) -> None:
        run_cells(chosen, chosen, arguments.out / stage, workers=arguments.workers)
        publish(NAME, [arguments.out / stage], overrides)

    run([cell for cell in cells if cell.labels["seed"] == 0], "screen")
    worst = worst_attackers(measured(NAME))
    later = [cell for cell in cells if cell.labels["seed"] != 0]
    run([cell for cell in later if tuple(cell.labels.values())[1:] in worst], "confirm")
    # An earlier run may have confirmed attackers that are no longer the worst.
    runs = measured(NAME)
    kept = (runs.seed == "0") | runs.set_index([*ROW, "attacker"]).index.isin(worst)
    runs[kept].to_csv(RESULTS / f"{NAME}.csv", index=False, float_format="%.6g")


if __name__ == "__main__":
    main()
