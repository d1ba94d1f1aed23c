"""The contents of `recommendation.json`. Rates are fractions."""

from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.store.rate import Rate, Stored
from fbftl_flwr.store.run_folder import read_json

RECOMMENDATION_FILE, SCENARIO_FILE = "recommendation.json", "recommended.toml"
SEARCH, CONFIRMATION = "search", "confirmation"  # Each is laid out as a sweep's folder.
CHOSEN = "Chosen."

Kind = Literal[
    "recommended", "partial", "nothing-helps", "no-attack-works", "out-of-time", "not-measured"
]


class Worst(Stored):
    """Means over the fresh seeds, with bounds that span every seed's interval."""

    attack: str
    attacked: Rate
    no_attackers: Rate


class Exposure(Stored):
    success: Worst | None  # None if no attack with a trigger was measured.
    accuracy: Worst


class Choice(Stored):
    defence: str
    settings: dict[str, Any]
    seeds: list[int]
    defended: Exposure
    undefended: Exposure
    accuracy_cost: float  # With no attackers.
    # Of a run with no attackers, with and without the defence, and of preparing it once.
    seconds: float
    seconds_without: float
    seconds_to_prepare: float
    proven: list[str]
    requirements: list[str]  # Which `recommended.toml` should meet.
    lines: str | None  # To paste into an app.


class Entry(Stored):
    """An attack on the undefended federation, or a defence, as the search found it."""

    name: str
    runs: int
    harm: Rate | None  # The greatest of those runs'.
    worst_attack: str | None
    accuracy_cost: float | None
    fate: str
    folder: str | None  # Of that worst run.


class Recommendation(Stored):
    recommendation_format: Literal[1] = 1
    kind: Kind
    reason: str
    choice: Choice | None  # Only if it was confirmed.
    remains: list[str]
    attacks: list[Entry]
    defences: list[Entry]
    app: bool
    scenario: dict[str, Any] | None  # The one that `recommended.toml` gives.
    held_out: int  # The search scored so many of the clients' samples; with 0, the test part.
    runs: int
    seconds: float
    budget: float


def is_recommendation(folder: Path) -> bool:
    return (folder / RECOMMENDATION_FILE).is_file()


def read_recommendation(folder: Path) -> Recommendation:
    file = folder / RECOMMENDATION_FILE
    try:
        return Recommendation.model_validate(read_json(file))
    except ValidationError as error:
        raise InputError(f"{file} is damaged, or from a later release") from error
