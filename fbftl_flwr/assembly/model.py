"""A scenario's model, and the way that it is trained."""

from collections.abc import Sequence
from dataclasses import replace

from fbftl_flwr.disk import cache
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.methods.plugins import is_import_path, plug_in_digest
from fbftl_flwr.models.build import build_model
from fbftl_flwr.models.spec import Lora, ModelSpec
from fbftl_flwr.models.transfer import BACKBONE_PREFIX, TransferModel, load_arrays
from fbftl_flwr.runtime.compute import pick_device
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.training.learner import Learner, LocalSettings
from fbftl_flwr.training.reference import Reference

FROZEN_CORAL = {"images": 0.01, "texts": 0.0}


def model_spec(scenario: Scenario) -> ModelSpec:
    model = scenario.model
    lora = None
    if model.lora_rank:
        lora = Lora(
            model.lora_rank, model.lora_scale * model.lora_rank, model.lora_factors == "both"
        )
    return ModelSpec(
        model.name,
        model.head_layers,
        model.resolved_weights,
        model.input_size,
        model.mean,
        model.std,
        lora=lora,
    )


def model_identity(scenario: Scenario) -> str | None:
    """What a model's arrays do not show: the code that builds a user's own, and its adapters'
    scale. None if that code cannot be read."""
    name, lora = scenario.model.name, model_spec(scenario).lora
    identity = plug_in_digest(name, "model.name") if is_import_path(name) else name
    return cache.key_of(identity, lora) if lora else identity


def restore_model(
    scenario: Scenario,
    image_shape: Sequence[int],
    classes: int,
    arrays: Arrays,
    *,
    format_1: bool = False,
) -> TransferModel:
    """The scenario's architecture with the given weights; none are downloaded."""
    model = build_model(
        replace(model_spec(scenario), weights="none", format_1=format_1), image_shape, classes
    )
    load_arrays(model, arrays)
    return model


def trains_head_only(scenario: Scenario, model: TransferModel) -> bool:
    """Unless the scenario says, a model that freezes some of its own parameters trains the rest."""
    if model.has_adapters:
        return False
    if scenario.model.frozen is not None:
        return scenario.model.frozen
    if not list(model.head.parameters()):
        return False
    backbone = {name for name, _ in model.named_parameters() if name.startswith(BACKBONE_PREFIX)}
    return not model.fixed or backbone <= model.fixed


def build_learner(scenario: Scenario, model: TransferModel, public: Samples) -> Learner:
    clients, frozen = scenario.clients, trains_head_only(scenario, model)
    coral = FROZEN_CORAL[public.modality.name] * frozen
    settings = LocalSettings(
        epochs=clients.epochs,
        batch_size=clients.batch_size,
        learning_rate=clients.learning_rate,
        momentum=clients.momentum,
        coral=coral if clients.coral is None else clients.coral,
    )
    reference = Reference(model.to(pick_device(scenario.device)), public, model_identity(scenario))
    return Learner(reference, settings, frozen=frozen)
