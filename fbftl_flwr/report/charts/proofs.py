"""What is proven, beside what was measured."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fbftl_flwr.report.charts.bars import bar_chart, rate_bar
from fbftl_flwr.report.charts.chart import (
    COLOURS,
    Chart,
    Readings,
    counting_axis,
    legend_above,
    rate_axis,
)
from fbftl_flwr.report.figures import percent
from fbftl_flwr.report.patch_proof import patch_bounds
from fbftl_flwr.store.result import Result
from fbftl_flwr.store.vote_proof import ClientsProof

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def proof_charts(result: Result) -> Iterator[Chart]:
    if result.certificate and result.certificate.clients:
        yield _by_hostile_clients(result.certificate.clients)
    if bars := [rate_bar(name, rate) for name, rate in patch_bounds(result).items()]:
        if measured := result.attack_success and result.attack_success.attacked:
            bars.append(rate_bar("This attack, measured", measured, alarming=True))
        caption = "Blue bars are proven upper bounds. Lines are 95% intervals."
        yield bar_chart("Proven bounds on a patch", caption, bars, ("Attack success (%)", "Case"))


def _by_hostile_clients(proof: ClientsProof) -> Chart:
    curves = {"Accuracy at least": [own.accuracy for own in proof.curve]}
    if bounds := [own.success_bound for own in proof.curve if own.success_bound]:
        curves["Success at most"] = bounds
    counts = [own.attackers for own in proof.curve]

    def draw(axes: "Axes") -> None:
        styles = (("no_attackers", "o"), ("attacked", "s"))
        for (name, rates), (colour, mark) in zip(curves.items(), styles, strict=False):
            values = [100 * rate.rate for rate in rates]
            axes.plot(counts, values, marker=mark, ms=3, color=COLOURS[colour], label=name)
        rate_axis(axes, "Proven bound")
        counting_axis(axes, "Hostile clients", counts[0], counts[-1])
        legend_above(axes, 2)

    cells = [
        "\n".join(f"{name} {percent(rates[index])}" for name, rates in curves.items())
        for index in range(len(counts))
    ]
    readings = Readings([f"Hostile clients: {count}" for count in counts], [""], [cells])
    caption = "Whatever so many clients send, on the samples that were scored."
    return Chart("Proven bounds by hostile clients", caption, draw, readings, top=28)
