"""What a scan found, in words and as a table."""

import textwrap
from collections.abc import Iterator
from pathlib import Path

from fbftl_flwr.report.blocks import Table
from fbftl_flwr.report.figures import percent, with_interval
from fbftl_flwr.report.paths import FOLDERS_IN_TEXT
from fbftl_flwr.report.summary import WIDTH, as_text, printable
from fbftl_flwr.runtime.errors import brief
from fbftl_flwr.store.scan_result import CLASSES_SHOWN, ScanResult, read_scan

NO_SUSPECT = (
    "No suspect was found, which does not rule out a backdoor. The scan looked for one small "
    "trigger, in a fixed place, that sends images of every class to one class. It can miss a "
    "trigger that is large, is spread over the image or is made for each image, one that works on "
    "some classes only or seldom works, and backdoors in many classes at once."
)


def scan_finding(result: ScanResult) -> Iterator[str]:
    if not result.suspects:
        yield NO_SUSPECT
    for own in result.findings:
        if own.suspect:
            yield (
                f"Suspect: class {own.name!r}. A trigger of {own.size:.1f} pixels sends "
                f"{with_interval(own.success)} of {own.success.n:,} held-out images to it. "
                f"Other classes need about {own.size / own.ratio:.1f} pixels."
            )


def scan_table(result: ScanResult, limit: int | None = None) -> Table:
    shown = result.findings[:limit]
    rows = [
        [
            *(own.name, f"{own.size:.1f}", f"{own.ratio:.2f}", with_interval(own.success)),
            "suspect" if own.suspect else "" if own.found else "not judged",
        ]
        for own in shown
    ]
    caption = (
        "95% intervals. The ratio is to the lower quartile of the other classes' triggers.\n"
        f"A suspect has a ratio of {result.limits.ratio} or less"
    )
    size = result.limits.size
    caption += f", or is the smallest and within {size:.1f} pixels." if size else "."
    if len(shown) < len(result.findings):
        caption += f"\nThe report lists all {len(result.findings):,} classes."
    header = ["Class", "Pixels", "Ratio", "Held-out success", "Finding"]
    return Table("The smallest trigger for each class", header, rows, caption)


def scan_method(result: ScanResult) -> str:
    return (
        f"The search used {result.search_images:,} images. The model is right on "
        f"{percent(result.accuracy)} of the {result.accuracy.n:,} that were held out."
    )


def scan_problems(result: ScanResult) -> Iterator[str]:
    if unjudged := [own.name for own in result.findings if not own.found]:
        yield f"Warning: not judged, since no trigger worked on them: {brief(unjudged)}."
    if result.limits.size:
        yield (
            f"Warning: with only {len(result.classes)} classes to compare, both misses and false "
            "alarms are more likely."
        )
    yield from (f"Warning: {FOLDERS_IN_TEXT.sub('', warning)}" for warning in result.warnings)


def summarise_scan(path: Path) -> str:
    result = read_scan(path)
    notes = [scan_method(result), *scan_problems(result)]
    lines = [
        *(textwrap.fill(sentence, WIDTH) for sentence in scan_finding(result)),
        *("", as_text(scan_table(result, CLASSES_SHOWN)), ""),
        *(textwrap.fill(note, WIDTH, subsequent_indent="  ") for note in notes),
        f"Results are in {path} ({result.seconds:.1f} s); open report.html there.",
    ]
    return printable(lines)
