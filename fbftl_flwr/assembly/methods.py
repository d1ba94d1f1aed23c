"""A scenario's attack and defences, one for each stage."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os.path import isfile
from typing import Any, cast

from fbftl_flwr.aggregators import Preaggregated
from fbftl_flwr.aggregators.base import Aggregator, ToldAttackers
from fbftl_flwr.assembly.data import class_index
from fbftl_flwr.attacks import Attack, Backdoor, LabelAttack, Mislabelling, Tampering, TextAttack
from fbftl_flwr.attacks.updates import UpdateAttack
from fbftl_flwr.defenses.base import (
    InferenceDefence,
    LearnedFilter,
    PretrainingDefence,
    SampleFilter,
)
from fbftl_flwr.disk import cache
from fbftl_flwr.methods import stages
from fbftl_flwr.methods.plugins import plug_in_digest
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.keys import flatten
from fbftl_flwr.scenario.methods import Choice, chosen, create_all
from fbftl_flwr.scenario.schema import Scenario


@dataclass(frozen=True, eq=False)
class Methods:
    """Each is made when it is first used, so a client needs no file that only the server reads."""

    scenario: Scenario

    @cached_property
    def _made(self) -> dict[stages.Stage, list[Any]]:
        return {}

    def all_of(self, stage: stages.Stage) -> list[Any]:
        if stage not in self._made:
            self._made[stage] = create_all(self.scenario, stage)
        return self._made[stage]

    def of(self, stage: stages.Stage) -> Any:
        """None if the stage is off."""
        return next(iter(self.all_of(stage)), None)

    @property
    def attack(self) -> Attack | TextAttack | LabelAttack | None:
        return cast("Attack | TextAttack | LabelAttack | None", self.of(stages.ATTACK))

    @property
    def tampering(self) -> Tampering | None:
        return cast("Tampering | None", self.of(stages.TAMPERING))

    @property
    def update_attack(self) -> UpdateAttack | None:
        return cast("UpdateAttack | None", self.of(stages.UPDATE_ATTACK))

    @property
    def pretraining(self) -> PretrainingDefence | None:
        return cast("PretrainingDefence | None", self.of(stages.PRETRAINING))

    @property
    def filter(self) -> SampleFilter | LearnedFilter | None:
        return cast("SampleFilter | LearnedFilter | None", self.of(stages.FILTER))

    @cached_property
    def aggregator(self) -> Aggregator:
        rule: Aggregator = self.of(stages.AGGREGATOR)
        steps = self.all_of(stages.PREAGGREGATION)
        return Preaggregated(steps, rule) if steps else rule

    @property
    def inference(self) -> InferenceDefence | None:
        return cast("InferenceDefence | None", self.of(stages.INFERENCE))

    @property
    def told_attackers(self) -> int | None:
        """The number of attackers that the rule or a step before it is told, if any is."""
        methods = (self.of(stages.AGGREGATOR), *self.all_of(stages.PREAGGREGATION))
        return next((own.attackers for own in methods if isinstance(own, ToldAttackers)), None)

    @property
    def measures_lpips(self) -> bool:
        wanted = self.scenario.evaluation.lpips or getattr(self.attack, "uses_lpips", False)
        return wanted and isinstance(self.attack, Attack)

    def backdoor(self, classes: Sequence[str]) -> Backdoor | None:
        return poisoning if isinstance(poisoning := self.poisoning(classes), Backdoor) else None

    def poisoning(self, classes: Sequence[str]) -> Backdoor | Mislabelling | None:
        if self.attack is None:
            return None
        goal = self.scenario.attack
        target = class_index(classes, goal.target, "attack.target")
        source = None if goal.source is None else class_index(classes, goal.source, "attack.source")
        if source == target:
            raise InputError("attack.source: it must differ from attack.target")
        if isinstance(self.attack, Attack | TextAttack):
            return Backdoor(self.attack, target, source, goal.poison_rate)
        return Mislabelling(self.attack, target, source, goal.poison_rate)

    def digest(self, stage: stages.Stage) -> str | None:
        """Of the stage's code, its settings and the files that they name; None if unreadable."""
        if not (choices := self._chosen(stage)):
            return ""
        given = [(own.path.rpartition(":")[2], own.arguments(self.scenario)) for own in choices]
        return cache.key_of(self.code_digest(stage), given)

    def code_digest(self, stage: stages.Stage) -> str | None:
        if not (choices := self._chosen(stage)):
            return ""
        files = [file for own in choices for file in _named_files(own.arguments(self.scenario))]
        return cache.key_of(*(plug_in_digest(own.path, stage.key) for own in choices), files)

    def has_own_class(self, *among: stages.Stage) -> bool:
        return any(own.entry is None for stage in among for own in self._chosen(stage))

    def _chosen(self, stage: stages.Stage) -> list[Choice]:
        return chosen(self._settings, stage)

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return flatten(self.scenario.model_dump())


def _named_files(options: Mapping[str, Any]) -> Iterator[str]:
    """The content of files that a plug-in's options name, such as a trigger's picture."""
    for value in flatten(options).values():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str) and isfile(item):
                with open(item, "rb") as stream:
                    yield hashlib.file_digest(stream, "sha256").hexdigest()
