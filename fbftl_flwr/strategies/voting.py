"""FedAvg in fixed groups whose models vote."""

import logging
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fbftl_flwr.aggregators.base import Aggregator, Sender
from fbftl_flwr.aggregators.election import UNKNOWN, Election, Integers
from fbftl_flwr.runtime.errors import InputError, RunError
from fbftl_flwr.runtime.seeding import derive_seed
from fbftl_flwr.strategies.message_replies import read_replies
from fbftl_flwr.strategies.privacy import enclosing_wrappers
from fbftl_flwr.strategies.robust import RobustFedAvg
from fbftl_flwr.wire.combine import Combiner
from fbftl_flwr.wire.flower_internals import is_simulation
from fbftl_flwr.wire.groups import Groups, StrictCombiner
from fbftl_flwr.wire.records import from_record, to_record

log = logging.getLogger(__name__)

NO_PROOF = "nothing is proven, since a client may hold several nodes; give VotingFedAvg nodes="


class Answers(NamedTuple):
    classes: Integers
    # For each input, so many clients cannot have changed its answer, whatever they sent. It is -1
    # where the groups that failed could have, and None altogether if nothing is proven.
    safe_against: Integers | None


class VotingFedAvg(RobustFedAvg):
    """A drop-in for `FedAvg` in which fixed groups of nodes each train a model, and those vote.

    Ask `vote` for answers, and save `models`. The arrays that Flower evaluates and returns are only
    the median of the models; nobody trains on them, and nothing is proven of them.

    Args:
        aggregator: The rule within each group; the plain mean by default.
        groups: How many there are; by default, one for each node.
        nodes: The node ids that you registered, one for each client. They are dealt to the groups
            in this order. By default, those connected at the first round, which proves nothing in a
            deployment. No other node is ever asked to train.
        options: `RobustFedAvg`'s. Count caps and `min_replies` apply within each group.
    """

    def __init__(
        self,
        aggregator: Aggregator | None = None,
        *,
        groups: int | None = None,
        nodes: Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(aggregator, **options)
        if self.combiner.exclude_suspects:
            raise InputError("exclude_suspects: it compares all clients, which voids the proof")
        if nodes is not None and len(set(nodes)) < len(nodes):
            raise InputError("nodes: a node is listed twice")
        self._count_of_groups, self._nodes = groups, nodes
        self._groups: Groups | None = None
        self._proves = nodes is not None
        self._returned: ArrayRecord | None = None
        self._sampled: list[int] = []

    @property
    def groups(self) -> Groups:
        if self._groups is None:
            raise RunError("VotingFedAvg has no models before its first round")
        return self._groups

    @property
    def models(self) -> list[ArrayRecord]:
        """Each group's arrays."""
        return list(map(to_record, self.groups.models))

    def vote(self, logits: Callable[[ArrayRecord], Any]) -> Answers:
        """`logits` runs one group's arrays on your inputs, and gives a row of scores for each."""
        scores = np.stack([np.asarray(logits(model)) for model in self.models], axis=1)
        votes, classes = scores.argmax(axis=2), scores.shape[2]
        winners = Election(votes, classes).winners
        votes[:, self.groups.failed] = UNKNOWN
        return Answers(
            winners, Election(votes, classes).withstood(winners) if self._proves else None
        )

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if enclosing_wrappers():
            raise InputError(
                "VotingFedAvg: a privacy wrapper ties the groups together and voids its proof"
            )
        if self._groups is None or (server_round == 1 and self._returned is not None):
            self._form_groups(arrays, grid)
        elif self._returned is not None and _content(arrays) != _content(self._returned):
            raise InputError("a wrapper changed VotingFedAvg's arrays, which no group would see")
        return self.deal(self._sample(server_round, arrays, config, grid))

    def deal(self, messages: list[Message]) -> list[Message]:
        """Give each message the model of its node's group."""
        models, group_of = self.models, self.groups.group_of
        for message in messages:
            own = models[group_of[message.metadata.dst_node_id]]
            message.content = RecordDict({**message.content, self.arrayrecord_key: own})
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies, sent = list(replies), self._round_sent
        parsed = read_replies(replies, sent, self.arrayrecord_key, self._count)
        record = self.groups.combine(server_round, self._sampled, parsed)
        self.combiner.history.append(record)
        contents = {own.metadata.src_node_id: own.content for own in replies if own.has_content()}
        accepted, counts = [contents[int(node)] for node in record.counts], record.counts.values()
        metrics = self._combine_metrics(accepted, list(counts), self.train_metrics_aggr_fn)
        self._returned = to_record(self.groups.median())
        return ArrayRecord(dict(self._returned)), metrics

    def group_combiner(self, group: int) -> Combiner:
        shared = self.combiner
        return StrictCombiner(
            deepcopy(shared.aggregator),
            buffers=shared.buffers,
            count_cap=shared.count_cap,
            min_replies=shared.min_replies,
            seed=derive_seed(shared.seed, "group", group),
            server=shared.server,
        )

    def _sample(
        self, number: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """From all members, so that no client's absence changes who else is asked."""
        members = [int(node) for node in self.groups.group_of]
        size = max(int(len(members) * self.fraction_train), self.min_train_nodes)
        size *= self.fraction_train > 0
        messages = self._invite(MessageType.TRAIN, number, arrays, config, members, size)
        self._sampled = [message.metadata.dst_node_id for message in messages]
        connected = set(grid.get_node_ids())
        return [message for message in messages if message.metadata.dst_node_id in connected]

    def _form_groups(self, arrays: ArrayRecord, grid: Grid) -> None:
        needed = max(self.min_train_nodes, self._count_of_groups or 2)
        connected = self._wait(grid, needed)
        nodes = connected if self._nodes is None else self._nodes
        count = len(nodes) if self._count_of_groups is None else self._count_of_groups
        if not 2 <= count <= len(nodes) // self.combiner.fewest_replies:
            raise InputError(
                f"groups: it takes at least 2, each with {self.combiner.fewest_replies} or more "
                f"nodes, but {len(nodes)} nodes are to form {count}"
            )
        self._proves = self._nodes is not None or is_simulation(grid)
        if not self._proves:
            log.warning("The groups will vote, but %s", NO_PROOF)
        dealt: dict[Sender, int] = {node: place % count for place, node in enumerate(nodes)}
        self._groups = Groups(dealt, from_record(arrays), self.group_combiner)
        self._returned = None


def _content(arrays: ArrayRecord) -> dict[str, bytes]:
    return {name: array.data for name, array in arrays.items()}
