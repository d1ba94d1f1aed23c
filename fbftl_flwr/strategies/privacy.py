"""Working with Flower's differential privacy wrappers, which size their noise for a mean."""

import warnings
from typing import Any

import numpy as np
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower

from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.strategies.nesting import callers_in, strategies_in
from fbftl_flwr.strategies.shipped import OWN_RULE
from fbftl_flwr.wire.checks import BadReplyError
from fbftl_flwr.wire.combine import Combiner

SERVER_SIDE = (
    flower.DifferentialPrivacyServerSideFixedClipping,
    flower.DifferentialPrivacyServerSideAdaptiveClipping,
    legacy.DifferentialPrivacyServerSideFixedClipping,
    legacy.DifferentialPrivacyServerSideAdaptiveClipping,
)
PRIVATE = (
    *SERVER_SIDE,
    flower.DifferentialPrivacyClientSideFixedClipping,
    flower.DifferentialPrivacyClientSideAdaptiveClipping,
    legacy.DifferentialPrivacyClientSideFixedClipping,
    legacy.DifferentialPrivacyClientSideAdaptiveClipping,
    legacy.DPFedAvgFixed,
)
MODULES = tuple(wrapper.__module__ for wrapper in PRIVATE)


def enclosing_wrappers() -> list[Any]:
    """Flower does not tell a strategy what it is wrapped in."""
    callers = (frame.f_locals.get("self") for frame in callers_in(MODULES))
    return [caller for caller in callers if isinstance(caller, PRIVATE)]


def wrong_order(wrapper: object, inner: str) -> str:
    name = type(wrapper).__name__
    return (
        f"{name} around {inner} reads replies before they are checked, so one bad reply can end "
        f"the run; write Robust({name}(strategy, ...), rule) with Flower's own strategy inside"
    )


def check_enclosing_wrappers(strategy: object, combiner: Combiner) -> None:
    """For the drop-in strategies, which apps put wherever `FedAvg` stood."""
    for wrapper in enclosing_wrappers():
        require_guarantee(wrapper, combiner, accepted=False)
        warnings.warn(wrong_order(wrapper, type(strategy).__name__), stacklevel=1)


def require_guarantee(wrapper: Any, combiner: Combiner, *, accepted: bool) -> None:
    rules = [type(each).__name__ for each in strategies_in(wrapper) if isinstance(each, OWN_RULE)]
    rules += [type(combiner.aggregator).__name__] * combiner.robust
    rules += ["exclude_suspects"] * combiner.exclude_suspects  # One client can get others excluded.
    if not (rules and wrapper.noise_multiplier):
        return
    name, rule = type(wrapper).__name__, rules[0]
    problem = f"{name} sizes its noise for a mean, so its privacy guarantee fails under {rule}"
    if getattr(wrapper, "accountant", None) is not None:
        raise InputError(
            f"{problem}; use a plain mean, or remove the accountant, which would be wrong"
        )
    if not accepted:
        raise InputError(
            f"{problem}; use a plain mean, or keep the noise without the guarantee by writing "
            f"Robust({name}(strategy, ...), rule, accept_unproven_privacy=True)"
        )


def is_clippable(arrays: Arrays, model: Arrays) -> bool:
    """Flower divides by the update's norm, which it computes in the arrays' own type."""
    updates = (np.subtract(arrays[name], old).ravel() for name, old in model.items())
    with np.errstate(all="ignore"):
        return any(np.linalg.norm(update) ** 2 for update in updates)


def check_clippable(arrays: Arrays, model: Arrays) -> None:
    if not is_clippable(arrays, model):
        raise BadReplyError("an update of zero, which Flower cannot clip")
