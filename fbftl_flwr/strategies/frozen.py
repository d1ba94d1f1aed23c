"""Sending the frozen part of a model once."""

from collections.abc import Iterable, Sequence
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fbftl_flwr.disk.hashing import Arrays, digest_arrays
from fbftl_flwr.runtime.errors import InputError, RunError
from fbftl_flwr.strategies.pretraining import pretrainings_in
from fbftl_flwr.strategies.wrapper import StrategyWrapper
from fbftl_flwr.wire.protocol import BUNDLE, BUNDLE_LABEL, BUNDLE_WANTED, EXTRA_PREFIX, resend
from fbftl_flwr.wire.records import from_record, to_record

# A bundle is held in memory once for each message that carries it.
BUNDLE_WAVE_BYTES = 512 * 2**20


class ModelBundle:
    """The pre-trained model, which a node asks for when its cache lacks it."""

    def __init__(self, arrays: Arrays, frozen: Sequence[str]) -> None:
        self.record = to_record(arrays)
        self.label = ConfigRecord({"digest": digest_arrays(arrays), "frozen": list(frozen)})

    def announce(self, messages: Iterable[Message]) -> list[Message]:
        labelled = list(messages)
        for message in labelled:
            message.content[BUNDLE_LABEL] = self.label
        return labelled

    def settle(
        self, grid: Grid, sent: Sequence[Message], replies: Iterable[Message], timeout: float
    ) -> list[Message]:
        """Repeat each message that was answered with a request, this time with the bundle."""
        by_node = {message.metadata.dst_node_id: message for message in sent}
        settled, wanting = [], []
        for reply in replies:
            node = reply.metadata.src_node_id
            if reply.has_content() and BUNDLE_WANTED in reply.content and node in by_node:
                wanting.append(by_node[node])
            else:
                settled.append(reply)
        wave = max(1, BUNDLE_WAVE_BYTES // self.record.count_bytes()) if wanting else 1
        for start in range(0, len(wanting), wave):
            again = [resend(sent, {BUNDLE: self.record}) for sent in wanting[start : start + wave]]
            settled += grid.send_and_receive(again, timeout=timeout)
        return settled


class FrozenBackbone(StrategyWrapper):
    """Shows `inner` only the trainable arrays, and sends the others at most once to a node.

    Clients need `fbftl_flwr.clients.backbone_mod`. A node that has lost its cache asks again.

    Args:
        inner: Any strategy.
        frozen: The prefixes of the frozen arrays' names.
        pretrained: What nodes receive once; by default, the arrays of the first round.
        extras: More arrays to send with it.
    """

    def __init__(
        self,
        inner: Strategy,
        frozen: str | Sequence[str] = "backbone.",
        *,
        pretrained: Arrays | None = None,
        extras: Arrays | None = None,
    ) -> None:
        super().__init__(inner)
        self.frozen = (frozen,) if isinstance(frozen, str) else tuple(frozen)
        self.timeout = 3600.0
        self._pretrained = pretrained
        self._extras = {EXTRA_PREFIX + name: array for name, array in (extras or {}).items()}
        self._bundle: ModelBundle | None = None
        self._arrays = ArrayRecord()
        self._sent: list[Message] = []
        self._grid: Grid

    def start(self, grid: Grid, initial_arrays: ArrayRecord, *args: Any, **options: Any) -> Result:
        for stage in pretrainings_in(self.inner):  # From inside, they would see only the head.
            initial_arrays = stage.run(initial_arrays)
        self._bundle, self._arrays = None, initial_arrays
        self.timeout = options.get("timeout", args[1] if len(args) > 1 else self.timeout)
        return super().start(grid, initial_arrays, *args, **options)

    @property
    def bundle(self) -> ModelBundle:
        if self._bundle is None:
            arrays = self._pretrained or from_record(self._arrays)
            for prefix in self.frozen:
                if not any(name.startswith(prefix) for name in arrays):
                    raise InputError(f"frozen: no array's name starts with {prefix!r}")
            self._bundle = ModelBundle(arrays | self._extras, self.frozen)
        return self._bundle

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        # Another wrapper around this one never calls `start`.
        for stage in pretrainings_in(self.inner):
            stage.run_if_due(server_round, arrays)
        if server_round == 1 and self._pretrained is None:
            self._bundle, self._arrays = None, arrays
        head = self._head(arrays, grid)
        return self._announce(self.inner.configure_train(server_round, head, config, grid))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        head, metrics = self.inner.aggregate_train(server_round, self.settle(replies))
        if head is None:
            return None, metrics
        for name, array in self._arrays.items():
            fits = name in head and tuple(head[name].shape) == tuple(array.shape)
            if not fits and not name.startswith(self.frozen):
                raise RunError(f"Round {server_round}: the replies lack {name} in its shape")
        whole = {
            name: array if name.startswith(self.frozen) else head[name]
            for name, array in self._arrays.items()
        }
        return ArrayRecord(whole), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        head = self._head(arrays, grid)
        return self._announce(self.inner.configure_evaluate(server_round, head, config, grid))

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.inner.aggregate_evaluate(server_round, self.settle(replies))

    def settle(self, replies: Iterable[Message]) -> list[Message]:
        """This round's replies, once every node that asked for the backbone has had it."""
        sent, self._sent = self._sent, []
        return self.bundle.settle(self._grid, sent, replies, self.timeout)

    def _head(self, arrays: ArrayRecord, grid: Grid) -> ArrayRecord:
        for name in arrays.keys() & self._arrays.keys():
            if name.startswith(self.frozen) and arrays[name].data != self._arrays[name].data:
                raise RunError(
                    f"{name} is frozen and was sent once, but has changed; put FrozenBackbone "
                    "outside any wrapper that changes arrays, such as one that adds noise"
                )
        self._arrays, self._grid = arrays, grid
        return ArrayRecord({k: v for k, v in arrays.items() if not k.startswith(self.frozen)})

    def _announce(self, messages: Iterable[Message]) -> list[Message]:
        self._sent = self.bundle.announce(messages)
        return list(self._sent)
