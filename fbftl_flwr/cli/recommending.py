"""`fbftl recommend`."""

import re
from typing import Annotated

from typer import Argument, Option

from fbftl_flwr.cli.finishing import keeping_output_clean, show
from fbftl_flwr.cli.options import AsJson, Assignments, Out
from fbftl_flwr.runtime.errors import InputError, RunError, brief

SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def recommend(
    source: Annotated[
        str | None,
        Argument(help="A scenario, or your Flower app's folder. Default: a small audit on digits."),
    ] = None,
    scenario: Annotated[
        str | None, Argument(help="After an app's folder: a TOML file, as for `fbftl audit`.")
    ] = None,
    assignments: Assignments = None,
    out: Out = None,
    budget: Annotated[
        str | None,
        Option(
            metavar="TIME",
            help="Such as 90s, 20m or 2h. Default: 165s, or 200 quick runs if they take longer.",
        ),
    ] = None,
    max_accuracy_loss: Annotated[
        str, Option(metavar="SHARE", help="The most that a defence may cost with no attackers.")
    ] = "0.05",
    attacks: Annotated[
        list[str] | None, Option(metavar="A,B", help="Try only these, and the scenario's own.")
    ] = None,
    defences: Annotated[
        list[str] | None, Option("--defences", "--defenses", metavar="A,B", help="Likewise.")
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, help="Runs at a time. Default: one for each core or GPU.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Find the attacks that work, and the defence that holds best against them."""
    from fbftl_flwr.app_audit.api import default_out
    from fbftl_flwr.recommending import api
    from fbftl_flwr.report.recommendation_summary import summarise_recommendation
    from fbftl_flwr.report.requirements import parse_share
    from fbftl_flwr.scenario.loading import parse_overrides
    from fbftl_flwr.store.run_folder import fresh_path

    out = out or (default_out(source) if source and api.is_app(source) else fresh_path())
    with keeping_output_clean(as_json):
        result = api.recommend(
            source,
            parse_overrides(assignments or []),
            app_scenario=scenario,
            out=out,
            budget=None if budget is None else _seconds(budget),
            max_accuracy_loss=parse_share(max_accuracy_loss, "--max-accuracy-loss"),
            attacks=_names(attacks),
            defences=_names(defences),
            workers=workers,
        )
    fields = result.model_dump(mode="json")
    show(out.expanduser().absolute(), summarise_recommendation, fields, as_json=as_json)
    if result.kind == "not-measured":
        raise RunError("nothing was measured, so nothing can be recommended")
    if result.kind == "out-of-time":
        raise RunError("time ran out; give a larger --budget, or fewer --attacks and --defences")


def _seconds(text: str) -> float:
    parts = re.fullmatch(r"(\d*\.?\d+) ?([a-z]*)", text.strip().lower())
    if not parts or parts[2] not in SECONDS:
        raise InputError(f"--budget {brief(text, 40)}: expected a time such as 90s, 20m or 2h")
    return float(parts[1]) * SECONDS[parts[2]]


def _names(lists: list[str] | None) -> list[str]:
    return ",".join(lists or ()).lower().replace(",", " ").split()
