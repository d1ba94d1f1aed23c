"""Running cells on this machine's cores or GPUs."""

import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

import psutil

from fbftl_flwr.engines.cards import cards_for
from fbftl_flwr.engines.children import Child
from fbftl_flwr.runtime.cores import core_count
from fbftl_flwr.runtime.errors import FbftlError
from fbftl_flwr.sweeps.status import CellStatus

# Above the peak of the papers' largest experiment.
BYTES_A_WORKER = 4 * 2**30

Outcome = tuple[CellStatus, str | None]


def run_here(pending: Sequence[CellStatus], workers: int | None) -> Iterator[Outcome]:
    """Yield each cell as it ends, with its error if it failed. A dead worker is replaced."""
    environments = cell_environments(pending, workers)
    idle = queue.SimpleQueue[int]()
    children: dict[int, Child] = {}
    for slot in range(len(environments)):
        idle.put(slot)

    def attempt(item: CellStatus) -> Outcome:
        slot = idle.get()
        try:
            if slot not in children:
                children[slot] = Child("fbftl_flwr.sweeps.worker", environments[slot])
            job = {
                "scenario": item.cell.scenario.model_dump(mode="json"),
                "out": str(item.folder.path),
            }
            children[slot].do(job, label=item.cell.title)
        except FbftlError as error:
            if not children[slot].alive:
                children.pop(slot).close()
            return item, str(error)
        finally:
            idle.put(slot)
        return item, None

    pool = ThreadPoolExecutor(len(environments))
    try:
        for future in as_completed([pool.submit(attempt, item) for item in pending]):
            yield future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for child in list(children.values()):
            child.close()


def cell_environments(pending: Sequence[CellStatus], workers: int | None) -> list[dict[str, str]]:
    # Workers share cores, so a thread that waits must sleep rather than spin.
    common = {"OMP_WAIT_POLICY": "PASSIVE"}
    devices = {item.cell.scenario.device for item in pending if item.on_gpu}
    if not devices:
        fitting = max(1, psutil.virtual_memory().available // BYTES_A_WORKER)
        count = min(len(pending), workers or min(core_count(), fitting))
        # OpenBLAS's threads always spin, which makes a rule's small products ten times slower.
        return [common | {"OPENBLAS_NUM_THREADS": str(max(1, core_count() // count))}] * count
    if named := {device for device in devices if ":" in device}:
        # These workers must see every card under its own number.
        return [common] * min(len(pending), workers or len(named))
    gpus = cards_for("cuda")
    slots = range(min(len(pending), workers or len(gpus)))
    return [common | {"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} for slot in slots]
