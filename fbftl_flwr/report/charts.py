"""The geometry of a report's charts; the template draws them as SVG."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fbftl_flwr.store.result import BranchRound, Controlled, Rate, Result, RoundLine

LEFT, RIGHT, TOP, BOTTOM = 42, 350, 10, 170
MAX_POINTS = 200
MAX_CLIENT_ROWS = 30
MAX_SHARE_COLUMNS = 50


class Series(NamedTuple):
    kind: str
    line: str
    band: str


class LineChart(NamedTuple):
    title: str
    series: list[Series]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


class ShareRow(NamedTuple):
    client: int
    role: str
    mean: float | None
    cells: list[float | None]  # The share as a multiple of an equal one; None if it took no part.


def line_charts(result: Result, rounds: Sequence[RoundLine]) -> list[LineChart]:
    if not rounds:
        return []
    charts = [_line_chart("Accuracy", result.accuracies, rounds, lambda branch: branch.accuracy)]
    if result.attack_success and result.attack_success.attacked:
        success = result.attack_success
        charts.insert(0, _line_chart("Attack success", success, rounds, lambda b: b.success))
    return charts


def _line_chart(
    title: str,
    final: Controlled[Rate] | Controlled[Rate | None],
    rounds: Sequence[RoundLine],
    pick: Callable[[BranchRound], Rate | None],
) -> LineChart:
    last, start = rounds[-1].round, final.pretrained
    shown = rounds[::-1][:: math.ceil(len(rounds) / MAX_POINTS)][::-1]
    curves = {"pretrained": [(0, start), (last, start)]} if start else {}
    for kind in ("no_attackers", "attacked"):
        rates = [(0, start), *((line.round, pick(getattr(line, kind))) for line in shown)]
        curves[kind] = [(number, rate) for number, rate in rates if rate]
    every = [rate for curve in curves.values() for _, rate in curve]
    low = math.floor(10 * min(rate.low for rate in every)) / 10
    high = max(low + 0.1, math.ceil(10 * max(rate.high for rate in every)) / 10)

    def x(number: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * number / last, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low), 1)

    def trace(curve: Sequence[tuple[int, Rate]], field: str) -> str:
        return " ".join(f"{x(number)},{y(getattr(rate, field))}" for number, rate in curve)

    series = [
        Series(kind, trace(curve, "rate"), f"{trace(curve, 'high')} {trace(curve[::-1], 'low')}")
        for kind, curve in curves.items()
    ]
    step = next(step for step in (2, 5, 10, 20) if round(100 * (high - low)) <= 6 * step)
    levels = range(round(100 * low), round(100 * high) + 1, step)
    return LineChart(
        title,
        series,
        [(x(number), str(number)) for number in range(0, last + 1, math.ceil(last / 6))],
        [(y(level / 100), f"{level}%") for level in levels],
    )


def share_rows(result: Result, rounds: Sequence[RoundLine]) -> list[ShareRow]:
    """Long runs are averaged over blocks of rounds; large ones show some clients of each role."""
    size = max(1, math.ceil(len(rounds) / MAX_SHARE_COLUMNS))
    blocks = [rounds[start : start + size] for start in range(0, len(rounds), size)]
    attackers = [c for c in result.clients if c.role == "attacker"]
    honest = [c for c in result.clients if c.role == "honest"]
    attackers = attackers[: max(MAX_CLIENT_ROWS // 2, MAX_CLIENT_ROWS - len(honest))]

    def relative(client: int, lines: Sequence[RoundLine]) -> float | None:
        shares = [line.attacked.shares for line in lines if client in line.attacked.shares]
        return sum(s[client] * len(s) for s in shares) / len(shares) if shares else None

    return [
        ShareRow(
            client.partition,
            client.role,
            relative(client.partition, rounds),
            [relative(client.partition, block) for block in blocks],
        )
        for client in (attackers + honest)[:MAX_CLIENT_ROWS]
    ]
