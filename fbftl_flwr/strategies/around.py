"""Reply checks and an aggregation rule around any strategy: the part that both APIs share."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar

import numpy as np

from fbftl_flwr.aggregators.base import Aggregator, Sender
from fbftl_flwr.aggregators.mean import Mean
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.runtime.errors import InputError, RunError
from fbftl_flwr.strategies import privacy
from fbftl_flwr.strategies.drop_in import DropIn
from fbftl_flwr.strategies.frozen import FrozenBackbone
from fbftl_flwr.strategies.nesting import strategies_in, with_attributes
from fbftl_flwr.strategies.shipped import NOT_WEIGHTS, OWN_RULE
from fbftl_flwr.wire.buffers import find_buffers
from fbftl_flwr.wire.combine import Combiner, Reply
from fbftl_flwr.wire.uniform import uniform_arrays

log = logging.getLogger(__name__)


class Robust(DropIn):
    """Checks each reply before `strategy` sees it, and combines the good ones by `rule`.

    Under `Mean`, the default, the strategy gets the good replies and combines them in its own way.
    Under any other rule each of them holds the rule's result, so that the strategy's average is
    that result, and no client's own arrays can reach the model. The strategy keeps its sampling,
    configuration, server optimiser, evaluation and side effects.

    Args:
        strategy: A strategy of either of Flower's APIs, with any privacy wrapper around it.
        rule: An aggregator, such as `Median()`.
        accept_unproven_privacy: Allows noise that was sized for a mean under another rule.
        checks: `RobustFedAvg`'s `buffers`, `count_cap`, `min_replies`, `server`, `seed` and
            `exclude_suspects`.
    """

    api: ClassVar[type]
    inner: Any

    def __new__(cls, strategy: Any = None, *args: Any, **options: Any) -> "Robust":
        """Flower tells its APIs apart by their base classes, so each has a subclass."""
        kinds = Robust.__subclasses__() if cls is Robust else []
        fitting = [kind for kind in kinds if isinstance(strategy, getattr(kind, "api", ()))]
        return super().__new__(fitting[0] if fitting else cls)

    def __init__(
        self,
        strategy: Any,
        rule: Aggregator | None = None,
        *,
        accept_unproven_privacy: bool = False,
        **checks: Any,
    ) -> None:
        if not hasattr(type(self), "api") and type(self) is not Robust:
            raise InputError("Robust cannot be subclassed; subclass the strategy inside it")
        if not isinstance(strategy, getattr(type(self), "api", ())):
            raise InputError(f"Robust takes a Flower strategy, such as FedAdam(), not {strategy!r}")
        self.inner = strategy
        self.combiner = Combiner(Mean() if rule is None else rule, **checks)
        self.accept_unproven_privacy = accept_unproven_privacy
        self._refuse_unsuited()

    def __getattr__(self, name: str) -> Any:
        """The strategy's own public attributes and methods, such as `privacy_spent`."""
        if name.startswith("_") or name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)

    def _inside(self, kinds: Any = object) -> list[Any]:
        return [each for each in strategies_in(self.inner) if isinstance(each, kinds)]

    def _setting(self, name: str, default: Any = None) -> Any:
        return next((vars(each)[name] for each in self._inside() if name in vars(each)), default)

    def _refuse_unsuited(self) -> None:
        for strategy in self._inside():
            name = type(strategy).__name__
            if isinstance(strategy, NOT_WEIGHTS):
                raise InputError(f"Robust cannot check {name}'s replies, which are not weights")
            if isinstance(strategy, DropIn):
                raise InputError(
                    f"{name} already checks replies and has a rule; set its aggregator, or give "
                    "Robust one of Flower's strategies, such as FedAvg"
                )
            if isinstance(strategy, OWN_RULE) and self.combiner.robust:
                raise InputError(
                    f"{name} has a rule of its own, which {type(self.aggregator).__name__} would "
                    f"replace; use Mean() to keep {name} behind the reply checks, or wrap FedAvg"
                )
            if isinstance(strategy, privacy.PRIVATE):
                accepted = self.accept_unproven_privacy
                privacy.require_guarantee(strategy, self.combiner, accepted=accepted)
                if any(isinstance(each, FrozenBackbone) for each in strategies_in(strategy)):
                    raise InputError(f"put FrozenBackbone outside {name}")

    def _check_setup(self, names: Collection[str]) -> None:
        """Before any training. The rule may have been changed since the last round."""
        self._refuse_unsuited()
        for wrapper in privacy.enclosing_wrappers():
            raise InputError(privacy.wrong_order(wrapper, "Robust"))
        if names:
            find_buffers(names, self.combiner.buffers)

    def _check_sample(self) -> None:
        if 0 < len(self._round_sent) < self.combiner.fewest_replies:
            raise InputError(
                f"{self.aggregator} needs {self.combiner.fewest_replies} replies a round, but "
                f"{type(self.inner).__name__} samples only {len(self._round_sent)} clients"
            )

    def _harden(
        self,
        server_round: int,
        start: Arrays,
        sampled: Sequence[Sender],
        replies: Sequence[Reply],
        encode: Callable[[Arrays], Any],
        *,
        summed: bool = False,
    ) -> dict[Sender, Any]:
        """The arrays that the strategy gets from each good client; none if it must skip a round."""
        clipped = bool(self._inside(privacy.SERVER_SIDE))
        check = privacy.check_clippable if clipped else None
        model, accepted = self.combiner.screen(
            server_round, start, sampled, replies, check, summed=summed
        )
        combined = self.combiner.run_rule(model, accepted)
        # Flower's clipping scales every array in place, which fails for integers.
        if not self.combiner.robust:
            uniform = uniform_arrays(model, list(accepted.values()), floats=clipped)
            return dict(zip(accepted, map(encode, uniform), strict=True))
        if clipped and not privacy.is_clippable(combined, model):
            return {}
        (uniform_result,) = uniform_arrays(model, [combined], floats=clipped)
        return dict.fromkeys(accepted, encode(uniform_result))

    def _counts(self) -> list[float]:
        """An accountant raises an error unless all counts are equal."""
        counts = list(self.combiner.history[-1].counts.values())
        return [min(counts)] * len(counts) if self._setting("accountant") else counts

    def _failures_to_pass_on(self, failures: list[Any]) -> list[Any]:
        """The privacy wrappers skip any round with a failure, so one client could stall them."""
        return [] if self._inside(privacy.PRIVATE) else failures

    @contextmanager
    def _guarded(self, attribute: str, guard: Callable[..., object]) -> Iterator[None]:
        """Call the strategy's metrics function, which is in `attribute`, through `guard`."""
        with ExitStack() as stack:
            for strategy in self._inside():
                if function := vars(strategy).get(attribute):
                    guarded = {attribute: partial(guard, function)}
                    stack.enter_context(with_attributes(strategy, guarded))
            yield

    @contextmanager
    def _noise_for(self, replies: int) -> Iterator[None]:
        """A mean of fewer replies needs more noise. An accountant skips such a round by itself."""
        with ExitStack() as stack:
            for wrapper in self._inside(privacy.PRIVATE):
                if replies < wrapper.num_sampled_clients and not vars(wrapper).get("accountant"):
                    stack.enter_context(with_attributes(wrapper, {"num_sampled_clients": replies}))
            yield

    def _check_result(self, result: Arrays | None) -> None:
        record, name = self.combiner.history[-1], type(self.inner).__name__
        if result is None:
            record.shares = dict.fromkeys(record.shares, 0.0)
            record.note = f"{name} skipped this round"
            log.warning("Round %d: %s", record.round, record.note)
        elif not all(np.isfinite(array).all() for array in result.values()):
            raise RunError(f"{name} returned non-finite values in round {record.round}")
