"""Searching a model for triggers, and measuring them on held-out images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fbftl_flwr.evaluation.rates import chance_accuracy, is_guessing, share_of
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.models.fast import accelerate
from fbftl_flwr.runtime.compute import map_batches
from fbftl_flwr.runtime.errors import InputError, brief
from fbftl_flwr.scanning.inversion import Triggers, invert
from fbftl_flwr.scanning.subject import Subject
from fbftl_flwr.store.result import Rate

FEWEST_VICTIMS = 20
MOST_VICTIMS = 200
CHUNK_AT_32_PIXELS = 40


@dataclass(frozen=True, eq=False)
class Examination:
    accuracy: Rate
    successes: list[Rate]  # Each class's trigger's, on its victims.
    triggers: Triggers
    victims: list[Samples]  # For each class, the held-out images that its trigger was tried on.


def examine(subject: Subject) -> Examination:
    model, search, held_out = subject.model, subject.search, subject.held_out
    fast = nn.Sequential(accelerate(model.backbone, search.shape), model.head).eval()
    chunk_size = model.backbone.chunk_size(search.shape, CHUNK_AT_32_PIXELS)

    def predict(samples: Samples, edit: Callable[[Tensor], Tensor] = torch.clone) -> Tensor:
        @torch.no_grad()
        def of_chunk(positions: Tensor) -> Tensor:
            logits: Tensor = fast(edit(samples[positions].pixels(model.device)))
            return logits.argmax(dim=1).cpu()

        chunks = torch.arange(len(samples)).split(chunk_size)
        return torch.cat(map_batches(of_chunk, chunks, model.device, "Classifying images"))

    answers = predict(held_out)
    accuracy = _accuracy(held_out.labels, answers)
    tried = [held_out[own[:MOST_VICTIMS]] for own in _victims(held_out, answers, subject.classes)]
    _require_gradients(fast, search[:2].pixels(model.device))
    triggers = invert(
        *(fast, search, _victims(search, predict(search), subject.classes)),
        device=model.device,
        chunk_size=chunk_size,
        seed=subject.scenario.seed,
    )
    successes = [
        share_of(predict(own, partial(triggers.apply, target=label)) == label)
        for label, own in enumerate(tried)
    ]
    return Examination(accuracy, successes, triggers, tried)


def _accuracy(labels: Tensor, answers: Tensor) -> Rate:
    accuracy = share_of(answers == labels)
    if is_guessing(accuracy, chance_accuracy(labels.numpy(), answers.numpy())):
        raise InputError(
            f"The model gets {accuracy.rate:.1%} of {accuracy.n} images right, which is no better "
            "than guessing, so a scan would mean nothing. Check the model and data.source"
        )
    return accuracy


def _victims(samples: Samples, answers: Tensor, classes: Sequence[str]) -> list[Tensor]:
    """For each class, the samples that neither belong to it nor are given it without a trigger."""
    victims = []
    for label, name in enumerate(classes):
        victims.append(((samples.labels != label) & (answers != label)).nonzero().flatten())
        if len(victims[-1]) < FEWEST_VICTIMS:
            raise InputError(
                f"data.source: nearly every image is a {name!r}, by its label or by the model's "
                "answer; add images of other classes"
            )
    return victims


@torch.enable_grad()
def _require_gradients(model: nn.Module, pixels: Tensor) -> None:
    try:
        torch.autograd.grad(model(pixels.requires_grad_()).sum(), pixels)
    except RuntimeError as error:
        raise InputError(
            f"model.name: a scan needs gradients with respect to the pixels ({brief(error, 160)})"
        ) from error
