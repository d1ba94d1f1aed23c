"""What our strategies need so that apps can subclass them as they subclass Flower's."""

from collections.abc import Collection, Sequence
from copy import deepcopy
from functools import cached_property, wraps
from typing import Any, Self

from flwr.server import ClientManager
from flwr.serverapp import Grid

from fbftl_flwr.aggregators.base import Aggregator, Sender
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.strategies.nesting import strategies_in
from fbftl_flwr.wire.combine import Combiner, RoundRecord
from fbftl_flwr.wire.suspicion import suspects_among


class DropIn:
    combiner: Combiner
    _round_start: Any = None  # The global model, and the instructions, in the API's own types.
    _round_sent: Sequence[Any] = ()

    @cached_property  # Not a property: a subclass may keep a `history` of its own.
    def history(self) -> list[RoundRecord]:
        """One record a round: each client's share, or why it was left out."""
        return self.combiner.history

    def suspicion(self) -> dict[Sender, float]:
        """How far each client has stood out in recent rounds, from 0 to 6."""
        return self.combiner.suspicion

    def suspects(self) -> list[Sender]:
        """The highest score first. This is evidence, not proof, and none is no all-clear."""
        return suspects_among(self.combiner.suspicion)

    @property
    def aggregator(self) -> Aggregator:
        return self.combiner.aggregator

    @aggregator.setter
    def aggregator(self, rule: Aggregator) -> None:
        self.combiner.aggregator = rule

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy has its own memory, and shares the connections and the server's data."""
        held = [value for each in strategies_in(self) for value in vars(each).values()]
        shared = [value for value in held if isinstance(value, Grid | ClientManager)]
        memo.update({id(each): each for each in (*shared, *self._round_sent, self.combiner.server)})
        copy = memo[id(self)] = object.__new__(type(self))
        vars(copy).update(deepcopy(vars(self), memo))
        return copy


def refuse_hidden_methods(cls: type, ours: type, flowers: type, replaced: Collection[str]) -> None:
    """Our `replaced` methods do not call `super()`, so a later base's would silently never run."""
    for base in cls.__mro__[cls.__mro__.index(ours) + 1 : cls.__mro__.index(flowers)]:
        if hidden := [name for name in replaced if name in vars(base)]:
            raise InputError(
                f"{cls.__name__} cannot combine {ours.__name__} with {base.__name__}, whose "
                f"{hidden[0]} would never run; write Robust({base.__name__}(...), rule) instead"
            )


def record_configuring(cls: type, method: str, argument: str) -> None:
    """Make an override of `method` store the global model, its `argument`, and what it sends.

    Aggregation needs both, and the override may skip `super()` or change what that returns.
    """
    owner = next(base for base in cls.__mro__ if method in vars(base))
    if owner is not cls and issubclass(owner, DropIn):
        return
    configure = getattr(cls, method)

    @wraps(configure)
    def recording(self: DropIn, *args: Any, **options: Any) -> list[Any]:
        self._round_start = args[1] if len(args) > 1 else options.get(argument)
        self._round_sent = list(configure(self, *args, **options) or ())
        return list(self._round_sent)

    setattr(cls, method, recording)
