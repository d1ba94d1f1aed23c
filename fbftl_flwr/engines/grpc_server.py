"""A `Grid` over long-lived gRPC clients."""

import logging
import math
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import grpc
from flwr.app import Error, Message

from fbftl_flwr.engines.futures_grid import FuturesGrid
from fbftl_flwr.engines.grpc_frames import (
    FINISHED,
    METHOD,
    SERVICE,
    TooLargeError,
    from_frames,
    take_frames,
    to_frames,
)
from fbftl_flwr.engines.grpc_handshake import ServerHandshake
from fbftl_flwr.engines.grpc_link import COMMON_OPTIONS, Endpoint
from fbftl_flwr.runtime.errors import InputError, brief
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.server_app.audit import Audit
from fbftl_flwr.store.result import Result

log = logging.getLogger(__name__)

# A client whose connection drops keeps its place, and its unanswered message, for this long.
GRACE_SECONDS = 5.0
SPARE_CONNECTIONS = 32
REPLY_OVERHEAD_BYTES = 2**20


@dataclass(eq=False)
class Link:
    """One client process, across its connections."""

    node: int
    partition: int | None  # The only one that its token admits.
    work: list[tuple[Message, Future[Message]]] = field(default_factory=list)
    stream: object = None  # The connection that is serving it now.
    dropped_at: float | None = None
    farewell: str | None = None  # Empty when the run has finished; otherwise why it must go.


