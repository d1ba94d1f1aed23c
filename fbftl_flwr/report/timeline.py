"""What a run's log of rounds shows over time."""

from collections.abc import Iterator, Sequence

from fbftl_flwr.report.figures import with_interval
from fbftl_flwr.store.result import Rate, Result, RoundLine

MEASURES = {"success": "Attack success", "accuracy": "Accuracy"}


def attack_window(result: Result) -> range | None:
    """The rounds of the attack, if they are not all of them."""
    attack, last = result.scenario["attack"], result.scenario["rounds"]
    window = range(attack["start"], min(attack["stop"] or last, last) + 1)
    return window if result.attackers and 0 < len(window) < last else None


def window_words(window: range) -> str:
    return f"round {window[0]}" if len(window) == 1 else f"rounds {window[0]} to {window[-1]}"


def curve(result: Result, rounds: Sequence[RoundLine], measure: str, model: str) -> dict[int, Rate]:
    """By round, from the pre-trained model's at 0. A rate that would mean nothing is left out."""
    final = result.attack_success if measure == "success" else result.accuracies
    if final is None or getattr(final, model) is None:
        return {}
    start = final.pretrained
    rates = {0: start} | {
        line.round: start if model == "pretrained" else getattr(getattr(line, model), measure)
        for line in rounds
    }
    return {number: rate for number, rate in rates.items() if rate}


def peak_success(result: Result, rounds: Sequence[RoundLine]) -> tuple[int, Rate] | None:
    """The round in which the attack did best, from its first on."""
    rates = curve(result, rounds, "success", "attacked").items()
    since = [pair for pair in rates if pair[0] >= result.scenario["attack"]["start"]]
    return max(since, key=lambda pair: pair[1].rate, default=None)


def timeline_sentences(result: Result, rounds: Sequence[RoundLine]) -> Iterator[str]:
    if window := attack_window(result):
        yield f"The attack ran in {window_words(window)} of {result.scenario['rounds']}."
    end = result.attack_success and result.attack_success.attacked
    peak = peak_success(result, rounds) if result.attackers else None
    if end and peak and (window or peak[1].low > end.high):
        yield (
            f"Success peaked at {with_interval(peak[1])} in round {peak[0]}, and was "
            f"{with_interval(end)} at the end."
        )
