"""The engines that simulate a federation on this machine."""

from typing import Literal, get_args

from fbftl_flwr.runtime.errors import InputError

Engine = Literal["local", "ray"]


def check_engine(engine: str) -> None:
    if engine not in get_args(Engine):
        raise InputError(f"engine: expected {' or '.join(get_args(Engine))}, not {engine!r}")
