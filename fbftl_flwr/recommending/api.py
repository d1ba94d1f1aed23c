"""`recommend`, and the checks that need neither PyTorch nor the user's code."""

import math
import os
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from fbftl_flwr.app_audit.api import app_run_folder
from fbftl_flwr.app_audit.project import Project
from fbftl_flwr.methods.stages import ATTACK, DEFENCES, UPDATE_ATTACK
from fbftl_flwr.recommending.candidates import check_names
from fbftl_flwr.report.ranking import AFFORDABLE_COST
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.loading import Source, load_scenario
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.store.recommendation import Recommendation
from fbftl_flwr.store.run_folder import fresh_path, is_occupied


def recommend(
    source: Source | Scenario = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    app_scenario: Source | Scenario = None,
    out: str | os.PathLike[str] | None = None,
    budget: float | None = None,
    max_accuracy_loss: float = AFFORDABLE_COST,
    attacks: Collection[str] = (),
    defences: Collection[str] = (),
    workers: int | None = None,
) -> Recommendation:
    """Find the defence with the least worst case for a scenario, or for a Flower app's folder.

    `budget` is in seconds. `attacks` and `defences` limit the search to those methods, besides the
    scenario's own. `app_scenario` is the scenario in which an app is audited.
    """
    started = time.monotonic()
    if budget is not None and not 0 < budget < math.inf:
        raise InputError("--budget: it must be above 0")
    if not 0 <= max_accuracy_loss <= 1:
        raise InputError("--max-accuracy-loss: expected a share from 0 to 1")
    check_names("--attacks", attacks, (ATTACK, UPDATE_ATTACK))
    check_names("--defences", defences, DEFENCES)
    project = None
    if is_app(source):
        project = Project.read(Path(str(source)))
        given = project.scenario(app_scenario, overrides or {})
        path = app_run_folder(project, out)
    elif app_scenario is not None:
        raise InputError(f"{source} is not an app's folder, so it takes no scenario beside it")
    else:
        given = load_scenario(source, overrides)
        path = Path(fresh_path() if out is None else out).expanduser().absolute()
        if is_occupied(path):
            raise InputError(f"--out: {path} is not empty; choose another folder")
    if not given.rounds or not given.clients.attackers:
        raise InputError("rounds, clients.attackers: a defence can be chosen only if neither is 0")
    from fbftl_flwr.recommending.recommender import Recommender, Request
    from fbftl_flwr.recommending.subject import Subject

    request = Request(started, budget, max_accuracy_loss, attacks, defences, workers)
    return Recommender(Subject(given, project), request, path).run()


def is_app(source: Source | Scenario) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).expanduser().is_dir()
