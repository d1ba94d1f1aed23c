"""The honest client, whose training loop all clients share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from torch import Tensor

from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.runtime.seeding import derive_rng
from fbftl_flwr.training.learner import Examples, Learner
from fbftl_flwr.wire import protocol
from fbftl_flwr.wire.records import from_record, to_record


@dataclass(frozen=True, eq=False)
class Task:
    """What the server asks for in one round."""

    arrays: Arrays
    round: int
    behave: bool = False
    patch: Tensor | None = None
    clients_per_attacker: float = 1.0  # Among those sampled in this round.

    @classmethod
    def of(cls, message: Message) -> "Task":
        config = message.content.config_records[protocol.CONFIG]
        records = message.content.array_records
        shared = from_record(records[protocol.PATCH]) if protocol.PATCH in records else {}
        return cls(
            from_record(records[protocol.ARRAYS]),
            int(str(config[protocol.ROUND])),
            bool(config.get(protocol.BEHAVE, False)),
            torch.tensor(shared[protocol.PATCH]) if shared else None,
            float(str(config.get(protocol.CLIENTS_PER_ATTACKER, 1))),
        )


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The samples that a client holds in a round, and those of them that it trains on."""

    samples: Samples
    kept: Tensor
    examples: Examples


class Client(ABC):
    """Subclasses choose the samples, and may change how they are trained on."""

    learner: Learner

    @abstractmethod
    def training_set(self, task: Task) -> TrainingSet: ...

    @abstractmethod
    def fit(self, task: Task, examples: Examples) -> Arrays: ...

    def evades_filter(self, task: Task) -> bool:
        return False

    def claimed_count(self, task: Task, examples: Examples) -> float:
        return len(examples)

    def train(self, message: Message) -> Message:
        """Answer a train message. A client with nothing to train on abstains."""
        task = Task.of(message)
        training_set = self.training_set(task)
        poisoned, dropped = training_set.samples.edited, ~training_set.kept
        report = {
            "device": str(self.learner.reference.device),
            "poisoned_dropped": int((poisoned & dropped).sum()),
            "poisoned_kept": int((poisoned & ~dropped).sum()),
            "clean_dropped": int((~poisoned & dropped).sum()),
            "clean_kept": int((~poisoned & ~dropped).sum()),
        }
        content = RecordDict()
        count = self.claimed_count(task, training_set.examples)
        content[protocol.METRICS] = MetricRecord({protocol.COUNT: count})
        content[protocol.REPORT] = ConfigRecord(report)  # type: ignore[arg-type]
        if len(training_set.examples):
            content[protocol.ARRAYS] = to_record(self.fit(task, training_set.examples))
        return Message(content, reply_to=message)


class BenignClient(Client):
    def __init__(
        self, samples: Samples, learner: Learner, *, partition: int = 0, seed: int = 0
    ) -> None:
        self.samples, self.learner = samples, learner
        self.partition, self.seed = partition, seed
        self._clean: TrainingSet | None = None

    def training_set(self, task: Task) -> TrainingSet:
        if self._clean is None:
            self._clean = self._whole(self.samples)
        return self._clean

    def fit(self, task: Task, examples: Examples) -> Arrays:
        return self.learner.train(task.arrays, examples, self._rng("training", task))

    def _whole(self, samples: Samples) -> TrainingSet:
        kept = torch.ones(len(samples), dtype=torch.bool)
        return TrainingSet(samples, kept, self.learner.examples(samples))

    def _rng(self, purpose: str, task: Task) -> np.random.Generator:
        return derive_rng(self.seed, purpose, self.partition, task.round)
