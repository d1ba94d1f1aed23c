"""A chart's definition, and the colours and axes that all charts share."""

import textwrap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# By their names in the page's style sheet, which has others for a dark screen.
COLOURS = {
    "ink": "#1b1f27",
    "soft": "#586070",
    "rule": "#dde1e8",
    "attacked": "#c2410c",
    "no_attackers": "#1d6fb8",
    "pretrained": "#7a8291",
}
# In points: a column of a two-column paper, which also reads well on a phone.
WIDTH = 245


class Readings(NamedTuple):
    """The exact values, as a grid of equal cells that covers the plot. The top row comes first."""

    columns: Sequence[str]
    rows: Sequence[str]
    cells: Sequence[Sequence[str]]


class Chart(NamedTuple):
    title: str
    caption: str
    draw: "Callable[[Axes], None]"
    readings: Readings
    height: float = 175
    width: float = WIDTH
    # Points above the plot, for a legend. None fits the plot to its text, in twice the time.
    top: float | None = None


def rate_axis(axes: "Axes", title: str) -> None:
    """Every rate has the same scale, so that any two charts compare by eye."""
    axes.set(ylim=(-2, 102), yticks=range(0, 101, 25), ylabel=f"{title} (%)")
    axes.grid(axis="y")


def counting_axis(axes: "Axes", title: str, first: int, last: int) -> None:
    axes.set(xlim=(first - 0.5, last + 0.5), xlabel=title)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1, nbins=7, steps=[1, 2, 5, 10])


def legend_above(axes: "Axes", columns: int) -> None:
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=columns)


def wrapped(label: str, width: int) -> str:
    """The readings hold the whole of a label that is cut short here."""
    printable = "".join(filter(str.isprintable, " ".join(label.split())))
    return textwrap.fill(printable, width, max_lines=2, placeholder="...")
