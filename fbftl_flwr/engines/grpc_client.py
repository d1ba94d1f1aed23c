"""A long-lived client on the gRPC transport."""

import logging
import queue
import time
from collections.abc import Callable

import grpc
from flwr.app import Message

from fbftl_flwr.client_app import MISCONFIGURED, build_client_app
from fbftl_flwr.client_app.host import ClientHost
from fbftl_flwr.engines.futures_grid import empty_context
from fbftl_flwr.engines.grpc_frames import (
    FINISHED,
    METHOD,
    SERVICE,
    from_frames,
    take_frames,
    to_frames,
)
from fbftl_flwr.engines.grpc_handshake import ClientHandshake
from fbftl_flwr.engines.grpc_link import COMMON_OPTIONS, Endpoint
from fbftl_flwr.runtime.compute import threads
from fbftl_flwr.runtime.errors import InputError, RunError, brief
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.store.result import Role
from fbftl_flwr.wire.protocol import HELLO

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.5
# After these, connecting again would only end the same way.
FINAL = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.ABORTED)

Handler = Callable[[Message], Message]


def run_client(
    scenario: Scenario, endpoint: Endpoint, partition: int, role: Role | None = None
) -> None:
    host = ClientHost(scenario, partition=partition, role=role)
    host.check()
    app, context = build_client_app(lambda message, context: host), empty_context()

    def handle(message: Message) -> Message:
        reply = app(message, context)
        if reply.has_error():
            log.warning("Could not answer the server: %s", reply.error.reason)
            # The answer to a hello is still sent, so that the server can say why it is waiting.
            if reply.error.code == MISCONFIGURED and message.metadata.message_type != HELLO:
                raise InputError("This client cannot take part until that is fixed")
        return reply

    with threads(1):
        Connection(endpoint, handle).keep_up(scenario.clients.connect_timeout)


class Connection:
    def __init__(self, endpoint: Endpoint, handle: Handler) -> None:
        self.endpoint, self.handle = endpoint, handle
        self.handshake = ClientHandshake(endpoint.token)
        self._heard = time.monotonic()
        self._connected = False
        self._last: tuple[str, list[bytes]] | None = None

    def keep_up(self, patience: float) -> None:
        """Serve until the run ends, trying again for `patience` seconds whenever it is cut off."""
        address, reported = self.endpoint.address, None
        while True:
            try:
                if self._join():
                    log.info("The run has finished")
                    return
                cause = "the server closed the connection"
            except grpc.RpcError as error:
                cause = brief(error.details(), 200)
                too_large = "larger than max" in cause
                if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                    raise RunError(
                        f"{address} is not an `fbftl server` of this client's release"
                    ) from error
                if error.code() in FINAL or too_large:
                    raise RunError(f"The server at {address} refused: {error.details()}") from error
            if self._connected:
                self._heard, self._connected, reported = time.monotonic(), False, None
            if time.monotonic() > self._heard + patience:
                raise RunError(f"No server at {address} after clients.connect_timeout: {cause}")
            if cause != reported:
                log.info("Waiting for the server at %s (%s)", address, reported := cause)
            time.sleep(RETRY_SECONDS)

    def _join(self) -> bool:
        try:
            return self._serve()
        except grpc.RpcError as error:
            if not self.handshake.take_challenge(error):
                raise
        return self._serve()

    def _serve(self) -> bool:
        """Answer messages on one connection. True if the server said that the run is over."""
        outbox = queue.SimpleQueue[bytes | None]()
        with self._channel() as channel:
            stream = channel.stream_stream(f"/{SERVICE}/{METHOD}")(
                iter(outbox.get, None), metadata=self.handshake.headers()
            )
            try:
                for first in stream:
                    if not (
                        self.endpoint.insecure or self.handshake.trusts(stream.initial_metadata())
                    ):
                        raise RunError(
                            f"The server at {self.endpoint.address} does not hold this client's "
                            "token; give both the same --token-file, or use --insecure without one"
                        )
                    if not self._connected:
                        log.info("Connected to %s", self.endpoint.address)
                    self._connected = True
                    if first == FINISHED:
                        return True
                    for frame in self._answer(from_frames(take_frames(first, stream))):
                        outbox.put(frame)
            except StopIteration:  # The stream ended within a message.
                pass
            finally:
                outbox.put(None)
        return False

    def _answer(self, message: Message) -> list[bytes]:
        """A message that is repeated after a drop gets the answer that was already computed."""
        if self._last is None or self._last[0] != message.metadata.message_id:
            self._last = message.metadata.message_id, to_frames(self.handle(message))
        return self._last[1]

    def _channel(self) -> grpc.Channel:
        options = [
            *COMMON_OPTIONS,
            ("grpc.max_receive_message_length", -1),
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),  # Or a new channel inherits a long back-off.
        ]
        if self.endpoint.certificate is None:
            return grpc.insecure_channel(self.endpoint.address, options)
        credentials = grpc.ssl_channel_credentials(self.endpoint.certificate)
        return grpc.secure_channel(self.endpoint.address, credentials, options)
