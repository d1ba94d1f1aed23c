"""Errors whose message is all that a user needs to see."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

Client = TypeVar("Client")


class FbftlError(Exception):
    """Base of every error that the command prints without a traceback."""


class InputError(FbftlError, ValueError):
    """A setting, file or argument that cannot be used."""


class RunError(FbftlError, RuntimeError):
    """A run that started and could not finish."""


OUT_OF_MEMORY = (
    "Out of memory. Lower data.size, model.input_size, pretrain.batch_size or clients.batch_size, "
    "cap the images with data.limit, or give a sweep fewer --workers"
)
# PyTorch and the libraries under it raise a plain RuntimeError or OSError.
ALLOCATION_FAILURE = re.compile(
    r"can(no|')t allocate memory|out of memory|not enough memory|bad_alloc|ALLOC_FAILED"
    r"|can't start new thread",
    re.IGNORECASE,
)


def is_out_of_memory(error: object) -> bool:
    if isinstance(error, RuntimeError | OSError) and not isinstance(error, FbftlError):
        return ALLOCATION_FAILURE.search(str(error)) is not None
    return isinstance(error, MemoryError)


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise RunError(OUT_OF_MEMORY) from error
        raise


def brief(error: object, limit: int = 300) -> str:
    """Squeeze someone else's error into one printable line."""
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    text = " ".join(str(error)[: limit * 20].split())
    if isinstance(error, BaseException) and not isinstance(error, FbftlError):
        text = f"{type(error).__name__}: {text}"
    text = "".join(character if character.isprintable() else "?" for character in text)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def merge_faults(
    rejected: Mapping[Client, str], failed: Mapping[Client, str], missing: Iterable[Client]
) -> dict[Client, str]:
    """Why each client's reply could not be used in a round."""
    return {**rejected, **failed, **dict.fromkeys(missing, "no reply by the deadline")}
