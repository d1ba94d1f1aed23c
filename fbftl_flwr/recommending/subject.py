"""The federation that needs a defence: one of our scenarios, or the user's own app."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fbftl_flwr.app_audit.project import Project
from fbftl_flwr.recommending.candidates import DEFENCE_OFF, NO_ATTACK, UNDEFENDED, Attack, Defence
from fbftl_flwr.scenario.keys import flatten
from fbftl_flwr.scenario.loading import validate
from fbftl_flwr.scenario.schema import Scenario

HOLDOUT = "evaluation.holdout"
MOST_HELD_OUT, FEWEST_HELD_OUT = 1000, 100


@dataclass(frozen=True)
class Subject:
    given: Scenario
    project: Project | None = None

    @property
    def settings(self) -> dict[str, Any]:
        flat = flatten(self.given.model_dump(mode="json", exclude_none=True))
        return {key: value for key, value in flat.items() if not self.project or key != "rounds"}

    def scenario(self, attack: Attack, defence: Defence, more: Mapping[str, Any]) -> Scenario:
        """Raises `InputError` if they cannot go together."""
        flat = {**self.settings, **attack.settings, **DEFENCE_OFF, **defence.settings, **more}
        return self.project.scenario(None, flat) if self.project else validate(flat)

    def samples_to_hold_out(self) -> int:
        """So that the test part has no say in the choice. An app's training data is its own."""
        if self.project:
            return 0
        from fbftl_flwr.assembly.plan import make_plan

        data = make_plan(self.scenario(NO_ATTACK, UNDEFENDED, {})).data
        third = min(MOST_HELD_OUT, len(data.private) // 3)
        return self.given.evaluation.holdout or (third if third >= FEWEST_HELD_OUT else 0)
