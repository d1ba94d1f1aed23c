"""Reaching the strategies inside a strategy, and the Flower code that is calling one."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp.strategy import Strategy


def strategies_in(strategy: object) -> list[Any]:
    """Itself first, then inwards through any wrapper that keeps its strategy in an attribute."""
    strategies = [strategy]
    for outer in strategies:
        held = [
            each for each in vars(outer).values() if isinstance(each, Strategy | LegacyStrategy)
        ]
        strategies += [inner for inner in held if inner not in strategies]
    return strategies


def callers_in(modules: str | tuple[str, ...]) -> list[FrameType]:
    """The calls under way in modules whose names start so."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return [frame for frame in frames if frame.f_globals.get("__name__", "").startswith(modules)]


@contextmanager
def with_attributes(instance: object, values: Mapping[str, object]) -> Iterator[None]:
    """Set attributes for a while."""
    attributes = vars(instance)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)
