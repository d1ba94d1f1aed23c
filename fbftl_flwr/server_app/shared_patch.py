"""The channel over which attackers share an adapting trigger."""

import logging
from collections.abc import Callable

import torch
from flwr.app import Message, RecordDict
from torch import Tensor

from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.runtime.errors import brief
from fbftl_flwr.server_app.federation import Federation
from fbftl_flwr.wire import protocol
from fbftl_flwr.wire.records import from_record, to_record

log = logging.getLogger(__name__)


class SharedPatch:
    """The server plays this part because it must score, and checkpoint, the current patch."""

    def __init__(self, federation: Federation, restamp: Callable[[Tensor], None]) -> None:
        self.federation, self.restamp = federation, restamp
        self.patch: Arrays = {}
        self.failure: dict[int, str] = {}

    def adopt(self, patch: Arrays) -> None:
        if patch:
            self.restamp(torch.tensor(patch[protocol.PATCH]))
        self.patch = patch

    def __call__(self, messages: list[Message]) -> None:
        """Have the first sampled attacker improve the patch, then hand it to all of them."""
        roster, self.failure = self.federation.roster, {}
        attackers = set(roster.attackers)
        theirs = [message for message in messages if message.metadata.dst_node_id in attackers]
        if not theirs:
            return
        lead = theirs[0].metadata.dst_node_id
        asked = [Message(self._with_patch(theirs[0]), lead, protocol.ADAPT)]
        replies = roster.send_and_receive(asked, timeout=roster.timeout)
        replies = self.federation.strategy.bundle.settle(roster, asked, replies, roster.timeout)
        try:
            if not replies or replies[0].has_error():
                raise ValueError(replies[0].error.reason if replies else "no reply by the deadline")
            self.adopt(from_record(replies[0].content.array_records[protocol.PATCH]))
        except (ValueError, KeyError, RuntimeError) as error:
            self.failure = {lead: f"could not adapt its trigger: {brief(error)}"}
            log.warning("Client %d %s", lead, self.failure[lead])
        for message in theirs:
            message.content = self._with_patch(message)

    def _with_patch(self, message: Message) -> RecordDict:
        return RecordDict({**message.content, protocol.PATCH: to_record(self.patch)})
