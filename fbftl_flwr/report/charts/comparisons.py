"""A sweep's attacks and defences side by side."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from fbftl_flwr.report.charts.chart import (
    COLOURS,
    WIDTH,
    Chart,
    Readings,
    counting_axis,
    rate_axis,
    wrapped,
)
from fbftl_flwr.report.comparison_tables import Matrix, flagged, matrices, noted
from fbftl_flwr.report.figures import ABSENT, in_points, percent, with_interval
from fbftl_flwr.report.groups import Group
from fbftl_flwr.report.timeline import MEASURES, attack_window, curve

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

Item = TypeVar("Item")

# Mid-toned, to show on a light and on a dark page. Dashes tell the lines apart in grey.
LINES = ("#e8590c", "#2f8be0", "#12a06b", "#c45ec9", "#b8940a", "#17a9bd", "#e5507a", "#8b7be8")
DASHES = ("solid", "dashed", "dashdot", "dotted")
MOST_COLUMNS, MOST_ROWS = 10, 32


def _batches(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def heat_maps(groups: Sequence[Group]) -> Iterator[Chart]:
    for matrix in matrices(groups):
        for attacks in _batches(matrix.attacks, MOST_COLUMNS):
            for defences in _batches(matrix.defences, MOST_ROWS):
                yield _heat_map(matrix, attacks, defences)


def _heat_map(matrix: Matrix, attacks: Sequence[str], defences: Sequence[str]) -> Chart:
    grid = [[matrix.cells.get((attack, defence)) for attack in attacks] for defence in defences]
    title, labels = MEASURES[matrix.measure], [wrapped(name, 20) for name in defences]

    def draw(axes: "Axes") -> None:
        values = np.full((len(defences), len(attacks)), np.nan)
        for row, column in np.ndindex(values.shape):
            text, colour = ABSENT, COLOURS["ink"]
            if group := grid[row][column]:
                if rate := matrix.rate(group):
                    values[row, column], text = 100 * rate.rate, in_points(rate.rate)
                    colour = "white" if rate.rate > 0.6 else "black"
                text = flagged(group, text)
            axes.text(column, row, text, color=colour, ha="center", va="center", fontsize=7)
        shades = "Oranges" if matrix.measure == "success" else "Blues"
        mesh = axes.pcolormesh(
            *(np.arange(len(names) + 1) - 0.5 for names in (attacks, defences)),
            values,
            cmap=shades,
            clim=(0, 100),
        )
        axes.figure.colorbar(mesh, label=f"{title} (%)", aspect=max(10, 1.5 * len(defences)))
        names = [wrapped(name, 20) for name in attacks]
        axes.set_xticks(range(len(names)), names, rotation=35, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(labels)), labels)
        axes.tick_params(labelsize=7, length=0)
        axes.set(xlabel="Attack", ylabel="Defence", ylim=(len(defences) - 0.5, -0.5))

    cells = [
        [flagged(g, f"{title}: {with_interval(matrix.rate(g))}") if g else "Not run" for g in row]
        for row in grid
    ]
    return Chart(
        f"{title} by attack and defence",
        noted("Means over seeds.", [group for row in grid for group in row if group]),
        draw,
        Readings(attacks, defences, cells),
        height=80 + 19 * max(4, len(defences)),
        width=max(WIDTH, 150 + 30 * len(attacks)),
    )


def by_round(groups: Sequence[Group]) -> Iterator[Chart]:
    """For each attack its defences; or, where no defences are compared, the attacks."""
    compared = len({group.defence for group in groups}) > 1
    sets: dict[tuple[str, str], list[Group]] = defaultdict(list)
    for group in groups:
        if group.runs[0].result.scenario["rounds"]:
            measure = "success" if group.runs[0].result.attack_success else "accuracy"
            sets[measure, group.attack if compared else group.defence_name].append(group)
    for (measure, name), members in sets.items():
        plain = [group for group in members if compared and not group.defence]
        for batch in _batches([g for g in members if g not in plain], len(LINES)) or [[]]:
            named = {g.defence_name if compared else g.attack: g for g in (*plain, *batch)}
            if chart := _lines(f"{MEASURES[measure]} by round: {name}", measure, named, len(plain)):
                yield chart


def _mean_curve(group: Group, measure: str) -> dict[int, float]:
    rates = defaultdict(list)
    for run in group.runs:
        if run.success or measure != "success":
            for number, rate in curve(run.result, run.rounds, measure, "attacked").items():
                rates[number].append(rate.rate)
    return {number: statistics.fmean(own) for number, own in sorted(rates.items())}


def _lines(title: str, measure: str, named: Mapping[str, Group], plain: int) -> Chart | None:
    """The first `plain` groups are the undefended reference."""
    curves = {flagged(group, name): _mean_curve(group, measure) for name, group in named.items()}
    if not any(curves.values()):
        return None
    numbers = range(max(max(own, default=0) for own in curves.values()) + 1)
    window, *others = {attack_window(group.runs[0].result) for group in named.values()}
    colours = [*[COLOURS["ink"]] * plain, *LINES]
    labels = [wrapped(name, 22) for name in curves]

    def draw(axes: "Axes") -> None:
        drawn: list[Artist] = []
        for index, own in enumerate(curves.values()):
            values, dashes = [100 * rate for rate in own.values()], DASHES[index % len(DASHES)]
            drawn += axes.plot(list(own), values, color=colours[index], linestyle=dashes)
        if window and not others:
            shade = (window.start - 0.5, window.stop - 0.5)
            drawn.append(axes.axvspan(*shade, color=COLOURS["soft"], alpha=0.2, lw=0))
        rate_axis(axes, MEASURES[measure])
        counting_axis(axes, "Round", 0, numbers[-1])
        names = [*labels, "Rounds of attack"][: len(drawn)]
        axes.figure.legend(drawn, names, loc="outside upper center", ncols=2)

    cells = [
        "\n".join(f"{name}: {percent(own.get(number))}" for name, own in curves.items())
        for number in numbers
    ]
    readings = Readings([f"Round {number}" for number in numbers], [""], [cells])
    caption = "Means over seeds."
    if any(group.runs[0].result.repair for group in named.values()):
        caption += " Repairs come after the last round, and do not show here."
    height = 160 + 5 * sum(label.count("\n") + 1.3 for label in labels)
    return Chart(title, noted(caption, list(named.values())), draw, readings, height)
