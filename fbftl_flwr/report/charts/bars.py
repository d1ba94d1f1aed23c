"""A bar for each of several named things."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from fbftl_flwr.report.charts.chart import COLOURS, Chart, Readings, wrapped
from fbftl_flwr.report.figures import with_interval
from fbftl_flwr.store.result import Rate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LABEL_WIDTH = 22


class Bar(NamedTuple):
    name: str
    value: float
    reading: str
    alarming: bool = False
    interval: tuple[float, float] | None = None


def rate_bar(name: str, rate: Rate, *, alarming: bool = False) -> Bar:
    interval = (100 * rate.low, 100 * rate.high)
    return Bar(name, 100 * rate.rate, with_interval(rate), alarming, interval)


def bar_chart(
    title: str, caption: str, bars: Sequence[Bar], titles: tuple[str, str], most: float | None = 100
) -> Chart:
    """`titles` are those of the values and of the names."""
    labels = [wrapped(bar.name, LABEL_WIDTH) for bar in bars]

    def draw(axes: "Axes") -> None:
        colours = [COLOURS["attacked" if bar.alarming else "no_attackers"] for bar in bars]
        axes.barh(range(len(bars)), [bar.value for bar in bars], height=0.65, color=colours)
        for row, bar in enumerate(bars):
            if bar.interval:
                axes.plot(bar.interval, (row, row), color=COLOURS["ink"], lw=1)
        axes.set_yticks(range(len(bars)), labels, fontsize=7)
        axes.set(xlabel=titles[0], ylabel=titles[1], xlim=(0, most), ylim=(len(bars) - 0.5, -0.5))
        axes.grid(axis="x")

    readings = Readings([""], [bar.name for bar in bars], [[bar.reading] for bar in bars])
    pitch = 19 if any("\n" in label for label in labels) else 13
    return Chart(title, caption, draw, readings, 50 + pitch * max(2, len(bars)))
