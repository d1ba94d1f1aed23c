"""How the two ends of a gRPC stream prove to each other that they hold the token.

The server turns a stream away with its challenge, and the client comes back with a proof in its
headers. So a stranger never holds a connection open. The server's own proof is in its headers.
"""

import hmac
import logging
import secrets
from collections.abc import Iterable
from typing import Any

import grpc

from fbftl_flwr.engines.credentials import Token

log = logging.getLogger(__name__)

SESSION = "fbftl-session"
PARTITION = "fbftl-partition"
CHALLENGE = "fbftl-challenge"
PROOF = "fbftl-proof"

Headers = Iterable[tuple[str, Any]]


class ServerHandshake:
    def __init__(self, token: Token | None) -> None:
        self._token, self._challenge = token, secrets.token_hex(16)

    def admit(self, context: grpc.ServicerContext) -> tuple[str, int | None]:
        """The client's session and the one partition that its token admits, if it is limited."""
        headers = dict(context.invocation_metadata())
        session = str(headers.get(SESSION, context.peer()))
        if (token := self._token) is None:
            return session, None
        if (partition := str(headers.get(PARTITION, ""))[:9]).isdecimal():
            token = token.for_partition(int(partition))
        if not _holds(headers, token.proof("client", self._challenge, session)):
            # A client that has yet to see this challenge is about to try again.
            if headers.get(CHALLENGE, self._challenge) == self._challenge:
                log.warning("Refused %s: it does not hold the federation's token", context.peer())
            context.set_trailing_metadata([(CHALLENGE, self._challenge)])
            context.abort(
                grpc.StatusCode.UNAUTHENTICATED,
                "the federation's token is missing or wrong; give both ends the same --token-file",
            )
        context.send_initial_metadata([(PROOF, token.proof("server", self._challenge, session))])
        return session, token.partition


class ClientHandshake:
    def __init__(self, token: Token | None) -> None:
        self._token, self._session, self._challenge = token, secrets.token_hex(16), ""

    def headers(self) -> Headers:
        headers = [(SESSION, self._session)]
        if (token := self._token) is not None:
            proof = token.proof("client", self._challenge, self._session)
            headers += [(CHALLENGE, self._challenge), (PROOF, proof)]
            if token.partition is not None:
                headers.append((PARTITION, str(token.partition)))
        return headers

    def take_challenge(self, refusal: grpc.RpcError) -> bool:
        """Whether the refusal holds a new challenge, so that trying again is worthwhile."""
        challenge = dict(refusal.trailing_metadata() or ()).get(CHALLENGE, self._challenge)
        is_new, self._challenge = challenge != self._challenge, challenge
        return bool(is_new) and self._token is not None

    def trusts(self, headers: Headers) -> bool:
        token = self._token
        return token is None or _holds(
            dict(headers), token.proof("server", self._challenge, self._session)
        )


def _holds(headers: dict[str, Any], proof: str) -> bool:
    return hmac.compare_digest(str(headers.get(PROOF, "")).encode(), proof.encode())
