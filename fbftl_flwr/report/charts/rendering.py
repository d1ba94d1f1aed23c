"""Drawing a chart with Matplotlib, as a file or as part of a page."""

import io
import re
import warnings
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

from fbftl_flwr.report.charts.chart import COLOURS, Chart

LEFT, BOTTOM, RIGHT = 36, 28, 6  # Points around a plot that is not fitted to its text.
STYLE: dict[Any, Any] = {
    "font.size": 8,
    "text.parse_math": False,  # A dollar in a label is a dollar.
    "text.color": COLOURS["ink"],
    "axes.labelcolor": COLOURS["ink"],
    "axes.edgecolor": COLOURS["soft"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titley": 1.0,  # Saves measuring every label to place a title that no chart has.
    "xtick.color": COLOURS["soft"],
    "ytick.color": COLOURS["soft"],
    "grid.color": COLOURS["rule"],
    "legend.frameon": False,
    "legend.fontsize": 7.5,
    "legend.borderaxespad": 0.1,
    "legend.columnspacing": 1.0,
    "legend.handletextpad": 0.5,
    "svg.hashsalt": "fbftl",
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
}
UNDATED = {"svg": "Date", "pdf": "CreationDate"}


class Inline(NamedTuple):
    svg: str
    plot: list[float]  # Its left, top, width and height, as shares of the whole chart's.


def as_file(chart: Chart, suffix: str, creator: str) -> bytes:
    return _drawn(chart, suffix, {}, creator)[0]


def as_inline(chart: Chart) -> Inline:
    """Its text stays text, and its colours follow the page's."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser has its own fonts.
        data, plot = _drawn(chart, "svg", {"svg.fonttype": "none", "savefig.transparent": True})
    svg = data.decode()
    svg = re.sub(
        r'<metadata>.*?</metadata>|(?<=<g) id="\w+"', "", svg[svg.index("<svg") :], flags=re.S
    )
    for name, colour in COLOURS.items():
        svg = re.sub(rf"(?<=fill: ){colour}|(?<=stroke: ){colour}", f"var(--{name})", svg)
    return Inline(svg, plot)


def _drawn(
    chart: Chart, suffix: str, style: dict[Any, Any], creator: str = ""
) -> tuple[bytes, list[float]]:
    """The caller's own Matplotlib settings neither count nor change."""
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    width, height, stream = chart.width, chart.height, io.BytesIO()
    with matplotlib.rc_context(defaults | STYLE | style):
        figure = Figure((width / 72, height / 72), layout=None if chart.top else "constrained")
        axes = figure.add_subplot()
        if chart.top:
            top = 1 - chart.top / height
            figure.subplots_adjust(LEFT / width, BOTTOM / height, 1 - RIGHT / width, top)
        chart.draw(axes)
        metadata = {"Creator": creator, UNDATED[suffix]: None}
        figure.savefig(stream, format=suffix, metadata=metadata)
    box = axes.get_position()
    return stream.getvalue(), [round(v, 5) for v in (box.x0, 1 - box.y1, box.width, box.height)]
