"""The federation that needs a defence: one of our scenarios, or the user's own app."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fbftl_flwr.app_audit.project import Project
from fbftl_flwr.assembly.methods import Methods
from fbftl_flwr.assembly.modality import unfit_for
from fbftl_flwr.assembly.model import model_spec
from fbftl_flwr.assembly.plan import make_plan
from fbftl_flwr.images.modality import Modality
from fbftl_flwr.methods.stages import ATTACK
from fbftl_flwr.models.external import expected_inputs
from fbftl_flwr.recommending.candidates import DEFENCE_OFF, NO_ATTACK, Attack, Defence
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.keys import FIELDS, flatten
from fbftl_flwr.scenario.loading import validate
from fbftl_flwr.scenario.schema import Scenario

# It may not suit the model's inputs, and is then no mistake of the user's.
DEFAULT_ATTACK = Attack.of({ATTACK.key: FIELDS[ATTACK.key].default})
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

    @property
    def attack(self) -> Attack:
        return Attack.of(self.settings)

    @property
    def defence(self) -> Defence:
        return Defence.of(self.settings)

    def scenario(self, attack: Attack, defence: Defence, more: Mapping[str, Any]) -> Scenario:
        """Raises `InputError` if they cannot go together."""
        flat = {**self.settings, **attack.settings, **DEFENCE_OFF, **defence.settings, **more}
        if self.project:
            return self.project.scenario(None, flat)
        scenario = validate(flat)
        if problems := list(unfit_for(self._modality, Methods(scenario))):
            raise InputError("\n".join(problems))
        return scenario

    @cached_property
    def _modality(self) -> Modality:
        return expected_inputs(model_spec(self.given)).modality

    def samples_to_hold_out(self) -> int:
        """So that the test part has no say in the choice. An app's training data is its own."""
        if self.project:
            return 0
        # A mistake in the user's own attack or defence shows here, before anything runs.
        attack = NO_ATTACK if self.attack == DEFAULT_ATTACK else self.attack
        data = make_plan(self.scenario(attack, self.defence, {HOLDOUT: 0})).data
        third = min(MOST_HELD_OUT, len(data.private) // 3)
        return self.given.evaluation.holdout or (third if third >= FEWEST_HELD_OUT else 0)
