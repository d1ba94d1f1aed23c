"""The federation's tokens, and the proofs by which each end shows that it holds one.

A token is never sent: whoever listens on the server's port first would otherwise collect it.
"""

import hmac
import os
import re
import secrets
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from fbftl_flwr.runtime.errors import InputError

LEAST_TOKEN_BYTES = 16


@dataclass(frozen=True)
class Token:
    secret: bytes = field(repr=False)
    partition: int | None = None  # The only one that it admits; None for the shared token.

    def for_partition(self, partition: int) -> "Token":
        return Token(self._sign(f"partition {partition}").encode(), partition)

    def proof(self, prover: Literal["client", "server"], challenge: str, session: str) -> str:
        """The server picks `challenge` and the client `session`, so neither accepts an old one."""
        return self._sign(f"{prover} {challenge} {session}")

    def to_text(self) -> str:
        prefix = "" if self.partition is None else f"partition-{self.partition}:"
        return prefix + self.secret.decode()

    def _sign(self, text: str) -> str:
        return hmac.new(self.secret, text.encode(), "sha256").hexdigest()


def read_token(path: Path, *, shared: bool) -> Token:
    """With `shared`, a token for one partition is refused."""
    try:
        content = path.expanduser().read_bytes().strip()
    except OSError as error:
        raise InputError(f"--token-file: cannot read {path}: {error.strerror}") from error
    if len(content) < LEAST_TOKEN_BYTES:
        raise InputError(
            f"--token-file: the token in {path} must have at least {LEAST_TOKEN_BYTES} characters"
        )
    if not (limited := re.fullmatch(rb"partition-(\d{1,9}):([0-9a-f]{64})", content)):
        return Token(content)
    if shared:
        raise InputError(f"--token-file: {path} admits one partition; give the server's own token")
    return Token(limited[2], int(limited[1]))


def user_token() -> Token:
    """This user's own token, made on first use. The cache is no place for it: it may be shared."""
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    path = state / "fbftl-flwr" / "token"
    try:
        if not path.exists():
            _create(path)
        status = path.stat()
    except OSError as error:
        raise InputError(
            f"Cannot keep a token in {path.parent}: {error.strerror}; "
            "set XDG_STATE_HOME or give --token-file"
        ) from error
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o077):
        raise InputError(f"Other users can use the token {path}; delete it to get a new one")
    return read_token(path, shared=True)


def _create(path: Path) -> None:
    """A server and its clients often start together, and must all end with the same token."""
    from filelock import FileLock  # Slow to import, and every command imports this module.

    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            descriptor, temporary = tempfile.mkstemp(dir=path.parent)  # Its mode is 0600.
            with os.fdopen(descriptor, "w") as stream:
                stream.write(secrets.token_hex(32))
            os.replace(temporary, path)
