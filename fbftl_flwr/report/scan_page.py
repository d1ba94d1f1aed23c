"""The page of a scan."""

from pathlib import Path

from fbftl_flwr.report.blocks import Block, Charts, Facts, Notes, Page, Picture, Samples
from fbftl_flwr.report.charts.bars import Bar, bar_chart
from fbftl_flwr.report.figures import with_interval
from fbftl_flwr.report.scan_summary import scan_finding, scan_method, scan_problems, scan_table
from fbftl_flwr.scenario.keys import flatten
from fbftl_flwr.store.run_folder import RunFolder
from fbftl_flwr.store.scan_result import CLASSES_SHOWN, ClassFinding, read_scan

MOST_BARS = 50


def scan_page(path: Path) -> Page:
    picture, result = RunFolder(path).gallery_file, read_scan(path)
    names = ", ".join(own.name for own in result.findings[:CLASSES_SHOWN])
    triggers = Picture(
        *("Recovered triggers", picture),
        "For each class a mask, its trigger, and a held-out image without and with the trigger",
        f"From the left: {names}.",
    )
    caption = (
        "Any model has such triggers; only one that is far smaller than the rest points to a "
        "backdoor. Suspects are orange."
    )
    if len(result.findings) > MOST_BARS:
        caption += f" These are the {MOST_BARS} smallest; the table has every class."
    bars = list(map(_bar, result.findings[:MOST_BARS]))
    facts = {"model": result.model, "data": result.data, "seed": result.seed}
    blocks: list[Block] = [
        Notes(list(scan_finding(result)), "finding"),
        Notes(list(scan_problems(result)), "problem"),
        Charts([bar_chart("Trigger size by class", caption, bars, ("Pixels", "Class"), None)]),
        *[Samples([triggers])] * picture.is_file(),
        scan_table(result),
        Notes([scan_method(result)]),
        Facts(facts | result.environment | {"model digest": result.model_digest}),
    ]
    records = [
        {"class": own.name, **flatten(own.model_dump(exclude={"name"}))}
        | {"model_digest": result.model_digest}
        for own in result.findings
    ]
    return Page("scan", path.name, blocks, records)


def _bar(own: ClassFinding) -> Bar:
    reading = f"{own.size:.1f} pixels; succeeds on {with_interval(own.success)}"
    return Bar(own.name, own.size, reading + "; not judged" * (not own.found), own.suspect)
