"""The page of one run."""

from collections.abc import Iterator

from fbftl_flwr.report import tables
from fbftl_flwr.report.blocks import (
    Block,
    Charts,
    Code,
    Facts,
    Folded,
    Link,
    Notes,
    Page,
    Picture,
    Samples,
    Table,
)
from fbftl_flwr.report.charts.clients import client_charts
from fbftl_flwr.report.charts.proofs import proof_charts
from fbftl_flwr.report.charts.rounds import round_charts
from fbftl_flwr.report.finding import finding
from fbftl_flwr.report.groups import group_runs
from fbftl_flwr.report.records import run_records
from fbftl_flwr.report.repeating import as_command, as_toml, changed_settings
from fbftl_flwr.report.runs import Run
from fbftl_flwr.report.summary import details, problems
from fbftl_flwr.report.timeline import timeline_sentences

REPEATING = (
    "Files are named here without their folders. The run's own scenario.json has the "
    "full paths, and can stand in place of these options."
)


def run_page(run: Run, comparison: str | None) -> Page:
    """`comparison` is the address of the page that compares this run with others."""
    result, rounds, settings = run.result, run.rounds, changed_settings(run.result.scenario)
    sentences = finding(group_runs([run]))
    command = as_command("fbftl audit APP_FOLDER" if result.app else "fbftl run", settings)
    blocks: list[Block] = [
        Notes([" ".join(sentences[:1] if comparison else sentences)], "finding"),
        Notes(list(problems(result)), "problem"),
        tables.controls_table(result),
        Notes([*timeline_sentences(result, rounds), *details(result)]),
        Charts([*round_charts(result, rounds), *proof_charts(result)]),
        *tables.proof_tables(result),
        Charts(client_charts(result, rounds)),
        *[Folded("Every client", [tables.clients_table(result, rounds)])] * bool(rounds),
        *tables.filter_tables(result),
        *_samples(run),
        Code("Repeat this run", command, REPEATING),
        Folded("The scenario", [Code("", as_toml(settings))]),
        Folded("Every setting", [Facts(run.settings)]),
        Facts(result.environment | {"model digest": result.model_digest}),
    ]
    labels = [
        str(label) if axis in run.labelled and isinstance(label, str) else f"{axis}={label}"
        for axis, label in run.labels.items()
    ]
    return Page(
        *("audit", ", ".join(labels) or run.name, blocks, run_records([run])),
        downloads={"scenario.toml": as_toml(settings)},
        links=[Link("Compare with the other runs", comparison)] if comparison else [],
    )


def _samples(run: Run) -> Iterator[Samples]:
    if run.folder.gallery_file.is_file():
        lpips = run.result.trigger and run.result.trigger.lpips
        caption = "The first test images, whether or not the attack succeeded on them."
        caption += " Set evaluation.lpips=true to measure LPIPS." * (lpips is None)
        description = "Test images, their Grad-CAM heat maps, and the same images with the trigger"
        yield Samples([Picture("Triggers", run.folder.gallery_file, description, caption)])
    if texts := run.result.trigger and run.result.trigger.texts:
        header = ["True class", "Original", "Triggered"]
        rows = [[own.label, own.original, own.triggered] for own in texts]
        caption = "The first test texts, whether or not the attack succeeded on them."
        yield Samples([Table("Triggered texts", header, rows, caption, keys=len(header))])
