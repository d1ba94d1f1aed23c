"""Numbers as text."""

from fbftl_flwr.store.result import Difference, Rate

ABSENT = "-"


def in_points(fraction: float, sign: str = "") -> str:
    """Every rate is rounded here. Without the first rounding, one that lies on a tie would go
    either way, depending on the sums that led to it."""
    return f"{100 * round(fraction, 12):{sign}z.1f}"


def percent(value: float | Rate | None) -> str:
    if isinstance(value, Rate):
        value = value.rate
    return ABSENT if value is None else f"{in_points(value)}%"


def with_interval(rate: Rate | None) -> str:
    if rate is None:
        return ABSENT
    return f"{percent(rate)} ({span((rate.low, rate.high))})"


def span(bounds: tuple[float, float] | None) -> str:
    return ABSENT if bounds is None else "-".join(map(in_points, bounds))


def points(difference: float) -> str:
    return f"{in_points(abs(difference))} points"


def difference_span(difference: Difference) -> str:
    return f"{in_points(difference.low)} to {in_points(difference.high)}"


def signed_points(difference: Difference | None) -> str:
    if difference is None:
        return ABSENT
    return f"{in_points(difference.value)} ({difference_span(difference)})"
