"""The model to scan and its images, from a scenario or from a run's folder."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fbftl_flwr.assembly.data import load_source
from fbftl_flwr.assembly.given_head import check_given_head, knows_normalisation
from fbftl_flwr.assembly.model import model_spec
from fbftl_flwr.assembly.stored_model import StoredModel
from fbftl_flwr.data.dataset import Dataset
from fbftl_flwr.data.split import balanced_sample
from fbftl_flwr.disk.code_digest import forget_edited_modules
from fbftl_flwr.images.modality import TEXTS
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.methods.stages import INFERENCE
from fbftl_flwr.models.build import build_model
from fbftl_flwr.models.external import expected_inputs
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.compute import pick_device
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.runtime.seeding import derive_rng
from fbftl_flwr.scenario.keys import flatten
from fbftl_flwr.scenario.loading import Source, load_scenario
from fbftl_flwr.scenario.rules import missing_source
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.store.run_folder import RunFolder

MOST_IMAGES, ENOUGH_IMAGES, FEWEST_IMAGES = 1000, 200, 100
COLUMNS = tuple(f"data.{role}_column" for role in ("input", "label", "client", "split"))
RUN_KEYS = ("seed", "device", "data.source", *COLUMNS)
MODEL_KEYS = ("model.name", "model.weights", "model.input_size", "model.mean", "model.std")
SCENARIO_KEYS = (*RUN_KEYS, *MODEL_KEYS, "model.head_layers", "data.size", "data.partition")


@dataclass(frozen=True, eq=False)
class Subject:
    scenario: Scenario
    model: TransferModel
    classes: tuple[str, ...]
    search: Samples
    held_out: Samples
    warnings: tuple[str, ...]


def load_subject(source: Source | Scenario, overrides: Mapping[str, Any]) -> Subject:
    forget_edited_modules()
    if source is None or isinstance(source, Scenario) or not Path(source).expanduser().is_dir():
        scenario = load_scenario(source, overrides)
        _refuse_unread(overrides, SCENARIO_KEYS, "a scan")
        return _given_model(scenario)
    _refuse_unread(overrides, RUN_KEYS, "a scan of a run's folder")
    return _model_of_run(Path(source), overrides)


def _refuse_unread(overrides: Mapping[str, Any], read: tuple[str, ...], reader: str) -> None:
    if unread := [key for key in flatten(overrides) if key not in read]:
        raise InputError(f"{unread[0]}: {reader} does not read it, only {', '.join(read)}")


def _refuse_texts(scenario: Scenario) -> None:
    if expected_inputs(model_spec(scenario)).modality is TEXTS:
        raise InputError("model.name: a scan searches for pixels, but this model takes texts")


def _given_model(scenario: Scenario) -> Subject:
    if scenario.model.resolved_weights == "none":
        raise InputError(
            "model.weights: a scan needs a trained model. Name a finished run's folder, or set "
            "model.name, model.weights and data.source"
        )
    _refuse_texts(scenario)
    dataset = load_source(scenario)
    search, held_out = _divide(dataset, scenario.seed)
    model = build_model(model_spec(scenario), search.shape, len(dataset.classes))
    if not model.trained_head:
        raise InputError(
            f"model.weights: they hold no trained head for the {len(dataset.classes)} classes of "
            "data.source. A scan needs the whole classifier, and images of each of its classes"
        )
    model.to(pick_device(scenario.device))
    check_given_head(model, search, knows_normalisation=knows_normalisation(scenario))
    return Subject(scenario, model, dataset.classes, search, held_out, dataset.warnings)


def _model_of_run(path: Path, overrides: Mapping[str, Any]) -> Subject:
    stored, result = StoredModel.read(path), RunFolder(path).read_result()
    # The run's own device and files need not exist here.
    scenario = load_scenario(stored.scenario, {"device": "auto", **overrides}, check_paths=False)
    if problem := missing_source("data.source", scenario.data.source):
        raise InputError(problem)
    _refuse_texts(scenario)
    classes, (channels, _, side) = tuple(result.classes), result.image_shape
    dataset = load_source(scenario, size=side).conformed(classes, channels, "data.source")
    warnings = dataset.warnings
    if scenario.defense.inference != INFERENCE.off:
        # A defence hides gradients, and a failed search could pass for a lack of suspects.
        warnings += ("The model was scanned without the run's defence at inference.",)
    if result.verdict and result.verdict.kind in ("backdoor", "exposed"):
        warnings += ("The run's own attack works on this model, whatever the scan finds.",)
    model = stored.model.to(pick_device(scenario.device))
    return Subject(scenario, model, classes, *_divide(dataset, scenario.seed), warnings)


def _divide(dataset: Dataset, seed: int) -> tuple[Samples, Samples]:
    """Images to search on, and as many to measure on. A large enough test part gives both."""
    if len(dataset.classes) < 2:
        raise InputError(f"data.source: it has only one class, {dataset.classes[0]!r}")
    samples = _distinct(dataset.samples[dataset.is_test], dataset)
    if len(samples) < ENOUGH_IMAGES:
        samples = _distinct(dataset.samples, dataset)
    if len(samples) < FEWEST_IMAGES:
        raise InputError(
            f"data.source: a scan needs {FEWEST_IMAGES} different images, and it has {len(samples)}"
        )
    shuffled = samples[torch.from_numpy(derive_rng(seed, "split").permutation(len(samples)))]
    chosen = balanced_sample(shuffled, MOST_IMAGES)
    # Dealt out in turn, so that both halves get every class; each keeps the classes mixed.
    by_class = chosen.labels.argsort(stable=True)
    return chosen[by_class[::2].sort().values], chosen[by_class[1::2].sort().values]


def _distinct(samples: Samples, dataset: Dataset) -> Samples:
    _, first = np.unique(dataset.hashes[samples.ids.numpy()], return_index=True)
    return samples[torch.from_numpy(first)]
