"""Whether a scenario may run in a folder."""

from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.keys import first_difference, flatten
from fbftl_flwr.scenario.loading import validate
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.scenario.unread import settings_of
from fbftl_flwr.store.run_folder import RunFolder


def stored_scenario(folder: RunFolder) -> Scenario | None:
    stored = folder.stored_scenario()
    return None if stored is None else validate(flatten(stored), check_paths=False)


def check_folder(folder: RunFolder, scenario: Scenario, *, resume: bool) -> None:
    folder.require_usable(resume=resume)
    if (stored := stored_scenario(folder)) is None:
        return
    before, now = settings_of(stored), settings_of(scenario)
    if key := first_difference(before, now):
        raise InputError(
            f"--resume: the run in {folder.path} has {key}={before.get(key)}, not {now.get(key)}"
        )
