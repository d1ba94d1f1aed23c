"""A process that runs one cell after another."""

from pathlib import Path

from fbftl_flwr.engines.children import Job, serve_parent
from fbftl_flwr.engines.local import run_local
from fbftl_flwr.scenario.schema import Scenario


def run_cell(job: Job) -> None:
    out = Path(job["out"])
    run_local(Scenario.model_validate(job["scenario"]), out, resume=out.exists())


if __name__ == "__main__":
    serve_parent(run_cell)