class GrpcGrid(FuturesGrid):
    def __init__(self, endpoint: Endpoint, clients: int, reply_bytes: int) -> None:
        super().__init__()
        self._handshake = ServerHandshake(endpoint.token)
        self._limit = reply_bytes + REPLY_OVERHEAD_BYTES
        self._links: dict[tuple[str, int | None], Link] = {}
        self._changed = threading.Condition()
        self._node_ids = count(2)
        capacity = clients + SPARE_CONNECTIONS
        self._server = grpc.server(
            ThreadPoolExecutor(capacity, "fbftl-grpc"),
            maximum_concurrent_rpcs=capacity,
            options=[
                *COMMON_OPTIONS,
                ("grpc.max_receive_message_length", self._limit),
                ("grpc.compression_enabled_algorithms_bitset", 1),  # No decompression bombs.
                ("grpc.so_reuseport", 0),  # Or a second server would take half the clients.
            ],
        )
        methods = {METHOD: grpc.stream_stream_rpc_method_handler(self._converse)}
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE, methods)]
        )
        try:
            if endpoint.certificate and endpoint.key:
                credentials = grpc.ssl_server_credentials([(endpoint.key, endpoint.certificate)])
                self._server.add_secure_port(endpoint.address, credentials)
            else:
                self._server.add_insecure_port(endpoint.address)
        except RuntimeError as error:
            causes = "is the port taken" + (", or the key wrong?" if endpoint.key else "?")
            raise InputError(f"--address: cannot listen on {endpoint.address}; {causes}") from error
        self._server.start()

    def get_node_ids(self) -> Iterable[int]:
        with self._changed:
            self._expire()
            return [link.node for link in self._links.values() if link.farewell is None]

    def deliver(self, message: Message) -> Future[Message]:
        reply: Future[Message] = Future()
        with self._changed:
            if (link := self._link_of(message.metadata.dst_node_id)) is None:
                reply.set_result(_failure(message, "not connected"))
            else:
                link.work.append((message, reply))
                self._changed.notify_all()
        return reply

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        with self._changed:
            self._expire()
        return super().pull_messages(message_ids)

    def dismiss(self, node: int, reason: str) -> None:
        with self._changed:
            if link := self._link_of(node):
                link.farewell = reason
                self._changed.notify_all()

    def partition_of(self, node: int) -> int | None:
        """The one partition that a node's token admits, or None for any."""
        with self._changed:
            if (link := self._link_of(node)) is None:
                raise InputError("A node left before it was admitted")
            return link.partition

    def release(self, node: int) -> bool:
        """Stop waiting for a node to reconnect. False if it is connected."""
        with self._changed:
            if (link := self._link_of(node)) and link.dropped_at is not None:
                link.dropped_at = -math.inf
            self._expire()
            return self._link_of(node) is None

    def close(self, farewell: str | None) -> None:
        """With no farewell the clients are only dropped, and wait for a resumed server."""
        with self._changed:
            for link in self._links.values():
                link.farewell = farewell if link.farewell is None else link.farewell
            self._changed.notify_all()
        self._server.stop(grace=None if farewell is None else 2).wait()

    def _converse(self, replies: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        link = self._attach(*self._handshake.admit(context), context)
        while (task := self._next_task(link, context)) is not None:
            yield from to_frames(task[0])
            try:
                frames = take_frames(next(replies), replies, self._limit)
            except (StopIteration, grpc.RpcError):
                return
            except TooLargeError as error:
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
            except Exception:  # Nothing says where its next reply would begin.
                context.abort(grpc.StatusCode.ABORTED, "its reply was unreadable")
            reply = _decode(frames, task[0])
            with self._changed:
                if task in link.work:
                    link.work.remove(task)
                    task[1].set_result(reply)
        if link.farewell:
            context.abort(grpc.StatusCode.ABORTED, link.farewell)
        if link.farewell is not None:
            yield FINISHED

    def _attach(self, session: str, partition: int | None, context: grpc.ServicerContext) -> Link:
        def detach() -> None:
            with self._changed:
                if link.stream is context:
                    link.stream, link.dropped_at = None, time.monotonic()
                self._changed.notify_all()

        with self._changed:
            link = self._links.setdefault(
                (session, partition), Link(next(self._node_ids), partition)
            )
            link.stream, link.dropped_at = context, None
            self._changed.notify_all()
        if not context.add_callback(detach):
            detach()
        return link

    def _next_task(self, link: Link, stream: object) -> tuple[Message, Future[Message]] | None:
        def over() -> bool:
            return link.stream is not stream or link.farewell is not None

        with self._changed:
            self._changed.wait_for(lambda: over() or link.work)
            return None if over() else link.work[0]

    def _link_of(self, node: int) -> Link | None:
        return next((link for link in self._links.values() if link.node == node), None)

    def _expire(self) -> None:
        reason = (
            f"its connection was lost, or its reply was past the limit of {self._limit:,} bytes"
        )
        for session, link in list(self._links.items()):
            if link.dropped_at is not None and time.monotonic() > link.dropped_at + GRACE_SECONDS:
                del self._links[session]
                while link.work:
                    message, reply = link.work.pop()
                    reply.set_result(_failure(message, reason))


def _decode(frames: list[bytes], asked: Message) -> Message:
    """The client's own metadata is dropped, so that it cannot answer in another's name."""
    try:
        reply = from_frames(frames)
        if reply.has_error():
            return Message(reply.error, reply_to=asked)
        return Message(reply.content, reply_to=asked)
    except Exception as error:  # Flower's decoder raises many types.
        return _failure(asked, f"unreadable reply: {brief(error, 80)}")


def _failure(message: Message, reason: str) -> Message:
    return Message(Error(0, reason), reply_to=message)


def serve(scenario: Scenario, out: Path, endpoint: Endpoint, *, resume: bool = False) -> Result:
    audit = Audit(scenario, out, resume=resume)
    if audit.folder.result_file.is_file():
        return audit.folder.read_result()
    grid = GrpcGrid(endpoint, scenario.clients.count, audit.reply_bytes)
    log.info("Listening on %s%s", endpoint.address, " with TLS" if endpoint.certificate else "")
    if endpoint.token is None:
        log.warning("There is no --token-file, so whoever reaches this address can join")
    farewell = None
    try:
        result = audit.run(grid, simulated=False)
        farewell = ""
    except Exception:
        farewell = "the run failed; the server's log says why"
        raise
    finally:
        grid.close(farewell)
    return result
