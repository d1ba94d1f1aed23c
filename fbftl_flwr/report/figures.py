"""Numbers as text."""

from fbftl_flwr.store.result import Difference, Rate

ABSENT = "-"


def percent(value: float | Rate | None) -> str:
    if isinstance(value, Rate):
        value = value.rate
    return ABSENT if value is None else f"{value:.1%}"


def with_interval(rate: Rate | None) -> str:
    if rate is None:
        return ABSENT
    return f"{rate.rate:.1%} ({span((rate.low, rate.high))})"


def span(bounds: tuple[float, float] | None) -> str:
    return ABSENT if bounds is None else f"{100 * bounds[0]:.1f}-{100 * bounds[1]:.1f}"


def points(difference: float) -> str:
    return f"{100 * abs(difference):.1f} points"


def difference_span(difference: Difference) -> str:
    return f"{100 * difference.low:z.1f} to {100 * difference.high:z.1f}"


def signed_points(difference: Difference | None) -> str:
    if difference is None:
        return ABSENT
    return f"{100 * difference.value:z.1f} ({difference_span(difference)})"
