"""What both ends of the gRPC transport share: options, addresses and credentials."""

import ipaddress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from fbftl_flwr.engines.credentials import Token, read_token, user_token
from fbftl_flwr.runtime.errors import InputError

DEFAULT_ADDRESS = "127.0.0.1:9092"

COMMON_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
]


@dataclass(frozen=True)
class Endpoint:
    """A server has `certificate` and `key`; a client has the `certificate` that it trusts."""

    address: str = DEFAULT_ADDRESS
    certificate: bytes | None = None
    key: bytes | None = None
    token: Token | None = None
    insecure: bool = False  # Whether a client joins a server that does not hold its token.


def endpoint(
    address: str,
    *,
    serving: bool,
    certificate: Path | None = None,
    key: Path | None = None,
    token: Path | None = None,
    insecure: bool = False,
) -> Endpoint:
    """Refuses any set-up that would expose a federation by accident."""
    needed = "--cert, --key and --token-file" if serving else "--ca and --token-file"
    if (certificate or key) and not (certificate and token and (key or not serving)):
        raise InputError(f"TLS needs all of {needed}")
    if certificate and insecure:
        raise InputError("--insecure: it cannot be combined with TLS")
    loopback = _is_loopback(address)
    if not (loopback or certificate or insecure):
        raise InputError(
            f"--address: {address} is not loopback, so it needs TLS ({needed}) or --insecure"
        )
    # Loopback is open to every user of the machine, so it needs a token too.
    secret = read_token(token, shared=serving) if token else user_token() if loopback else None
    return Endpoint(
        address,
        _read_pem(certificate, "--cert" if serving else "--ca") if certificate else None,
        _read_pem(key, "--key") if key else None,
        secret,
        insecure and not token,
    )


def _is_loopback(address: str) -> bool:
    try:
        parts = urlsplit(f"//{address}")
        valid = parts.port and parts.netloc == address and "@" not in address
    except ValueError:
        valid = False
    if not valid or not parts.hostname:
        raise InputError(f"--address: expected HOST:PORT, not {address!r}")
    try:
        return ipaddress.ip_address(parts.hostname).is_loopback
    except ValueError:
        return parts.hostname == "localhost"


def _read_pem(path: Path, option: str) -> bytes:
    try:
        content = path.expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"{option}: cannot read {path}: {error.strerror}") from error
    if b"-----BEGIN" not in content:
        raise InputError(f"{option}: {path} is not a PEM file")
    return content
