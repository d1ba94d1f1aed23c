"""Rewrites each `<!-- generated: NAME -->` block in the manual, and Flower's run-config keys.

A block may select rows, as in `experiment/defences; data=gtsrb; defence=none|erase`.
"""

import re
from pathlib import Path

import benchmark_tables
import leaderboard_tables
import result_tables
import text_tables
import veto_tables
import vote_tables

from fbftl_flwr.report.formats import markdown_rows
from fbftl_flwr.scenario.keys import FIELDS
from fbftl_flwr.scenario.listing import listing

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(<!-- generated: ([^\n]+) -->\n).*?(<!-- end -->)", re.S)
BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
TABLES = {"benchmark": benchmark_tables, "result": result_tables, "leaderboard": leaderboard_tables}
TABLES |= {"vote": vote_tables, "veto": veto_tables, "text": text_tables}


def keys() -> str:
    rows = []
    for key, field in FIELDS.items():
        unset = field.default in (None, (), {})
        default = "" if unset else f"`{str(field.default).lower()}`"
        bounds = [
            f"{sign} {getattr(rule, name):g}"
            for rule in field.metadata
            for name, sign in BOUNDS.items()
            if hasattr(rule, name)
        ]
        rows.append([f"`{key}`", default, ", ".join(bounds), field.description])
    return markdown_rows(["Key", "Default", "Range", "Meaning"], rows)


def methods() -> str:
    sections = []
    for title, entries in listing().items():
        rows = [
            [
                *(f"`{method.name}`", method.summary, method.source),
                ", ".join(f"`{option}`" for option in method.options),
                method.assumes,
            ]
            for method in entries
        ]
        columns = zip(["Name", "What", "Source", "Options", "Assumes"], *rows, strict=True)
        header, *rows = zip(*(column for column in columns if any(column[1:])), strict=True)
        sections.append(f"### {title}\n\n{markdown_rows(header, rows)}")
    return "\n".join(sections)


def project() -> str:
    """`pyproject.toml`, whose last table lists the keys that Flower accepts."""
    text, last = (ROOT / "pyproject.toml").read_text(encoding="utf-8"), "resume = false\n"
    keys = "".join(
        f'{key} = ""\n' for key in FIELDS if not key.endswith("options") and key[:4] != "app."
    )
    return text.partition(last)[0] + last + keys


def block(request: str) -> str:
    name, *conditions = request.split("; ")
    only = {axis: labels.split("|") for axis, labels in (c.split("=") for c in conditions)}
    kind, _, argument = name.partition("/")
    if kind == "experiment":
        return result_tables.experiment(argument, only)
    module = TABLES.get(kind)
    table = getattr(module, argument) if module else {"keys": keys, "methods": methods}[name]
    return table(only) if only else table()


def pages() -> dict[Path, str]:
    return {
        path: BLOCK.sub(lambda m: f"{m[1]}{block(m[2])}{m[3]}", path.read_text(encoding="utf-8"))
        for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    } | {ROOT / "pyproject.toml": project()}


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
