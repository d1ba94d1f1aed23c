"""Measure how exposed a federated transfer-learning system is to backdoors, and defend it."""

import importlib
import time
from typing import TYPE_CHECKING, Any

from fbftl_flwr.runtime.errors import FbftlError, InputError, RunError

if TYPE_CHECKING:
    from fbftl_flwr.api import (
        check,
        export_model,
        load_model,
        load_result,
        load_weights,
        run,
        run_sweep,
    )
    from fbftl_flwr.app_audit.api import audit
    from fbftl_flwr.recommending.api import recommend
    from fbftl_flwr.scanning.api import scan
    from fbftl_flwr.scenario import Scenario, load_scenario
    from fbftl_flwr.store.result import Result

IMPORTED_AT = time.time()  # A source file that changed later may not be the code that runs.

__all__ = [
    "FbftlError",
    "InputError",
    "Result",
    "RunError",
    "Scenario",
    "audit",
    "check",
    "export_model",
    "load_model",
    "load_result",
    "load_scenario",
    "load_weights",
    "recommend",
    "run",
    "run_sweep",
    "scan",
]
_MODULES = {"audit": "app_audit.api", "recommend": "recommending.api", "scan": "scanning.api"}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `fbftl --help` and the aggregators stay light."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"fbftl_flwr.{_MODULES.get(name, 'api')}"), name)
