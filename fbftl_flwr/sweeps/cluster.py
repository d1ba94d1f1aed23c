"""Running cells on an existing Ray cluster, whose nodes need no shared folder."""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fbftl_flwr.disk import cache
from fbftl_flwr.disk.files import write_bytes
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.engines.local import run_local
from fbftl_flwr.runtime.errors import FbftlError, InputError, brief
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.sweeps.machine import Outcome
from fbftl_flwr.sweeps.status import CellStatus

Files = dict[str, bytes]


class Exchange:
    """An actor beside the driver that lends out its cache, and lets one cell make each entry."""

    def __init__(self, cache_root: str) -> None:
        os.environ["FBFTL_CACHE"] = cache_root
        self._makers: dict[tuple[str, str], int] = {}

    def claim(self, kind: str, key: str, cell: int) -> Arrays | bool:
        """The entry; or True if this cell is to make it, and False while another is."""
        return cache.load(kind, key) or self._makers.setdefault((kind, key), cell) == cell

    def hand_in(self, kind: str, key: str, arrays: Arrays | None) -> None:
        if arrays is not None:
            cache.save(kind, key, arrays)
        self._makers.pop((kind, key), None)

    def release(self, cell: int) -> None:
        self._makers = {entry: maker for entry, maker in self._makers.items() if maker != cell}


def _run_cell(number: int, scenario: dict[str, Any], name: str, exchange: Any) -> Files | str:
    def fetch(kind: str, key: str, compute: Callable[[], Arrays]) -> Arrays:
        while (answer := ray.get(exchange.claim.remote(kind, key, number))) is False:
            time.sleep(0.2)
        if answer is not True:
            return {name: array.copy() for name, array in answer.items()}  # Ray's are read-only.
        arrays = None
        try:
            return (arrays := compute())
        finally:
            ray.get(exchange.hand_in.remote(kind, key, arrays))

    cache.share_through(fetch)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            run_local(Scenario.model_validate(scenario), Path(scratch, name))
            return {path.name: path.read_bytes() for path in Path(scratch, name).glob("[!.]*")}
    except Exception as error:
        return str(error) if isinstance(error, FbftlError) else brief(error)
    finally:
        cache.share_through(None)


def run_on_cluster(pending: Sequence[CellStatus], address: str) -> Iterator[Outcome]:
    connected = ray.is_initialized()
    try:
        if not connected:
            ray.init(
                address, logging_level=logging.ERROR, log_to_driver=False, configure_logging=False
            )
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(f"--ray-address: no Ray cluster at {address}: {brief(error)}") from error
    try:
        yield from _distribute(pending)
    finally:
        if not connected:
            ray.shutdown()


def _distribute(pending: Sequence[CellStatus]) -> Iterator[Outcome]:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor: Any = ray.remote(Exchange)
    exchange = actor.options(num_cpus=0, scheduling_strategy=here).remote(str(cache.root()))
    gpus = 1 if ray.cluster_resources().get("GPU") else 0  # type: ignore[no-untyped-call]
    if not gpus and any(item.cell.scenario.device.startswith("cuda") for item in pending):
        raise InputError("device: a GPU was asked for, but the Ray cluster has none")
    task: Any = ray.remote(_run_cell)
    running = {}
    for number, item in enumerate(pending):
        scenario = item.cell.scenario
        if scenario.device.startswith("cuda"):  # Ray shows a task only the card that it chose.
            scenario = scenario.model_copy(update={"device": "cuda"})
        options = {"num_gpus": gpus * (scenario.device != "cpu"), "scheduling_strategy": "SPREAD"}
        arguments = (number, scenario.model_dump(mode="json"), item.folder.path.name, exchange)
        running[task.options(max_retries=0, **options).remote(*arguments)] = number
    while running:
        (done,), _ = ray.wait(list(running))
        item = pending[number := running.pop(done)]
        exchange.release.remote(number)
        try:
            answer = ray.get(done)
        except RayError as error:
            answer = brief(error)
        if not isinstance(answer, str):
            _keep(item, answer)
        yield item, answer if isinstance(answer, str) else None


def _keep(item: CellStatus, files: Files) -> None:
    """The result comes last, since it marks the cell as finished."""
    with item.folder.writing():
        item.folder.path.mkdir(parents=True, exist_ok=True)
        for name in sorted(
            files, key=lambda name: (name != "scenario.json", name == "result.json")
        ):
            write_bytes(item.folder.path / Path(name).name, files[name])
