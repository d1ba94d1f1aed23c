"""Every built-in choice, as `fbftl list` and the manual show it."""

from typing import Any, NamedTuple

from fbftl_flwr.methods.catalogue import CATALOGUE, TOLD_ATTACKERS, Entry
from fbftl_flwr.scenario.choices import TITLES


class Row(NamedTuple):
    name: str
    summary: str
    source: str
    assumes: str
    options: dict[str, Any]  # With their defaults.


def listing() -> dict[str, list[Row]]:
    rows = {
        title: [Row(own.name, own.summary, own.source, "", {}) for own in choices.values()]
        for title, choices in TITLES.items()
    }
    for stage, entries in CATALOGUE.items():
        rows[stage.title + f" ({stage.key})" * bool(stage.key)] = list(map(_row, entries))
    return rows


def _row(entry: Entry) -> Row:
    about = entry.about
    told = " It is told f, the number of attackers." * (TOLD_ATTACKERS in entry.keys)
    summary = f"With {about.switch}=true: " * bool(about.switch) + about.summary
    options = {setting.key: setting.default for setting in entry.settings}
    return Row(about.name, summary, about.source, about.assumes + told, options)
