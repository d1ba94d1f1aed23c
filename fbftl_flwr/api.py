"""Running audits from Python. Nothing here changes logging or any global random state."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fbftl_flwr.engines.choice import Engine, check_engine
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.loading import Source, load_scenario
from fbftl_flwr.scenario.resuming import check_folder, stored_scenario
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.store.result import Result
from fbftl_flwr.store.run_folder import OnRound, RunFolder, fresh_path

if TYPE_CHECKING:
    from pandas import DataFrame
    from torch import Tensor, nn

    from fbftl_flwr.report.requirements import Check


Folder = str | os.PathLike[str]
Settings = Mapping[str, Any]


def prepare(
    scenario: Source | Scenario, overrides: Settings | None, out: Folder | None, *, resume: bool
) -> tuple[Scenario, RunFolder]:
    """The quick checks. A resumed run that names no scenario takes its stored one."""
    if resume and out is None:
        raise InputError("--resume: name the run's folder with --out")
    folder = RunFolder(fresh_path() if out is None else Path(out))
    if resume and scenario is None:
        scenario = stored_scenario(folder)
        if scenario is None and not overrides:
            raise InputError(f"--resume: there is no run in {folder.path}")
    loaded = load_scenario(scenario, overrides)
    check_folder(folder, loaded, resume=resume)
    return loaded, folder


def run(
    scenario: Source | Scenario = None,
    overrides: Settings | None = None,
    *,
    out: Folder | None = None,
    engine: Engine = "local",
    resume: bool = False,
    on_round: OnRound | None = None,
) -> Result:
    """Run a scenario: a file, an experiment's name, a `Scenario`, or the default audit.

    `overrides` has the keys of `--set`. Files go to `out`, by default a new folder under `runs`.
    `on_round` is called with each new line of `rounds.jsonl`; what it raises stops the run.
    Raises `InputError` before any training, and `RunError` after.
    """
    check_engine(engine)
    loaded, folder = prepare(scenario, overrides, out, resume=resume)
    if engine == "ray" and not folder.result_file.is_file():
        from fbftl_flwr.engines.ray_launcher import run_on_ray

        return run_on_ray(loaded, folder.path, resume=resume, on_round=on_round)
    from fbftl_flwr.engines.local import run_local

    return run_local(loaded, folder.path, resume=resume, on_round=on_round)


def run_sweep(
    grid: Source | Settings,
    overrides: Settings | None = None,
    *,
    out: Folder,
    only: Settings | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
) -> "DataFrame":
    """Run a sweep file, or a dict shaped like one. Returns a row for each cell.

    A failed cell's row has only its labels and an `error`. With `only`, the cells that it leaves
    out have rows if they were run earlier.
    """
    import pandas as pd

    from fbftl_flwr.report.records import sweep_records
    from fbftl_flwr.sweeps.grid import select
    from fbftl_flwr.sweeps.runner import run_cells

    cells, whole = select(grid, overrides, only)
    run_cells(cells, whole, Path(out), workers=workers, ray_address=ray_address)
    return pd.DataFrame(sweep_records(Path(out).expanduser()))


def load_result(folder: Folder) -> Result:
    return RunFolder(Path(folder)).read_result()


def check(folder: Folder, *requirements: str) -> "list[Check]":
    """Test a finished run as `--require` does. Each check has `passed` and a `reason`."""
    from fbftl_flwr.report.requirements import Requirement
    from fbftl_flwr.report.runs import Run

    finished = Run.read(Path(folder))
    return [Requirement.parse(text).check(finished) for text in requirements]


def load_model(folder: Folder) -> "nn.Module":
    """A run's final model, on the CPU, behind its defence at inference if it had one.

    Behind vetoes it has one more logit, last, for "no answer".
    If its `model.name` or `defense.inference` is an import path, that is imported.
    """
    from fbftl_flwr.assembly.stored_model import StoredModel

    return StoredModel.read(Path(folder)).deployed()


def load_weights(folder: Folder) -> "dict[str, Tensor]":
    """A run's final weights under your network's own names, for its `load_state_dict`.

    They hold no defence at inference. A head that the run added is called `head.N`.
    """
    from fbftl_flwr.assembly.stored_model import StoredModel

    return StoredModel.read(Path(folder)).own_state()


def export_model(folder: Folder, to: Folder | None = None) -> Path:
    """Write a run's final model for `torch.export.load`; or, by the suffix of `to`, as ONNX or
    as `.safetensors` weights for your own class. With adapters, a `to` with no suffix is a folder
    for `peft`, and that is the default."""
    from fbftl_flwr.assembly.stored_model import StoredModel
    from fbftl_flwr.models.export import WEIGHTS, export, export_weights, is_our_export

    result = load_result(folder)
    has_adapters = bool(result.scenario["model"].get("lora_rank"))
    target = Path(
        Path(folder, "adapter" if has_adapters else "model.pt2") if to is None else to
    ).expanduser()
    if target.exists() and (to is not None or not is_our_export(target)):
        raise InputError(f"--to: {target} exists; choose another name")
    if has_adapters and not target.suffix:
        StoredModel.read(Path(folder)).export_adapter(result.classes, target)
    elif target.suffix.lower() == WEIGHTS:
        export_weights(load_weights(folder), target)
    else:
        refuses = bool(result.certificate and result.certificate.patch)
        names = result.classes + ["no answer"] * refuses
        export(load_model(folder), result.image_shape, names, target)
    return target
