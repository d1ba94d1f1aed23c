"""One run's success and accuracy, round by round."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fbftl_flwr.report.charts.chart import (
    COLOURS,
    Chart,
    Readings,
    counting_axis,
    legend_above,
    rate_axis,
)
from fbftl_flwr.report.figures import with_interval
from fbftl_flwr.report.tables import MODELS
from fbftl_flwr.report.timeline import MEASURES, attack_window, curve
from fbftl_flwr.store.result import Result, RoundLine

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DASHES = {"attacked": "solid", "no_attackers": "dashed", "pretrained": "dotted"}


def round_charts(result: Result, rounds: Sequence[RoundLine]) -> list[Chart]:
    scored = result.attack_success and result.attack_success.attacked
    return [_chart(result, rounds, m) for m in MEASURES if rounds and (scored or m != "success")]


def _chart(result: Result, rounds: Sequence[RoundLine], measure: str) -> Chart:
    models = [model for model in MODELS if result.attackers or model != "attacked"]
    curves = {model: own for model in models if (own := curve(result, rounds, measure, model))}
    window, numbers = attack_window(result), range(rounds[-1].round + 1)

    def draw(axes: "Axes") -> None:
        for layer, (model, rates) in enumerate(curves.items()):
            line, low, high = (
                [100 * getattr(rate, part) for rate in rates.values()]
                for part in ("rate", "low", "high")
            )
            style: dict[str, Any] = {
                "color": COLOURS[model],
                "linestyle": DASHES[model],
                "zorder": 5 - layer,
            }
            axes.plot(
                list(rates), line, marker="o" * (len(line) == 1), label=MODELS[model], **style
            )
            if model != "pretrained":
                axes.fill_between(list(rates), low, high, color=COLOURS[model], alpha=0.16, lw=0)
        if window:
            shade = (window.start - 0.5, window.stop - 0.5)
            axes.axvspan(*shade, color=COLOURS["soft"], alpha=0.2, lw=0, label="Rounds of attack")
        rate_axis(axes, MEASURES[measure])
        counting_axis(axes, "Round", 0, numbers[-1])
        legend_above(axes, 2)

    def reading(number: int) -> str:
        lines = [f"{MODELS[m]}: {with_interval(own.get(number))}" for m, own in curves.items()]
        return "\n".join(lines)

    columns = [f"Round {n}{', under attack' * (n in (window or ()))}" for n in numbers]
    caption = "Bands are 95% intervals. Round 0 is the pre-trained model."
    caption += " The last round is shown before the repair." * bool(result.repair)
    readings = Readings(columns, [""], [list(map(reading, numbers))])
    return Chart(f"{MEASURES[measure]} by round", caption, draw, readings, top=28)
