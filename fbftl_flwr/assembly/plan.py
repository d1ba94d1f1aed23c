"""Everything about a scenario that can be checked before any training."""

from collections.abc import Callable
from dataclasses import dataclass

from fbftl_flwr.assembly.data import FederationData, Loader, federation_data, load_source
from fbftl_flwr.assembly.heads import assign_groups, check_heads
from fbftl_flwr.assembly.methods import Methods
from fbftl_flwr.assembly.modality import unfit_for
from fbftl_flwr.assembly.model import model_spec, trains_head_only
from fbftl_flwr.assembly.pretraining import Pretrainer
from fbftl_flwr.attacks import Backdoor, PerRoundAttack
from fbftl_flwr.data.sources import load_dataset
from fbftl_flwr.disk.code_digest import forget_edited_modules
from fbftl_flwr.methods.description import needs_of
from fbftl_flwr.methods.stages import CHOSEN
from fbftl_flwr.models.build import build_model
from fbftl_flwr.models.external import expected_inputs
from fbftl_flwr.models.perceptual import pretrained_lpips
from fbftl_flwr.models.transfer import BACKBONE_PREFIX, TransferModel
from fbftl_flwr.runtime.compute import pick_device
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.rules import too_few_clients, unmet_needs
from fbftl_flwr.scenario.schema import App, Scenario


@dataclass(frozen=True, eq=False)
class Plan:
    scenario: Scenario
    methods: Methods
    data: FederationData
    backdoor: Backdoor | None
    pretrainer: Pretrainer
    groups: tuple[int, ...] = ()  # Each client's, if heads vote.


def make_plan(
    scenario: Scenario,
    load: Loader = load_dataset,
    build: Callable[..., TransferModel] = build_model,
) -> Plan:
    if scenario.app != App():
        raise InputError("app: these settings are for a Flower app; run `fbftl audit APP_FOLDER`")
    forget_edited_modules()
    device, methods = pick_device(scenario.device), Methods(scenario)
    # A user's own classes are known only now.
    problems = [*too_few_clients(scenario, methods.aggregator)]
    for stage in CHOSEN:
        for method in methods.all_of(stage):
            problems += unmet_needs(scenario, stage, needs_of(method))
    problems += unfit_for(expected_inputs(model_spec(scenario)).modality, methods)
    if problems:
        raise InputError("\n".join(problems))
    groups = assign_groups(methods)
    data = federation_data(scenario, load_source(scenario, load), load)
    if backdoor := methods.backdoor(data.classes):
        _check_backdoor(backdoor, data)
        if not scenario.rounds and isinstance(backdoor.attack, PerRoundAttack):
            raise InputError(
                "rounds: this attack learns its trigger during the rounds; 0 is too few"
            )
    if check := getattr(methods.pretraining, "check", None):
        check(data.name, len(data.classes))
    if methods.measures_lpips:
        pretrained_lpips(device)
    shape, classes = data.test.shape, len(data.classes)
    initial = build(model_spec(scenario), shape, classes, scenario.pretrain_seed).to(device)
    _check_trainable(scenario, initial)
    check_heads(methods, initial)
    if backdoor:
        backdoor.check(initial, shape)
    pretrainer = Pretrainer(methods, data, initial)
    pretrainer.check()
    return Plan(scenario, methods, data, backdoor, pretrainer, groups)


def _check_trainable(scenario: Scenario, model: TransferModel) -> None:
    free = {name for name, _ in model.named_parameters()} - model.fixed
    in_head = any(not name.startswith(BACKBONE_PREFIX) for name in free)
    if not free and (scenario.rounds or not model.trained_head):
        raise InputError("model.name: every parameter has requires_grad=False, so none can train")
    if scenario.rounds and not in_head and trains_head_only(scenario, model):
        raise InputError("model.frozen: this model has no head that can train alone; set it false")


def _check_backdoor(backdoor: Backdoor, data: FederationData) -> None:
    if not len(backdoor.victims(data.test)):
        raise InputError("attack.source: no test image is of a class to attack")
    if backdoor.needs_target_images and backdoor.target not in data.public.labels:
        name = data.classes[backdoor.target]
        raise InputError(
            f"attack.target: the attack needs public {data.public.modality.name} of "
            f"{name!r}; there are none"
        )
