"""`fbftl audit`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fbftl_flwr.cli.options import Assignments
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
) -> None:
    """Run your own Flower app with some nodes hostile, and with none."""
    from fbftl_flwr.app_audit import api
    from fbftl_flwr.report.summary import summarise
    from fbftl_flwr.scenario.loading import parse_overrides

    out = out or api.default_out(app_folder)
    api.audit(
        app_folder, scenario, parse_overrides(assignments or []), out=out, engine=engine.value
    )
    print(f"\n{summarise(out.expanduser().absolute())}")
