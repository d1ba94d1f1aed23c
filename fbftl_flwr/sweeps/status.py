"""Checking every cell against its data and model, and seeing what is already there."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache as memoised
from functools import lru_cache
from pathlib import Path

from fbftl_flwr.assembly.origin import origin_of
from fbftl_flwr.assembly.plan import Plan, make_plan
from fbftl_flwr.data.sources import load_dataset
from fbftl_flwr.disk import cache
from fbftl_flwr.models.build import build_model
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.runtime.progress import track
from fbftl_flwr.store.origin import Origin, what_changed
from fbftl_flwr.store.run_folder import RunFolder
from fbftl_flwr.store.sweep_folder import CELLS
from fbftl_flwr.sweeps.grid import Cell, in_cell


@dataclass(frozen=True)
class CellStatus:
    cell: Cell
    folder: RunFolder
    on_gpu: bool = False
    pretraining: str | None = None  # The cache key of its pre-trained model, if it needs one.
    origin: Origin = field(default_factory=dict)
    outdated: str | None = None  # Why what its folder holds cannot be used.

    @property
    def finished(self) -> bool:
        return self.folder.result_file.is_file() and not self.outdated

    @property
    def status(self) -> str:
        if self.finished:
            return "finished"
        progress = "begun" if self.folder.checkpoint_file.is_file() else "to run"
        if self.outdated:
            progress = f"to run again, as {self.outdated}"
        if self.pretraining is None:
            return progress
        cached = cache.entry("pretrained", self.pretraining).is_file()
        return (
            f"{progress}; pre-trained model {self.pretraining[:8]} {'' if cached else 'not '}cached"
        )


def check_cells(
    cells: Sequence[Cell], out: Path, *, optional: bool = False, elsewhere: bool = False
) -> list[CellStatus]:
    """With `optional`, cells that never began are left out, and one that cannot run is no error.

    With `elsewhere`, other machines will run them, so this one need not have their device.
    """
    existing = {path.name[-12:]: path for path in (out / CELLS).glob("*")}
    load, build = memoised(load_dataset), lru_cache(maxsize=4)(build_model)
    statuses = []
    for cell in track(cells, len(cells), "Checking the cells"):
        if optional and cell.key not in existing:
            continue
        folder = RunFolder(existing.get(cell.key, out / CELLS / cell.folder_name))
        try:
            here = {"device": "cpu"} if elsewhere else {}
            plan = make_plan(cell.scenario.model_copy(update=here), load, build)
        except InputError as error:
            if not optional:
                raise in_cell(cell, error) from error
            statuses.append(CellStatus(cell, folder, outdated=f"it cannot be checked ({error})"))
            continue
        on_gpu = plan.pretrainer.initial.device.type == "cuda"
        origin, stored = origin_of(plan), folder.stored_origin()
        outdated = None if stored is None else what_changed(stored, origin)
        statuses.append(CellStatus(cell, folder, on_gpu, _pretraining_key(plan), origin, outdated))
    return statuses


def _pretraining_key(plan: Plan) -> str | None:
    return (
        plan.pretrainer.key()
        if plan.scenario.pretrain.epochs and not plan.pretrainer.initial.trained_head
        else None
    )
