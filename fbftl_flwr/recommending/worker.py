"""A process that runs one trial after another."""

import logging
from pathlib import Path

from fbftl_flwr.app_audit.project import Project
from fbftl_flwr.engines.children import Job, serve_parent
from fbftl_flwr.engines.local import run_local
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.store.run_folder import RunFolder


def run_trial(job: Job) -> None:
    # Attacks cause faults on purpose, and each trial's own page lists them.
    for handler in logging.getLogger("fbftl_flwr").handlers:
        handler.filters = [lambda record: record.levelno == logging.INFO]
    scenario, out = Scenario.model_validate(job["scenario"]), Path(job["out"])
    if job["app"]:
        from fbftl_flwr.app_audit.app_audit import AppAudit

        AppAudit(Project.read(Path(job["app"])), scenario, RunFolder(out)).run()
    else:
        run_local(scenario, out)


if __name__ == "__main__":
    serve_parent(run_trial)
