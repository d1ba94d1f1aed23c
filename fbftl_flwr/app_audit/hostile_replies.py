"""What attackers who own their clients do around the app's training: adapt, and change replies."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fbftl_flwr.aggregators.base import Layout
from fbftl_flwr.app_audit.app_round import AppRound
from fbftl_flwr.app_audit.array_names import ArrayNames
from fbftl_flwr.app_audit.poisoning import Attacker
from fbftl_flwr.app_audit.strategy_apis import StrategyApi
from fbftl_flwr.app_audit.subject import Subject
from fbftl_flwr.attacks import AttackContext, Backdoor, PerRoundAttack, Tampering
from fbftl_flwr.attacks.updates import Goal
from fbftl_flwr.attacks.updates.goals import AccuracyGoal, BackdoorGoal
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.runtime.seeding import derive_rng
from fbftl_flwr.server_app.crafting import JUDGED_BY_MODEL
from fbftl_flwr.strategies import Robust
from fbftl_flwr.training.learner import Learner
from fbftl_flwr.wire.collusion import Collusion, Exchange, arrays_probe


def adapted_trigger(
    attacker: Attacker, state: Arrays, earlier: Tensor | None, number: int
) -> Tensor | None:
    """The patch that the attackers share in this round, if theirs follows the global model."""
    backdoor, learner = attacker.attack, attacker.learner
    if not isinstance(backdoor, Backdoor) or not isinstance(backdoor.attack, PerRoundAttack):
        return None
    rng = derive_rng(attacker.scenario.seed, "adapting", number)
    member = (0, attacker.scenario.attackers)
    context = AttackContext(learner.reference, backdoor.target, rng, member, earlier)
    arrays = attacker.model.arrays(state)
    return backdoor.attack.adapt(learner, arrays, attacker.public, context).detach().cpu()


class Pending(NamedTuple):
    """A round whose replies are all in, and that the strategy has not yet seen."""

    round: AppRound
    sent: Arrays
    state: Arrays  # The whole global model, under the network's own names.
    replies: dict[int, Arrays]
    hostile: list[int]


def try_on_copy(
    strategy: Any,
    arguments: list[Any],
    replies: dict[int, Any],
    knowledge: str,
    changed: dict[Any, Arrays],
) -> Arrays | None:
    """What a copy of the strategy makes of these replies with other arrays in them."""
    api, trial = StrategyApi.of(strategy), copy.deepcopy(strategy)
    if isinstance(trial, Robust):  # Attackers know the rule, but not its random draws.
        trial.combiner.seed += 1
        if knowledge == "own":
            trial.combiner.state = {}
    given = [api.rewritten(reply, changed.get(node)) for node, reply in replies.items()]
    model = getattr(trial, api.aggregate)(arguments[0], given, *arguments[2:])[0]
    return api.decoded(model) if model else None


class HostileReplies:
    """`attacker` is None if nobody poisons data."""

    def __init__(self, subject: Subject, names: ArrayNames, attacker: Attacker | None) -> None:
        self.subject, self.names, self.attacker = subject, names, attacker
        scenario, attack = subject.scenario, subject.methods.update_attack
        self.tampering = subject.methods.tampering or Tampering()
        self.collusion = None
        if attack is not None:
            self.collusion = Collusion(
                *(attack, range(scenario.attackers), scenario.attack.knowledge, scenario.seed),
                backdoor=subject.backdoor is not None,
            )
        self._memory: Arrays = {}

    @property
    def lacks_clean(self) -> bool:
        """Whether attackers must also train without poison, to guess the honest updates."""
        return bool(self.attacker and self.collusion and self.collusion.knowledge == "own")

    def rewrite(
        self, pending: Pending, aggregate: Callable[[dict[Any, Arrays]], Arrays | None]
    ) -> tuple[dict[int, Arrays], list[int]]:
        """The attackers' new arrays, and those whose update the colluding attack changed."""
        tampers = self.tampering != Tampering()
        if not (tampers or self.collusion):
            return {}, []
        _require_models(pending)
        changed = {node: self._tampered(pending, node) for node in pending.hostile if tampers}
        if self.collusion is None:
            return changed, []
        subject, replies = self.subject, pending.replies | changed
        learner = subject.model.learner(pending.state, subject.shared, self.names.unsent)
        keys = {own: key for key, own in self.names.own.items()}
        trained = [keys[subject.model.renamed[name]] for name in learner.parameter_names]
        layout = Layout({key: pending.sent[key].shape for key in trained})
        usable: dict[Any, Arrays] = {
            n: own for n, own in replies.items() if _fits(own, pending.sent)
        }
        exchange = Exchange(pending.round.record.round, pending.sent, layout, usable)
        crafted = self.collusion.rewrite(
            exchange,
            arrays_probe(exchange, lambda trial: aggregate(trial) or pending.sent),
            self._memory,
            lambda: self._goal(learner, pending.round.trigger),
            pending.round.clean,
        )
        new = {int(node): own for node, own in crafted.items()}
        return changed | new, list(new)

    def _tampered(self, pending: Pending, node: int) -> Arrays:
        """The app's optimiser is its own, so Neurotoxin's mask is laid over the finished update,
        and not over each step."""
        assert self.attacker is not None
        model, learner, reply = self.subject.model, self.attacker.learner, pending.replies[node]
        trained = pending.state | self.names.to_own(reply)
        before, after = model.arrays(pending.state), model.arrays(trained)
        masks = self.tampering.masks(learner, before, learner.examples(self.subject.shared))
        for name, mask in zip(learner.parameter_names, masks, strict=False):
            after[name] = np.where(mask.cpu().numpy(), after[name], before[name])
        replacing = len(pending.round.record.sampled) / len(pending.hostile)
        scaled = self.tampering.scaled(learner, before, after, replacing)
        return self.names.to_sent(trained | model.state(scaled), reply)

    def _goal(self, learner: Learner, trigger: Tensor | None) -> Goal | None:
        images = self.subject.shared
        order = derive_rng(self.subject.scenario.seed, "goal").permutation(len(images))
        if not len(images := images[torch.from_numpy(order[:JUDGED_BY_MODEL])]):
            return None
        clean = learner.examples(images)
        if self.attacker is None or not isinstance(backdoor := self.attacker.attack, Backdoor):
            return AccuracyGoal(learner, learner.pretrained, clean)
        reference = self.attacker.learner.reference
        if not len(victims := images[backdoor.victims(images)]):
            return None
        stamped = backdoor.trigger(victims, reference, 0, patch=trigger).images
        triggered = Samples.of(stamped, torch.full_like(victims.labels, backdoor.target))
        return BackdoorGoal(learner, learner.pretrained, clean, learner.examples(triggered))


def _fits(reply: Arrays, sent: Arrays) -> bool:
    return {k: a.size for k, a in reply.items()} == {k: a.size for k, a in sent.items()}


def _require_models(pending: Pending) -> None:
    refusal = "attack: only this app's data can be poisoned, and not its replies, since {}"
    if pending.round.summed:
        raise InputError(refusal.format("secure aggregation hides them"))
    sent, reply = pending.sent, pending.replies[pending.hostile[0]]
    weights = [key for key, array in sent.items() if array.ndim > 1]
    # A difference or a gradient lies nearer to zero than to the model.
    if not _fits(reply, sent) or (
        sum(
            np.square(reply[key] - sent[key]).sum() - np.square(reply[key]).sum() for key in weights
        )
        > 0
    ):
        raise InputError(refusal.format("its clients send something other than trained arrays"))
