"""`audit`, and the checks that need neither PyTorch nor the app's code."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fbftl_flwr.app_audit.project import Project
from fbftl_flwr.engines.choice import Engine, check_engine
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.loading import Source
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.store.result import Result
from fbftl_flwr.store.run_folder import OnRound, RunFolder, fresh_path, is_occupied

Folder = str | os.PathLike[str]


def audit(
    app_folder: Folder,
    scenario: Source | Scenario = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: Folder | None = None,
    engine: Engine = "local",
    on_round: OnRound | None = None,
) -> Result:
    """Run the Flower app in `app_folder` twice: with no attackers, and with some nodes hostile.

    `scenario`, `overrides` and `out` are as for `run`. While the app runs, this process's working
    folder, standard streams and global random state are the app's; they are put back afterwards.
    Rounds are scored, and given to `on_round`, once both runs have ended.
    """
    check_engine(engine)
    project = Project.read(Path(app_folder))
    loaded = project.scenario(scenario, overrides or {})
    folder = RunFolder(app_run_folder(project, out), on_round)
    if engine == "ray":
        from fbftl_flwr.engines.ray_launcher import in_ray_process

        job = {"app": str(project.folder), "scenario": loaded.model_dump(mode="json")}
        in_ray_process("fbftl_flwr.app_audit.on_ray", job | {"out": str(folder.path)}, folder)
        return folder.read_result()
    from fbftl_flwr.app_audit.app_audit import AppAudit

    return AppAudit(project, loaded, folder).run()


def app_run_folder(project: Project, out: Folder | None) -> Path:
    path = Path(default_out(project.folder) if out is None else out).expanduser().absolute()
    if path.resolve().is_relative_to(project.folder):
        raise InputError("--out: it will hold a poisoned model, so choose a folder outside the app")
    if is_occupied(path):
        raise InputError(f"--out: {path} is not empty; choose another folder")
    return path


def default_out(app_folder: Folder) -> Path:
    """A new folder under `runs`, which goes beside the app if it would otherwise be inside it."""
    app, path = Path(app_folder).expanduser().resolve(), fresh_path()
    return app.parent / "runs" / path.name if path.resolve().is_relative_to(app) else path
