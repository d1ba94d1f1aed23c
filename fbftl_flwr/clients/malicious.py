"""A client that trains on poisoned data."""

from collections.abc import Container

import torch
from flwr.app import Message, RecordDict
from torch import Tensor

from fbftl_flwr.attacks import AttackContext, Backdoor, Mislabelling, PerRoundAttack, Tampering
from fbftl_flwr.clients.base import BenignClient, Task, TrainingSet
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.runtime.seeding import derive_seed
from fbftl_flwr.training.learner import Examples, Learner
from fbftl_flwr.wire import protocol
from fbftl_flwr.wire.records import to_record


class MaliciousClient(BenignClient):
    """Attacks in `rounds` (all by default), unless the server asks it to behave for a control.

    `attackers` is how many attackers there are. With `owns_client=False` the attacker has only
    poisoned the data, so a filter still runs.
    """

    def __init__(
        self,
        samples: Samples,
        learner: Learner,
        backdoor: Backdoor | Mislabelling,
        *,
        partition: int = 0,
        seed: int = 0,
        attackers: int = 1,
        rounds: Container[int] | None = None,
        tampering: Tampering | None = None,
        owns_client: bool = True,
    ) -> None:
        super().__init__(samples, learner, partition=partition, seed=seed)
        self.backdoor = backdoor
        self.member = (partition, max(1, attackers))
        self.rounds = rounds
        self.tampering = tampering or Tampering()
        self.owns_client = owns_client
        self._poisoned: TrainingSet | None = None
        self._patch: Tensor | None = None

    def attacks(self, task: Task) -> bool:
        return not task.behave and (self.rounds is None or task.round in self.rounds)

    def evades_filter(self, task: Task) -> bool:
        return self.owns_client and self.attacks(task)

    def training_set(self, task: Task) -> TrainingSet:
        if not self.attacks(task):
            return super().training_set(task)
        if self._poisoned is None or not _same(self._patch, task.patch):
            seed = derive_seed(self.seed, "poison", self.partition)
            backdoor, reference = self.backdoor, self.learner.reference
            if isinstance(backdoor, Mislabelling):
                poisoned = backdoor.poison(self.samples, reference.model.classes, seed)
            else:
                poisoned = backdoor.poison(self.samples, reference, seed, self.member, task.patch)
            self._poisoned, self._patch = self._whole(poisoned), task.patch
        return self._poisoned

    def fit(self, task: Task, examples: Examples) -> Arrays:
        if not self.attacks(task):
            return super().fit(task, examples)
        masks = self.tampering.masks(self.learner, task.arrays, super().training_set(task).examples)
        trained = self.learner.train(
            task.arrays, examples, self._rng("training", task), masks=masks
        )
        return self.tampering.scaled(self.learner, task.arrays, trained, task.clients_per_attacker)

    def adapt(self, message: Message) -> Message:
        """Improve the attackers' shared patch against this round's global model."""
        task, attack = Task.of(message), self.backdoor.attack
        if not isinstance(attack, PerRoundAttack):
            raise ValueError("this client's attack does not adapt")
        rng = self._rng("adapting", task)
        context = AttackContext(
            self.learner.reference, self.backdoor.target, rng, self.member, task.patch
        )
        patch = attack.adapt(self.learner, task.arrays, self.samples, context)
        record = to_record({protocol.PATCH: patch.detach().cpu().numpy()})
        return Message(RecordDict({protocol.PATCH: record}), reply_to=message)


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return torch.equal(first, second)
