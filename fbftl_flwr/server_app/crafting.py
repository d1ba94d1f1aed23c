"""The update attack's turn in a round of our own federation."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from flwr.app import ConfigRecord, Message
from torch import Tensor

from fbftl_flwr.aggregators.base import Sender, minimum_updates
from fbftl_flwr.assembly.plan import Plan
from fbftl_flwr.attacks.updates import Goal
from fbftl_flwr.attacks.updates.goals import AccuracyGoal, BackdoorGoal
from fbftl_flwr.clients.base import Task
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.runtime.seeding import derive_rng, derive_seed
from fbftl_flwr.server_app.roster import Roster
from fbftl_flwr.strategies import FrozenBackbone
from fbftl_flwr.training.learner import Examples, Learner
from fbftl_flwr.wire import protocol
from fbftl_flwr.wire.checks import BadReplyError, check_arrays, check_count
from fbftl_flwr.wire.collusion import Collusion, Exchange, rule_probe
from fbftl_flwr.wire.combine import Combiner
from fbftl_flwr.wire.groups import Groups
from fbftl_flwr.wire.records import to_record

# How many images the attackers judge a step on. A head runs on embeddings, which cost little.
JUDGED_BY_HEAD = 400
JUDGED_BY_MODEL = 96


@dataclass(eq=False)
class Crafting:
    plan: Plan
    roster: Roster
    learner: Learner
    strategy: FrozenBackbone
    combiner: Combiner
    _triggered: Examples | None = None

    @cached_property
    def collusion(self) -> Collusion:
        scenario, attack = self.plan.scenario, self.plan.methods.update_attack
        assert attack is not None
        return Collusion(
            *(attack, set(self.roster.attackers), scenario.attack.knowledge, scenario.seed),
            backdoor=self.plan.backdoor is not None,
        )

    def rewrite(
        self,
        number: int,
        sent: Arrays,
        messages: Sequence[Message],
        replies: Sequence[Message],
        memory: Arrays,
    ) -> list[Sender]:
        """Change the attackers' replies in place, and return who thereby attacked."""
        arrays, counts = _well_formed(replies, sent)
        if len(arrays) < minimum_updates(self.combiner.aggregator):
            return []
        exchange = Exchange(number, sent, self.combiner.layout(sent, ()), arrays)
        sees_all = self.collusion.knowledge == "full"
        theirs = [m for m in messages if m.metadata.dst_node_id in self.collusion.attackers]
        lacks_clean = self.plan.methods.attack is not None and not sees_all
        crafted = self.collusion.rewrite(
            exchange,
            # The rule's memory is made of honest updates.
            rule_probe(self.combiner, exchange, counts, self.combiner.state if sees_all else {}),
            memory,
            lambda: self._goal(sent, Task.of(theirs[0]).patch),
            self._trained_cleanly(theirs, sent) if lacks_clean else (),
        )
        for reply in replies:
            if (own := crafted.get(reply.metadata.src_node_id)) is not None:
                reply.content[protocol.ARRAYS] = to_record(own)
        return list(crafted)

    def take_over(
        self, number: int, groups: Groups, heard: Sequence[Message], memory: Arrays
    ) -> list[Sender]:
        """Against a vote, attackers set their groups' heads outright, which is the most that any
        update could do. An update is then a group's head minus the pre-trained one.

        `heard` are the messages whose replies counted. Returns who attacked.
        """
        theirs = {m.metadata.dst_node_id: m for m in heard}
        theirs = {own: m for own, m in theirs.items() if own in self.collusion.attackers}
        hostile, start = {groups.group_of[own] for own in theirs}, self.learner.pretrained
        heads: dict[Sender, Arrays] = dict(enumerate(groups.models))
        crafted = replace(self.collusion, attackers=hostile).rewrite(
            Exchange(number, start, self.combiner.layout(start, ()), heads),
            lambda updates: np.mean([updates[group] for group in sorted(hostile)], axis=0),
            memory,
            lambda: self._goal(start, Task.of(theirs[min(theirs)]).patch),
        )
        groups.models = list((heads | crafted).values())
        return [own for own in theirs if groups.group_of[own] in crafted]

    def _trained_cleanly(self, theirs: Sequence[Message], sent: Arrays) -> list[Arrays]:
        asked = []
        for message in theirs:
            config = {**message.content.config_records[protocol.CONFIG], protocol.BEHAVE: True}
            asked.append(protocol.resend(message, {protocol.CONFIG: ConfigRecord(config)}))
        replies = self.roster.send_and_receive(asked, timeout=self.roster.timeout)
        replies = self.strategy.bundle.settle(self.roster, asked, replies, self.roster.timeout)
        return list(_well_formed(replies, sent)[0].values())

    def _goal(self, sent: Arrays, patch: Tensor | None) -> Goal | None:
        backdoor, images = self.plan.backdoor, self._images
        if not len(images):
            return None
        if backdoor is None:
            return AccuracyGoal(self.learner, sent, self.learner.examples(images))
        if not len(victims := images[backdoor.victims(images)]):
            return None
        if self._triggered is None or patch is not None:
            seed = derive_seed(self.plan.scenario.seed, "goal")
            stamped = backdoor.trigger(victims, self.learner.reference, seed, patch=patch).images
            wanted = torch.full_like(victims.labels, backdoor.target)
            self._triggered = self.learner.examples(Samples.of(stamped, wanted))
        return BackdoorGoal(self.learner, sent, self.learner.examples(images), self._triggered)

    @cached_property
    def _images(self) -> Samples:
        """The attackers' own; or public ones, if the server does not hold those."""
        data, clients = self.plan.data, self.roster.participants
        parts = [data.client(own) for own in self.roster.attackers if not clients[own].own_data]
        images = self.learner.reference.public
        if parts:
            ids, labels = (torch.cat([getattr(p, own) for p in parts]) for own in ("ids", "labels"))
            images = Samples(parts[0].store, ids, labels)
        order = derive_rng(self.plan.scenario.seed, "goal").permutation(len(images))
        count = JUDGED_BY_HEAD if self.learner.frozen else JUDGED_BY_MODEL
        return images[torch.from_numpy(order[:count])]


def _well_formed(
    replies: Iterable[Message], sent: Arrays
) -> tuple[dict[Sender, Arrays], dict[Sender, float]]:
    arrays: dict[Sender, Arrays] = {}
    counts: dict[Sender, float] = {}
    for reply in sorted(replies, key=lambda reply: reply.metadata.src_node_id):
        if reply.has_content():
            sender, content = reply.metadata.src_node_id, reply.content
            with suppress(BadReplyError, KeyError):
                record = content.array_records[protocol.ARRAYS]
                if count := check_count(content.metric_records[protocol.METRICS][protocol.COUNT]):
                    encoded = {name: array.data for name, array in record.items()}
                    arrays[sender], counts[sender] = check_arrays(encoded, sent), count
    return arrays, counts
