"""Standing between the app's server loop and its strategy, on either of Flower's APIs."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp.strategy import Strategy

Hook = Callable[[Any, list[Any]], Any]


@contextmanager
def hooking_strategies(configure: Hook, aggregate: Hook) -> Iterator[None]:
    """Each hook is called with the strategy and the arguments, in place of its method for training.

    Only the outermost strategy is hooked: during a hook, every strategy is its plain self.
    """
    hooks = {"configure_train": configure, "aggregate_train": aggregate}
    hooks |= {"configure_fit": configure, "aggregate_fit": aggregate}
    inside = False

    def attribute(strategy: object, name: str) -> Any:
        found = object.__getattribute__(strategy, name)
        if name not in hooks:
            return found

        def hooked(*arguments: Any, **options: Any) -> Any:
            nonlocal inside
            if inside:
                return found(*arguments, **options)
            inside = True
            try:
                return hooks[name](
                    strategy, list(inspect.signature(found).bind(*arguments, **options).args)
                )
            finally:
                inside = False

        return found if inside else hooked

    with ExitStack() as stack:
        for base in (Strategy, LegacyStrategy):
            stack.enter_context(patch.object(base, "__getattribute__", attribute))
        yield
