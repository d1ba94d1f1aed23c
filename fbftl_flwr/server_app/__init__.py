"""The Flower `ServerApp`, which `flwr run` starts. The other engines start `Audit` directly."""

import logging
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fbftl_flwr.report.summary import summarise
from fbftl_flwr.runtime.errors import FbftlError, InputError
from fbftl_flwr.scenario.loading import from_run_config
from fbftl_flwr.server_app.audit import Audit
from fbftl_flwr.store.run_folder import fresh_path
from fbftl_flwr.wire.flower_internals import is_simulation

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    log = logging.getLogger("fbftl_flwr")
    log.setLevel(logging.INFO)
    log.handlers = logging.getLogger("flwr").handlers  # So that `flwr run --stream` shows them.
    log.propagate = False
    try:
        out = Path(str(context.run_config.get("out") or fresh_path()))
        resume = context.run_config.get("resume") or False
        if not isinstance(resume, bool):
            raise InputError("resume: must be true or false")
        audit = Audit(from_run_config(context.run_config), out, resume=resume)
        audit.run(grid, simulated=is_simulation(grid))
    except FbftlError as error:
        raise type(error)(str(error)) from None
    log.info("\n%s", summarise(audit.folder.path))
