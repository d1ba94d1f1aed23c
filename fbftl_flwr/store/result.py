"""The contents of `result.json` and `rounds.jsonl`. Rates are fractions."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

FORMAT = 1

Role = Literal["honest", "attacker"]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())


class Rate(Stored):
    """A share of n, with its 95% Wilson interval."""

    rate: float
    n: int
    low: float
    high: float


class Controlled(Stored):
    """One measure on the attacked model, its same-seed twin, and the pre-trained model."""

    attacked: Rate | None
    no_attackers: Rate
    pretrained: Rate


class TriggerScores(Stored):
    mask_coverage: float | None = None
    noise_success: Rate | None = None
    flat_maps: int | None = None
    first_loss: float | None = None
    last_loss: float | None = None
    lpips: float | None = None
    lpips_network: str | None = None


class Confusion(Stored):
    poisoned_dropped: int = 0
    poisoned_kept: int = 0
    clean_dropped: int = 0
    clean_kept: int = 0


class Detection(Stored):
    precision: float | None
    recall: float | None
    f1: float | None
    accuracy: float | None
    confusion: Confusion


class FilterScores(Detection):
    """Over all clients."""

    attacked_clients: Detection | None


class EraserScores(Stored):
    """The test images that the detector flagged."""

    clean_flagged: Rate
    triggered_flagged: Rate | None


class AggregationScores(Stored):
    """Over the rounds of the attack. An update is turned away when its share is zero."""

    told_attackers: int | None
    attackers_share: float | None
    attackers_turned_away: float | None
    honest_turned_away: float | None


class Participant(Stored):
    partition: int
    role: Role
    own_data: bool = False
    device: str | None = None
    test_copies: int = 0  # Its own images that it left out, since the server tests on them.


class Fault(Stored):
    round: int
    client: int
    reason: str
    control: bool  # Whether it happened in the twin's round.


class Seconds(Stored):
    pretrain: float
    triggers: float  # The test images'; attackers make theirs during their first round.
    rounds: float
    median_round: float
    total: float


class Result(Stored):
    format: int = FORMAT
    scenario: dict[str, Any]
    model_digest: str
    accuracy: float
    accuracies: Controlled
    attack_success: Controlled | None
    attack_complete: bool | None  # False if a fault kept any attacker's update from the server.
    trigger: TriggerScores | None
    filter: FilterScores | None
    eraser: EraserScores | None = None
    aggregation: AggregationScores
    clients: list[Participant]
    faults: list[Fault]
    warnings: list[str]
    classes: list[str]
    target: str | None
    image_shape: list[int]
    seconds: Seconds
    environment: dict[str, str]


class BranchRound(Stored):
    """One round of the attacked federation, or of its twin."""

    accuracy: Rate
    success: Rate | None
    seconds: float
    sampled: list[int]
    shares: dict[int, float]
    rejected: dict[int, str]
    failed: dict[int, str]
    missing: list[int]
    abstained: list[int]
    capped: list[int]
    note: str
    devices: dict[int, str]
    confusions: dict[int, Confusion]


class RoundLine(Stored):
    round: int
    attacked: BranchRound
    no_attackers: BranchRound
