"""From a scenario with a `[sweep]` table to its cells."""

import itertools
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fbftl_flwr.disk.hashing import digest_of
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.keys import flatten
from fbftl_flwr.scenario.loading import Source, anchor, read_file, validate
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.scenario.unread import settings_of, unread_keys

MAX_CELLS = 10_000

# A point on one axis: its label, and the settings that it stands for.
Point = tuple[Any, dict[str, Any]]


@dataclass(frozen=True)
class Cell:
    labels: dict[str, Any]
    scenario: Scenario
    labelled: dict[str, list[str]] = field(default_factory=dict)  # As in `CellEntry`.

    @property
    def title(self) -> str:
        return ", ".join(f"{axis}={label}" for axis, label in self.labels.items()) or "the scenario"

    @property
    def key(self) -> str:
        """Only settings that differ from the defaults count, so new keys do not move cells."""
        defaults, settings = settings_of(Scenario()), settings_of(self.scenario)
        return digest_of({k: v for k, v in settings.items() if defaults.get(k) != v})[:12]

    @property
    def folder_name(self) -> str:
        words = "-".join(str(label).rpartition("/")[2] for label in self.labels.values())
        return f"{re.sub(r'[^A-Za-z0-9.]+', '-', words)[:60].strip('-.') or 'cell'}-{self.key}"


def expand(
    source: Source | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    only: Mapping[str, Any] | None = None,
    *,
    check_paths: bool = True,
    skip_invalid: bool = False,
) -> list[Cell]:
    """Every cell, validated. An override beats the grid; `only` keeps some points of some axes."""
    values, folder = (
        (dict(source), Path.cwd()) if isinstance(source, Mapping) else read_file(source)
    )
    flat = flatten(values)
    swept = {key.removeprefix("sweep."): v for key, v in flat.items() if key.startswith("sweep.")}
    base = anchor({k: v for k, v in flat.items() if not k.startswith("sweep.")}, folder)
    fixed = anchor(overrides or {}, Path.cwd())
    axes = {
        name: _points(name, given, folder) for name, given in swept.items() if name not in fixed
    }
    labelled = {
        name: sorted({key for _, part in points for key in part} - fixed.keys())
        for name, points in axes.items()
        if all(isinstance(item, Mapping) and "label" in item for item in swept[name])
    }
    for name, wanted in (only or {}).items():
        axes[name] = _restricted(axes, name, wanted)
    if (count := math.prod(map(len, axes.values()))) > MAX_CELLS:
        raise InputError(f"sweep: {count:,} cells are past the limit of {MAX_CELLS:,}")
    cells: dict[str, Cell] = {}
    for points in itertools.product(*axes.values()):
        labels = {name: label for name, (label, _) in zip(axes, points, strict=True)}
        settings = base | {key: value for _, part in points for key, value in part.items()} | fixed
        try:
            cell = Cell(labels, validate(settings, check_paths=check_paths), labelled)
        except InputError as error:
            if skip_invalid:
                continue
            raise in_cell(Cell(labels, Scenario()), error) from error
        unread = unread_keys(flatten(cell.scenario.model_dump()))
        for name, (_, part) in zip(axes, points, strict=True):
            if part and part.keys() <= unread:
                del cell.labels[name]
        cells.setdefault(cell.key, cell)
    return list(cells.values())


def select(
    source: Source | Mapping[str, Any],
    overrides: Mapping[str, Any] | None,
    only: Mapping[str, Any] | None,
) -> tuple[list[Cell], list[Cell]]:
    """The cells to run, and the whole grid, whose other cells may have been run earlier."""
    cells = expand(source, overrides, only)
    return cells, expand(source, overrides, check_paths=False, skip_invalid=True) if only else cells


def in_cell(cell: Cell, error: InputError) -> InputError:
    return InputError(f"{error}\n(in the cell {cell.title})" if cell.labels else str(error))


def _points(name: str, given: object, folder: Path) -> list[Point]:
    """A list of tables moves several keys together; each table may have a `label`."""
    if not isinstance(given, list | tuple | range) or not given:
        raise InputError(f"sweep.{name}: expected a list of values, such as [0, 1]")
    points = []
    for number, item in enumerate(given[: MAX_CELLS + 1], start=1):
        if isinstance(item, Mapping):
            settings = dict(item)
            points.append((settings.pop("label", number), anchor(settings, folder)))
        else:
            label = getattr(item, "__name__", None) or json.loads(json.dumps(item, default=str))
            points.append((label, anchor({name: item}, folder)))
    return points


def _restricted(axes: Mapping[str, list[Point]], name: str, wanted: object) -> list[Point]:
    if name not in axes:
        raise InputError(f"--only {name}: the sweep's axes are {', '.join(axes)}")
    labels = [str(label) for label, _ in axes[name]]
    chosen = [str(v) for v in wanted] if isinstance(wanted, list) else str(wanted).split(",")
    if unknown := [label for label in chosen if label not in labels]:
        raise InputError(f"--only {name}: {unknown[0]} is not among {', '.join(labels)}")
    return [point for point in axes[name] if str(point[0]) in chosen]
