"""`fbftl scan`."""

from typing import Annotated

from typer import Argument

from fbftl_flwr.cli.finishing import keeping_output_clean, show
from fbftl_flwr.cli.options import AsJson, Assignments, Out


def scan(
    source: Annotated[
        str | None,
        Argument(help="A finished run's folder, or a scenario that names a model and its weights."),
    ] = None,
    assignments: Assignments = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Look for a backdoor in a trained model, without knowing the trigger."""
    from fbftl_flwr.report.scan_summary import summarise_scan
    from fbftl_flwr.scanning import api
    from fbftl_flwr.scenario.loading import parse_overrides
    from fbftl_flwr.store.run_folder import fresh_path

    out = (out or fresh_path()).expanduser().absolute()
    with keeping_output_clean(as_json):
        result = api.scan(source, parse_overrides(assignments or []), out=out)
    show(out, summarise_scan, result.model_dump(mode="json"), as_json=as_json)
