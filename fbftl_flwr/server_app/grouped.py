"""A federation of fixed groups, whose heads vote."""

import json
from collections.abc import Callable, Sequence

from flwr.app import Message, RecordDict

from fbftl_flwr.aggregators.election import pack, unpack
from fbftl_flwr.disk.files import text_to_array
from fbftl_flwr.disk.hashing import Arrays, prefixed, under
from fbftl_flwr.server_app.crafting import Crafting
from fbftl_flwr.server_app.federation import Federation, Prepare, account_of
from fbftl_flwr.server_app.roster import Roster
from fbftl_flwr.strategies import FrozenBackbone, VotingFedAvg
from fbftl_flwr.wire import protocol
from fbftl_flwr.wire.combine import Combiner
from fbftl_flwr.wire.groups import Groups
from fbftl_flwr.wire.records import to_record


class PartitionVoting(VotingFedAvg):
    """Its groups are given, and the federation sets their models before each round."""

    def divide(
        self, groups: Sequence[int], first: Arrays, fitting: Callable[[], Combiner] | None
    ) -> None:
        """`fitting` makes a group's combiner, if that is not one for this strategy's rule."""

        def combiner(group: int) -> Combiner:
            own, quorum = (
                fitting() if fitting else self.group_combiner(group),
                self.combiner.min_replies,
            )
            own.min_replies = quorum and min(quorum, groups.count(group))
            return own

        self._groups = Groups(dict(enumerate(groups)), first, combiner)

    def restore(self, state: Arrays) -> None:
        self.groups.models = unpack(under("model", state))
        self.groups.memory, self._returned = under("defence", state), None


class GroupedFederation(Federation):
    """Its states hold every group's head. They also say which groups failed in their last round,
    and which partitions were ever held without a credential, which a resumed run must know."""

    robust: PartitionVoting

    def __init__(
        self,
        roster: Roster,
        strategy: FrozenBackbone,
        voting: PartitionVoting,
        crafting: Crafting | None,
    ) -> None:
        super().__init__(roster, strategy, voting, pack(voting.groups.models))
        self.groups, self._takeover = voting.groups, crafting

    def play(self, number: int, state: Arrays, *, behave: bool, prepare: Prepare = None) -> Arrays:
        self.robust.restore(state)
        median, asked = prefixed("model", self.groups.median()), list[Message]()

        def show_the_vote(messages: list[Message]) -> None:
            """A trigger that adapts must fit all heads, and not only its attacker's."""
            if prepare is not None:
                shown = to_record(under("model", median))
                for message in messages:
                    message.content = RecordDict({**message.content, protocol.ARRAYS: shown})
                prepare(messages)
                self.robust.deal(messages)
            asked.extend(messages)

        account = account_of(super().play(number, median, behave=behave, prepare=show_the_vote))
        memory = under("attack", state)
        if self._takeover and not behave and number in self.roster.scenario.attack_rounds:
            heard = [own for own in asked if str(own.metadata.dst_node_id) in account["shares"]]
            crafted = self._takeover.take_over(number, self.groups, heard, memory)
            account["poisoned"] = sorted({*account["poisoned"], *crafted})
        unbound = {*listed(state, "unbound"), *self.roster.unbound}
        return (
            prefixed("model", pack(self.groups.models))
            | prefixed("defence", self.groups.memory)
            | prefixed("attack", memory)
            | {"account": text_to_array(account)}
            | {
                "failed": text_to_array(self.groups.failed),
                "unbound": text_to_array(sorted(unbound)),
            }
        )

    def _coordinate(self, messages: list[Message]) -> None:
        """An attacker has only its own group's head to replace."""
        by_group: dict[int, list[Message]] = {}
        for message in messages:
            group = self.groups.group_of[message.metadata.dst_node_id]
            by_group.setdefault(group, []).append(message)
        for own in by_group.values():
            super()._coordinate(own)


def listed(state: Arrays, name: str) -> list[int]:
    return list(json.loads(state[name].tobytes())) if name in state else []
