"""`fbftl audit`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fbftl_flwr.cli.finishing import finish_run, keeping_output_clean, parse_requirements
from fbftl_flwr.cli.options import AsJson, Assignments, Require
from fbftl_flwr.cli.running import Engine


def audit(
    app_folder: Annotated[Path, Argument(help="The folder with your app's pyproject.toml.")],
    scenario: Annotated[
        str | None, Argument(help="A TOML file with the attack and the number of nodes.")
    ] = None,
    assignments: Assignments = None,
    engine: Annotated[Engine, Option(help="In this process, or on Ray.")] = Engine.local,
    out: Annotated[
        Path | None, Option(help="An empty folder outside the app. Default: a new one under runs/.")
    ] = None,
    require: Require = None,
    as_json: AsJson = False,
) -> None:
    """Run your own Flower app with some nodes hostile, and with none."""
    from fbftl_flwr.app_audit import api
    from fbftl_flwr.scenario.loading import parse_overrides

    requirements, overrides = parse_requirements(require), parse_overrides(assignments or [])
    out = (out or api.default_out(app_folder)).expanduser().absolute()
    with keeping_output_clean(as_json):
        api.audit(app_folder, scenario, overrides, out=out, engine=engine.value)
    finish_run(out, requirements, as_json=as_json)
