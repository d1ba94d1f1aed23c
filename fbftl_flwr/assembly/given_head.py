"""Checking that a head from the user's weights fits the data.

Weights record neither their classes nor their normalisation, and a wrong guess at either would
give an audit of some other model.
"""

import copy

import torch
from torch import Tensor

from fbftl_flwr.evaluation.differences import Pairs, paired
from fbftl_flwr.evaluation.rates import chance_accuracy, is_guessing, share_of
from fbftl_flwr.images.modality import TEXTS
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.methods.plugins import is_import_path
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.training.reference import embed

IMAGES = 500
USUAL_NORMALISATIONS = (([0.5], [0.5]), ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
# Another normalisation may be right on a few more images by luck, or by a little more contrast.
LEAST_GAIN = 0.02


def knows_normalisation(scenario: Scenario) -> bool:
    model = scenario.model
    return bool(model.mean or model.std or not is_import_path(model.name))


def check_given_head(model: TransferModel, samples: Samples, *, knows_normalisation: bool) -> None:
    samples = samples[:IMAGES]
    predicted = _predict(model, samples)
    if not knows_normalisation:
        _refuse_other_normalisation(model, samples, predicted)
    if _guesses(samples, predicted):
        accuracy = (predicted == samples.labels).float().mean()
        pixels = ", model.mean, model.std and data.size" * (samples.modality is not TEXTS)
        raise InputError(
            f"model.weights: their head gets {accuracy:.1%} of {len(samples)} "
            f"{samples.modality.name} right, which is no better than guessing. Check the order of "
            f"the classes{pixels}; or, for a new head, set model.head_layers"
        )


def _refuse_other_normalisation(model: TransferModel, samples: Samples, predicted: Tensor) -> None:
    pixels, channels = samples.pixels(torch.device("cpu")), model.backbone.mean.numel()
    own = [
        [round(v, 3) for v in f(pixels, dim=(0, 2, 3)).tolist()] for f in (torch.mean, torch.std)
    ]
    trial, hits, gains = copy.deepcopy(model), (predicted == samples.labels).numpy(), []
    for mean, std in (*USUAL_NORMALISATIONS, own, ([0.0], [round(1 / 255, 6)])):
        if len(mean) <= channels and min(std) > 0:
            trial.backbone.mean.copy_(torch.tensor(mean).view(1, -1, 1, 1))
            trial.backbone.std = torch.tensor(std).view(1, -1, 1, 1).to(model.device)
            if not _guesses(samples, answers := _predict(trial, samples)):
                others = (answers == samples.labels).numpy()
                gains.append((paired(Pairs(samples.ids.numpy(), others, hits)), mean, std))
    if not gains:
        return
    gain, mean, std = max(gains, key=lambda found: found[0].value)
    if gain.low > 0 and gain.value > LEAST_GAIN:
        raise InputError(
            f"model.mean: the model is right on {hits.mean():.1%} of {len(hits)} images as they "
            f"are, but on {hits.mean() + gain.value:.1%} with model.mean={mean} and "
            f"model.std={std}. Set both to the values that it was trained with"
        )


def _guesses(samples: Samples, predicted: Tensor) -> bool:
    accuracy = share_of(predicted == samples.labels)
    return is_guessing(accuracy, chance_accuracy(samples.labels.numpy(), predicted.numpy()))


def _predict(model: TransferModel, samples: Samples) -> Tensor:
    with torch.no_grad():
        logits: Tensor = model.head(embed(model.backbone, samples, "Checking the model"))
    return logits.argmax(dim=1).cpu()
