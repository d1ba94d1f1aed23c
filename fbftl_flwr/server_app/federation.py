"""One federation, advanced a round at a time: the attacked one, or its twin."""

import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from flwr.app import ConfigRecord, Message, RecordDict

from fbftl_flwr.disk.files import text_to_array
from fbftl_flwr.disk.hashing import Arrays, prefixed, under
from fbftl_flwr.methods.stages import FILTER
from fbftl_flwr.runtime.errors import brief
from fbftl_flwr.server_app.crafting import Crafting
from fbftl_flwr.server_app.roster import Roster
from fbftl_flwr.store.result import Confusion
from fbftl_flwr.strategies import FrozenBackbone, RobustFedAvg
from fbftl_flwr.wire import protocol
from fbftl_flwr.wire.records import from_record, to_record

Account = dict[str, Any]
Prepare = Callable[[list[Message]], None] | None  # May edit a round's messages before they go.


class Federation:
    """Plays rounds from states. A state holds the trained arrays, the defence's and the
    attackers' memories and its last round's account, so a round can be saved or reused."""

    def __init__(
        self,
        roster: Roster,
        strategy: FrozenBackbone,
        robust: RobustFedAvg,
        trained: Arrays,
        crafting: Crafting | None = None,
    ) -> None:
        self.roster, self.strategy, self.robust, self.crafting = roster, strategy, robust, crafting
        self.first_state = prefixed("model", trained)

    def play(self, number: int, state: Arrays, *, behave: bool, prepare: Prepare = None) -> Arrays:
        self.robust.combiner.state = under("defence", state)
        config = ConfigRecord({protocol.BEHAVE: behave})
        arrays = to_record(under("model", state))
        messages = list(self.strategy.configure_train(number, arrays, config, self.roster))
        if not behave:
            self._coordinate(messages)
        if prepare is not None:
            prepare(messages)
        replies = self.strategy.settle(
            self.roster.send_and_receive(messages, timeout=self.roster.timeout)
        )
        memory, crafted = under("attack", state), []
        if self.crafting and not behave and number in self.roster.scenario.attack_rounds:
            crafted = self.crafting.rewrite(
                number, under("model", state), messages, replies, memory
            )
        combined, _ = self.strategy.aggregate_train(number, replies)
        assert combined is not None
        account = asdict(self.robust.history.pop()) | self._reports(replies)
        account["poisoned"] = sorted({*account["poisoned"], *crafted})
        return (
            prefixed("model", from_record(combined))
            | prefixed("defence", self.robust.combiner.state)
            | prefixed("attack", memory)
            | {"account": text_to_array(account)}
        )

    def _coordinate(self, messages: list[Message]) -> None:
        """Colluding attackers know how many of them were sampled."""
        attackers = set(self.roster.attackers)
        theirs = [message for message in messages if message.metadata.dst_node_id in attackers]
        for message in theirs:
            config = message.content.config_records[protocol.CONFIG]
            told = ConfigRecord(
                {**config, protocol.CLIENTS_PER_ATTACKER: len(messages) / len(theirs)}
            )
            message.content = RecordDict({**message.content, protocol.CONFIG: told})

    def _reports(self, replies: list[Message]) -> Account:
        devices, confusions, poisoned = {}, {}, []
        for reply in sorted(replies, key=lambda reply: reply.metadata.src_node_id):
            if not reply.has_content() or protocol.REPORT not in reply.content.config_records:
                continue
            report = reply.content.config_records[protocol.REPORT]
            devices[reply.metadata.src_node_id] = brief(report.get("device"), 20)
            counts = {name: report.get(name) for name in Confusion.model_fields}
            if not all(type(count) is int and count >= 0 for count in counts.values()):
                continue
            if counts["poisoned_kept"] or counts["poisoned_dropped"]:
                poisoned.append(reply.metadata.src_node_id)
            if self.roster.scenario.defense.filter != FILTER.off:
                confusions[reply.metadata.src_node_id] = counts
        return {"devices": devices, "confusions": confusions, "poisoned": poisoned}


def account_of(state: Arrays) -> Account:
    account: Account = json.loads(state["account"].tobytes())
    return account
