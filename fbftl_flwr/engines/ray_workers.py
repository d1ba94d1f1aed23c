"""A private Ray instance, and long-lived workers on it. For children of `ray_launcher`."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray

from fbftl_flwr.runtime.cores import core_count

# Each worker holds a CUDA context and a copy of the backbone.
WORKERS_A_GPU = 4


class _Worker:
    def __init__(self, environment: dict[str, str], make: Callable[[], object]) -> None:
        os.environ.update(environment)
        self._inner = make()

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._inner, method)(*arguments)


def start_ray(scratch: str, *libraries: str) -> None:
    """`libraries` are imported meanwhile, since most of Ray's start is spent waiting."""
    # Ray asks cloud metadata addresses who hosts it, unless it finds this file in its home.
    Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
    downloads = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    at_home = patch.dict(os.environ, HOME=scratch, XDG_CACHE_HOME=downloads)
    with at_home, ThreadPoolExecutor(1) as importer:
        importer.map(import_module, libraries)
        ray.init(
            "local",
            num_cpus=core_count(),
            num_gpus=0,  # Workers are told their cards, since Ray could not keep to one `cuda:N`.
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=scratch,
        )


def worker_environments(cards: list[str], most: int) -> list[dict[str, str]]:
    """One for each worker. It sees only its own card, and the user's real home."""
    count = min(core_count(), most, len(cards) * WORKERS_A_GPU or most)
    shown = cards or [""]
    return [
        {"HOME": str(Path.home()), "CUDA_VISIBLE_DEVICES": shown[number % len(shown)]}
        for number in range(count)
    ]


def start_workers(
    make: Callable[[], object], cards: list[str], most: int, *, replaced: bool = False
) -> list[Any]:
    """`worker.call.remote(method, ...)` calls a method of what `make` returned in that worker.

    With `replaced`, one that dies is started afresh.
    """
    actor: Any = ray.remote(num_cpus=1, max_restarts=-1 if replaced else 0)(_Worker)
    return [actor.remote(environment, make) for environment in worker_environments(cards, most)]
