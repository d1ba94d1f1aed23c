"""Everything about a scenario that can be checked before any training."""

from dataclasses import dataclass

from fbftl_flwr.aggregators.base import minimum_updates
from fbftl_flwr.assembly.data import FederationData, Loader, federation_data, load_source
from fbftl_flwr.assembly.methods import build_backdoor, own_aggregator, own_filter
from fbftl_flwr.assembly.model import model_spec
from fbftl_flwr.assembly.pretraining import Blur, Defence, Hardening, Pretrainer
from fbftl_flwr.attacks import Backdoor
from fbftl_flwr.data.sources import load_dataset
from fbftl_flwr.defenses import kdk
from fbftl_flwr.disk.code_digest import forget_edited_modules
from fbftl_flwr.methods.plugins import is_import_path
from fbftl_flwr.models.build import build_model
from fbftl_flwr.models.perceptual import pretrained_lpips
from fbftl_flwr.runtime.compute import pick_device
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.schema import Scenario


@dataclass(frozen=True, eq=False)
class Plan:
    scenario: Scenario
    data: FederationData
    backdoor: Backdoor | None
    pretrainer: Pretrainer


def make_plan(scenario: Scenario, load: Loader = load_dataset) -> Plan:
    forget_edited_modules()
    device = pick_device(scenario.device)
    own_filter(scenario)
    if is_import_path(scenario.defense.aggregator):
        needed = minimum_updates(own_aggregator(scenario))
        if needed > scenario.clients.sampled:
            raise InputError(f"defense.aggregator: it needs {needed} clients a round")
    data = federation_data(scenario, load_source(scenario, load), load)
    backdoor = build_backdoor(scenario, data.classes)
    if backdoor is not None:
        if not len(backdoor.victims(data.test)):
            raise InputError("attack.source: no test image is of a class to attack")
        if scenario.attack.name == "fb-ftl" and backdoor.target not in data.public.labels:
            name = data.classes[backdoor.target]
            raise InputError(
                f"attack.target: fb-ftl needs public images of {name!r}; there are none"
            )
    if scenario.uses_lpips:
        pretrained_lpips(device)
    shape, classes = data.test.shape, len(data.classes)
    initial = build_model(model_spec(scenario), shape, classes, scenario.pretrain_seed).to(device)
    return Plan(
        scenario, data, backdoor, Pretrainer(scenario, data, initial, _defence(scenario, data))
    )


def _defence(scenario: Scenario, data: FederationData) -> Defence:
    defense, classes = scenario.defense, len(data.classes)
    if defense.pretraining == "robust":
        return Hardening(defense.robust_epochs or scenario.pretrain.epochs)
    if defense.pretraining != "kdk":
        return None
    k, epsilon = kdk.default_parameters(data.name, classes)
    k, epsilon = defense.kdk_k or k, defense.kdk_epsilon or epsilon
    if k > classes:
        raise InputError(f"defense.kdk_k: {k} is more than the {classes} classes")
    if epsilon >= (k - 1) / k:
        raise InputError(f"defense.kdk_epsilon: at {epsilon} the true class would not lead")
    return Blur(k, epsilon)
