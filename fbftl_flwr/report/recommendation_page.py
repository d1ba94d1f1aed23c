"""The page of a recommendation."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from fbftl_flwr.report.blocks import Block, Cell, Charts, Code, Link, Notes, Page, Table
from fbftl_flwr.report.charts.bars import bar_chart, rate_bar
from fbftl_flwr.report.charts.chart import Chart
from fbftl_flwr.report.figures import ABSENT, in_points, with_interval
from fbftl_flwr.report.paths import FOLDERS_IN_TEXT, without_folders
from fbftl_flwr.report.recommendation_summary import (
    choice_sentences,
    exposure_table,
    gate_command,
    search_sentence,
)
from fbftl_flwr.report.repeating import as_toml, changed_settings
from fbftl_flwr.report.sweep_page import address
from fbftl_flwr.store.recommendation import (
    CHOSEN,
    CONFIRMATION,
    SCENARIO_FILE,
    SEARCH,
    Entry,
    Recommendation,
    read_recommendation,
)

HARM = (
    "Harm is the trigger's success or the share of right answers lost, whichever is more, with its "
    "95% interval."
)
PARTS = {SEARCH: "Every run of the search", CONFIRMATION: "The runs on fresh seeds"}


def recommendation_page(path: Path) -> Page:
    result = read_recommendation(path)
    blocks: list[Block] = [
        Notes([_text(result.reason)], "finding"),
        Notes(list(map(_text, result.remains)), "problem"),
    ]
    downloads = {}
    if choice := result.choice:
        scenario = as_toml(changed_settings(without_folders(result.scenario or {})))
        downloads[SCENARIO_FILE] = scenario
        blocks += [exposure_table(choice), Notes(list(choice_sentences(choice)))]
        blocks += (
            [Code("Paste this where your strategy is made", choice.lines)] if choice.lines else []
        )
        blocks += [
            Code(SCENARIO_FILE, scenario, "The copy beside this page has your files' full paths."),
            Code("Keep it that way in CI", gate_command(result, choice, SCENARIO_FILE)),
        ]
    blocks += [
        Charts(list(_charts(result))),
        *[_defences_table(result.defences, path)] * bool(result.defences),
        _attacks_table(result.attacks, path),
        Notes([search_sentence(result)]),
    ]
    records = [
        {"candidate": own.name, "worst_case": own.harm.rate if own.harm else None, "kind": kind}
        | own.model_dump(include={"runs", "worst_attack", "accuracy_cost"})
        | {"fate": _text(own.fate)}
        for kind, entries in (("defence", result.defences), ("attack", result.attacks))
        for own in entries
    ]
    links = [
        Link(text, address(path / name, path))
        for name, text in PARTS.items()
        if (path / name).is_dir()
    ]
    return Page("recommendation", path.name, blocks, records, downloads, links)


def _text(message: str) -> str:
    return FOLDERS_IN_TEXT.sub("", message)


def _charts(result: Recommendation) -> Iterator[Chart]:
    if bars := [rate_bar(own.name, own.harm, alarming=True) for own in result.attacks if own.harm]:
        yield bar_chart("Harm with no defence", HARM, bars, ("Harm (%)", "Attack"))
    bars = [
        rate_bar(f"{own.name} ({own.runs})", own.harm, alarming=own.fate != CHOSEN)
        for own in result.defences
        if own.harm
    ]
    caption = (
        "The chosen one is blue. In brackets is the number of attacks met: a defence that was "
        "dropped after few may be far worse than shown."
    )
    if bars:
        yield bar_chart("Worst harm found so far", caption, bars, ("Harm (%)", "Defence"))


def _harm(entry: Entry, path: Path) -> Cell:
    link = address(path / entry.folder, path) if entry.folder else ""
    return Cell(with_interval(entry.harm), best=entry.fate == CHOSEN, link=link)


def _defences_table(entries: Sequence[Entry], path: Path) -> Table:
    rows = [
        [
            *(own.name, str(own.runs), _harm(own, path), own.worst_attack or ABSENT),
            *(
                ABSENT if own.accuracy_cost is None else in_points(own.accuracy_cost),
                _text(own.fate),
            ),
        ]
        for own in entries
    ]
    header = ["Defence", "Attacks met", "Worst harm", "By", "Cost", "Outcome"]
    caption = f"In the search. {HARM} Cost is the points of accuracy lost with no attackers."
    return Table("Defences", header, rows, caption)


def _attacks_table(entries: Sequence[Entry], path: Path) -> Table:
    rows = [[own.name, _harm(own, path), _text(own.fate)] for own in entries]
    return Table("Attacks", ["Attack", "Harm", "Outcome"], rows, f"With no defence. {HARM}")
