"""`fbftl scan`."""

from typing import Annotated

from typer import Argument

from fbftl_flwr.cli.options import Assignments, Out


def scan(
    source: Annotated[
        str | None,
        Argument(help="A finished run's folder, or a scenario that names a model and its weights."),
    ] = None,
    assignments: Assignments = None,
    out: Out = None,
) -> None:
    """Look for a backdoor in a trained model, without knowing the trigger."""
    from fbftl_flwr.report.scan_summary import summarise_scan
    from fbftl_flwr.scanning import api
    from fbftl_flwr.scenario.loading import parse_overrides
    from fbftl_flwr.store.run_folder import fresh_path

    out = (out or fresh_path()).expanduser().absolute()
    api.scan(source, parse_overrides(assignments or []), out=out)
    print(f"\n{summarise_scan(out)}")
