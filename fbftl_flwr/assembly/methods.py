"""A scenario's attack and defences."""

from collections.abc import Sequence

import numpy as np
import torch

from fbftl_flwr import attacks
from fbftl_flwr.aggregators import Aggregator, FLTrust, Updates
from fbftl_flwr.assembly.data import class_index
from fbftl_flwr.assembly.screening import Screening
from fbftl_flwr.defenses import ConfidenceFilter, Detector, SampleFilter
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.methods import plugins
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.aggregation import builtin_aggregator
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.training.learner import Learner

# Clients claim their own counts, so the server's matching effort needs a bound.
MAX_ROOT_EXAMPLES = 100_000


def build_backdoor(
    scenario: Scenario, classes: Sequence[str], detector: Detector | None = None
) -> attacks.Backdoor | None:
    attack = scenario.attack
    if attack.name == "none":
        return None
    target = class_index(classes, attack.target, "attack.target")
    source = None if attack.source is None else class_index(classes, attack.source, "attack.source")
    if source == target:
        raise InputError("attack.source: it must differ from attack.target")
    return attacks.Backdoor(_build_attack(scenario, detector), target, source, attack.poison_rate)


def _build_attack(scenario: Scenario, detector: Detector | None) -> attacks.Attack:
    attack = scenario.attack
    if attack.adaptive:
        adaptive = attacks.Adaptive(attack.tau, attack.adaptive_steps, attack.restarts)
        return adaptive if detector is None else adaptive.knowing(detector, erases=scenario.erases)
    builtin: dict[str, attacks.Attack] = {
        "fb-ftl": attacks.FbFtl(
            tau=attack.tau,
            steps=attack.steps,
            step_size=attack.step_size,
            matching=attack.matching,
            variant=attack.variant,
            lpips_weight=attack.lpips_weight,
            placement=attack.placement,
            corner_size=attack.size or attacks.FbFtl.corner_size,
        ),
        "square": attacks.Square(attack.size or attacks.Square.size),
        "pattern": attacks.Pattern(),
        "watermark": attacks.Watermark(),
        "cross": attacks.Cross(),
        "a3fl": attacks.A3fl(attack.passes, attack.images),
        "dba": attacks.Dba(),
    }
    return builtin.get(attack.name) or plugins.create(
        attack.name, attack.options, "attack.name", "apply"
    )


def build_tampering(scenario: Scenario) -> attacks.Tampering:
    return attacks.Tampering(scenario.attack.scale, scenario.attack.neurotoxin)


def build_filter(scenario: Scenario, screening: Screening) -> SampleFilter | None:
    defense = scenario.defense
    if defense.filter == "confidence":
        return ConfidenceFilter(defense.confidence)
    if defense.filter == "calibrated":
        if screening.sample_filter is None:
            raise InputError("defense.filter: the server sent no calibration")
        return screening.sample_filter
    return own_filter(scenario)


def own_filter(scenario: Scenario) -> SampleFilter | None:
    defense = scenario.defense
    if not plugins.is_import_path(defense.filter):
        return None
    own: SampleFilter = plugins.create(
        defense.filter, defense.filter_options, "defense.filter", "keep"
    )
    return own


def own_aggregator(scenario: Scenario) -> Aggregator:
    defense = scenario.defense
    own: Aggregator = plugins.create(
        defense.aggregator, defense.aggregator_options, "defense.aggregator", "aggregate"
    )
    return own


def build_aggregator(scenario: Scenario, learner: Learner) -> Aggregator:
    defense = scenario.defense
    if plugins.is_import_path(defense.aggregator):
        return own_aggregator(scenario)
    if defense.aggregator != "fltrust":
        return builtin_aggregator(scenario)

    def train_on_root(arrays: Arrays, updates: Updates) -> Arrays:
        """Repeats the root set until it gives as many steps as the median client takes."""
        root = learner.examples(learner.reference.public[: defense.root_images])
        count = int(np.clip(np.median(updates.counts), 1, MAX_ROOT_EXAMPLES))
        repeated = root.select(torch.arange(count) % len(root))
        return learner.train(arrays, repeated, updates.rng)

    return FLTrust(train_on_root)
