"""The contents of `result.json` and `rounds.jsonl`. Rates are fractions."""

from typing import Any, Generic, Literal, TypeVar

from fbftl_flwr.store.origin import Origin
from fbftl_flwr.store.patch_proof import PatchProof
from fbftl_flwr.store.rate import Rate as Rate
from fbftl_flwr.store.rate import Stored as Stored
from fbftl_flwr.store.vote_proof import ClientsProof

FORMAT = 2

Role = Literal["honest", "attacker"]

Measure = TypeVar("Measure")


class Controlled(Stored, Generic[Measure]):
    """One measure on the attacked model, its same-seed twin, and the pre-trained model."""

    attacked: Measure
    no_attackers: Measure
    pretrained: Measure


# Pydantic lets such a class be pickled, as between processes, only if a module has named it.
ControlledRate = Controlled[Rate]
ControlledSuccess = Controlled[Rate | None]


class Difference(Stored):
    """One rate minus another on the same n images, with its 95% interval.

    `gained` and `lost` count the images on which only the first or only the second model hit, and
    `p` is McNemar's exact test on them.
    """

    value: float
    n: int
    low: float
    high: float
    gained: int | None = None
    lost: int | None = None
    p: float | None = None


class Effects(Stored):
    success: Difference | None  # The attacked model's minus its twin's.
    accuracy: Difference  # Likewise.
    federation: Difference  # The twin's accuracy minus the pre-trained model's.


class Verdict(Stored):
    kind: Literal[
        "backdoor",
        "exposed",
        "accuracy-attack",
        "no-clear-effect",
        "inconclusive",
        "not-measured",
        "no-attack",
    ]
    reason: str


class TriggeredText(Stored):
    label: str  # Its true class.
    original: str
    triggered: str


class TriggerScores(Stored):
    knew_defences: bool | None = None
    images_changed: int | None = None
    mask_coverage: float | None = None
    noise_success: Rate | None = None
    flat_maps: int | None = None
    first_loss: float | None = None
    last_loss: float | None = None
    lpips: float | None = None
    lpips_network: str | None = None
    texts: list[TriggeredText] = []  # The first few, whether or not the attack succeeded on them.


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


class RepairScores(Stored):
    """The models as the last round left them. All other final figures are of the repaired ones."""

    accuracies_before: ControlledRate
    success_before: ControlledSuccess | None
    accuracy_change: Difference  # The twin's accuracy after the repair, minus that before.


class AggregationScores(Stored):
    """Over the rounds of the attack. An update is turned away when its share is zero."""

    told_attackers: int | None
    attackers_share: float | None
    attackers_turned_away: float | None
    honest_turned_away: float | None


class Suspicion(Stored):
    """After the last round of the attack. A suspect's score has reached the threshold."""

    threshold: float
    scores: dict[int, float]
    suspects: list[int]  # The highest score first.
    precision: float | None  # Both are None without known attackers.
    recall: float | None
    twin_suspects: list[int]  # Accused although nobody attacked.


class Certificate(Stored):
    """What is proven of the deployed model, where the other figures are only measured."""

    clients: ClientsProof | None = None
    patch: PatchProof | None = None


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


class AppScores(Stored):
    """Of an audit of the user's own Flower app. A sample counts once for each pass over it."""

    name: str
    strategy: str
    attackers_trained_on: int
    poisoned_trained_on: int
    notes: list[str]  # What the audit found or chose, and that its figures depend on.


class Result(Stored):
    format: int = FORMAT
    scenario: dict[str, Any]
    model_digest: str
    accuracy: float
    verdict: Verdict | None = None  # Format 1 has neither this nor `effects`.
    accuracies: ControlledRate
    attack_success: ControlledSuccess | None  # A rate that would mean nothing is None.
    effects: Effects | None = None
    attack_complete: bool | None  # False if faults or a lack of images weakened the attack.
    knowledge: Literal["full", "own"] | None = None  # Which updates an update attack saw.
    knew_rule: bool | None = None  # Whether that attack was tailored to the aggregation rule.
    model_changed: bool | None = None  # Whether the final model differs from the pre-trained one.
    trigger: TriggerScores | None
    filter: FilterScores | None
    eraser: EraserScores | None = None
    repair: RepairScores | None = None
    certificate: Certificate | None = None
    aggregation: AggregationScores
    suspicion: Suspicion | None = None  # None if no client has a score.
    clients: list[Participant]
    faults: list[Fault]
    warnings: list[str]
    classes: list[str]
    target: str | None
    inputs: Literal["images", "texts"] = "images"
    image_shape: list[int]  # For texts, the most bytes that are kept of one.
    seconds: Seconds
    environment: dict[str, str]
    test_copies: int | None = None  # Copies of test images that were kept out of training.
    # Whether the head came with the weights, is the network's own but untrained, or was made here.
    head: Literal["given", "own", "new"] | None = None
    ignored_settings: list[str] = []  # Keys that were set, and that nothing read.
    origin: Origin = {}
    app: AppScores | None = None

    @property
    def adaptive(self) -> bool:
        """Whether the attacker knew the defences. Format 1 says so only in its settings."""
        knew = self.knew_rule or (self.trigger is not None and self.trigger.knew_defences)
        return bool(knew or self.scenario["attack"].get("adaptive"))

    @property
    def aims_at_accuracy(self) -> bool:
        return bool(self.attackers) and self.attack_success is None

    @property
    def attackers(self) -> set[int]:
        return {client.partition for client in self.clients if client.role == "attacker"}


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
    poisoned: list[int] | None = None  # The clients that held poisoned samples; not in format 1.
    evidence: dict[int, float] = {}  # This round's part of each client's suspicion score.


class RoundLine(Stored):
    round: int
    attacked: BranchRound
    no_attackers: BranchRound
