"""What a defence is given at each stage, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor, nn

from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.training.pretrain import Schedule
from fbftl_flwr.training.reference import Reference
from fbftl_flwr.training.server_context import ServerContext


@dataclass(frozen=True, eq=False)
class PretrainingJob:
    initial: TransferModel  # Untrained; the defence may change it.
    plain: Callable[[], Reference]  # What plain pre-training gives, from the cache if it can.
    public: Samples
    schedule: Schedule
    seed: int
    data_name: str


class PretrainingDefence(Protocol):
    """It may have `check(data_name, classes)`, to raise `InputError` before any training."""

    def pretrain(self, job: PretrainingJob) -> TransferModel: ...


@runtime_checkable
class SampleFilter(Protocol):
    """A filter that looks for triggers may have `guarding(model)`, which puts the model behind that
    search, for an attacker who knows it."""

    def keep(self, samples: Samples, reference: Reference) -> Tensor:
        """One boolean for each sample: True to train on it."""


@runtime_checkable
class LearnsOnServer(Protocol):
    """A filter, or a defence at inference, that the server prepares before the first round."""

    def learn(self, server: ServerContext) -> Arrays: ...


@runtime_checkable
class LearnedFilter(LearnsOnServer, Protocol):
    def restore(self, learned: Arrays, reference: Reference) -> SampleFilter:
        """The filter that a client runs."""


class Repair(Protocol):
    def repair(self, arrays: Arrays, server: ServerContext) -> Arrays:
        """New values for the arrays that clients trained, after the last round."""


class InferenceDefence(Protocol):
    def deploy(self, model: TransferModel, pretrained: TransferModel, learned: Arrays) -> nn.Module:
        """The module that users deploy, from pixels in [0, 1] to logits."""


@runtime_checkable
class Inspects(Protocol):
    """A deployed module whose output is `decide(model(pixels), inspect(pixels))`.

    No round changes what `inspect` finds, so scoring runs it once and keeps its cached embeddings.
    If it finds "flagged", the result says how often. It sets `only_rules_out` if it answers with
    the model's best class among those that the findings allow; a vote's proof then still holds.
    """

    def inspect(self, pixels: Tensor) -> dict[str, Tensor]: ...

    def decide(self, logits: Tensor, found: dict[str, Tensor]) -> Tensor: ...
