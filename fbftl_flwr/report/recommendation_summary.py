"""A recommendation in words and tables."""

import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path

from fbftl_flwr.report.blocks import Table
from fbftl_flwr.report.figures import ABSENT, percent, points, with_interval
from fbftl_flwr.report.summary import WIDTH, as_text, printable
from fbftl_flwr.store.recommendation import (
    SCENARIO_FILE,
    Choice,
    Recommendation,
    Worst,
    read_recommendation,
)

ONLY_MEASURED = (
    "Nothing is proven: these are the best attacks that we have, not the best there are."
)


def exposure_table(choice: Choice) -> Table:
    def row(defence: str, measure: str, worst: Worst | None) -> list[str]:
        if worst is None:
            return [measure, defence, ABSENT, ABSENT, ABSENT]
        control = percent(worst.no_attackers)
        return [measure, defence, with_interval(worst.attacked), control, worst.attack]

    sides = {"none": choice.undefended, choice.defence: choice.defended}
    rows = [row(name, "Success", own.success) for name, own in sides.items()]
    rows = rows if any(own.success for own in sides.values()) else []
    rows += [row(name, "Accuracy", own.accuracy) for name, own in sides.items()]
    seeds = f"seed{'s' * (len(choice.seeds) > 1)} {' and '.join(map(str, choice.seeds))}"
    caption = (
        f"On fresh {seeds} and {choice.defended.accuracy.attacked.n:,} test samples. Brackets span "
        "each seed's 95% interval."
    )
    header = ["Worst", "Defence", "Attacked", "No attackers", "Attack"]
    return Table("The worst case", header, rows, caption, keys=2)


def choice_sentences(choice: Choice) -> Iterator[str]:
    lost = choice.accuracy_cost
    preparing = f" Preparing it took {choice.seconds_to_prepare:.0f} s, once."
    yield (
        f"Cost: with no attackers it {'loses' if lost >= 0 else 'gains'} {points(lost)} of "
        f"accuracy, and a run takes {choice.seconds:.1f} s against {choice.seconds_without:.1f} s."
        + preparing
        * bool(choice.seconds_to_prepare)
    )
    yield from choice.proven or [ONLY_MEASURED]


def search_sentence(result: Recommendation) -> str:
    attacks, defences = (
        sum(bool(e.runs) for e in own) for own in (result.attacks, result.defences)
    )
    scored = "the test samples, so the choice may look a little better on them than it is"
    if result.held_out:
        scored = f"{result.held_out:,} samples that were kept from the clients"
    return (
        f"The search ran {attacks} attacks undefended and tried {defences} defences, on {scored}. "
        f"It all took {result.runs} runs and {result.seconds:.0f} s, of a budget of "
        f"{result.budget:.0f} s."
    )


def gate_command(result: Recommendation, choice: Choice, scenario: str) -> str:
    start = "fbftl audit APP_FOLDER" if result.app else "fbftl run"
    options = [word for text in choice.requirements for word in ("--require", text)]
    return f"{start} {shlex.join([scenario, *options])}"


def summarise_recommendation(path: Path) -> str:
    def paragraph(text: str) -> str:
        return textwrap.fill(text, WIDTH, subsequent_indent="  ")

    result = read_recommendation(path)
    lines = [textwrap.fill(result.reason, WIDTH), ""]
    if choice := result.choice:
        lines += [as_text(exposure_table(choice)), "", *map(paragraph, choice_sentences(choice))]
    lines += [paragraph(f"Remains: {text}") for text in result.remains]
    lines += [paragraph(search_sentence(result)), ""]
    if choice and choice.lines:
        lines += ["In your ServerApp, once it has made its strategy:", ""]
        lines += [textwrap.indent(choice.lines, "    "), ""]
    if choice:
        command = gate_command(result, choice, str(path / SCENARIO_FILE))
        lines += ["To keep it that way in CI:", "", f"    {command}", ""]
    return printable([*lines, f"Results are in {path}; open report.html there."])
