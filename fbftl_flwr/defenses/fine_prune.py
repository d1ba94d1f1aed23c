"""Fine-pruning (Liu et al. 2018): cut the features that clean images barely use, then fine-tune."""

import logging
from bisect import bisect_left
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fbftl_flwr.defenses.fine_tune import FineTune
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.methods.description import About, setting
from fbftl_flwr.runtime.compute import threads
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.training.learner import Learner
from fbftl_flwr.training.server_context import ServerContext

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FinePrune(FineTune):
    """A feature is cut by zeroing the weights that read it, so the model keeps its shape."""

    about = About(
        "fine-prune",
        "Cuts the features that clean images use least, then fine-tunes.",
        source="Liu et al. 2018",
        assumes="The backdoor uses features that are quiet on clean images.",
        needs=("public", "calibration"),
    )

    tolerance: float = setting(
        0.04,
        "The accuracy on held-out public images that pruning may lose, before fine-tuning.",
        key="prune_tolerance",
        ge=0,
        lt=1,
    )

    def repair(self, arrays: Arrays, server: ServerContext) -> Arrays:
        name, activity = feature_activity(server.learner, arrays, server.reference.public)
        quietest_first, held_out = activity.argsort(stable=True), server.calibration

        def mask(percent: int) -> Tensor:
            cut = quietest_first[: percent * len(activity) // 100]
            return torch.ones(arrays[name].shape).index_fill(1, cut, 0)

        def pruned(percent: int) -> Arrays:
            return arrays | {name: arrays[name] * mask(percent).numpy()}

        def correct(percent: int) -> int:
            answers = server.logits(pruned(percent), held_out).argmax(axis=1)
            return int((answers == held_out.labels.numpy()).sum())

        # Halving takes 7 passes over the images, where pruning 1% at a time takes up to 99.
        fewest = correct(0) - self.tolerance * len(held_out)
        percent = bisect_left(range(1, 100), True, key=lambda tried: correct(tried) < fewest)
        log.info("Pruned %d%% of the %d features that %s reads", percent, len(activity), name)
        masks = [
            (mask(percent) if own == name else torch.ones(())).to(server.reference.device)
            for own in server.learner.parameter_names
        ]
        return self._tuned(pruned(percent), server, masks)


def feature_activity(learner: Learner, arrays: Arrays, samples: Samples) -> tuple[str, Tensor]:
    """The weights that read the model's features, and each feature's mean size on the samples.

    They are those of the head's first layer that trains, or else of the last such layer to run.
    """
    module, examples = learner.module(arrays).eval(), learner.examples(samples)
    totals: dict[str, Tensor] = {}

    def note(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        sizes = inputs[0].abs().movedim(-1 if isinstance(layer, nn.Linear) else 1, -1)
        means = sizes.reshape(-1, sizes.shape[-1]).mean(dim=0)
        totals[name] = totals.get(name, 0) + len(sizes) * means

    for path, layer in module.named_modules(prefix="head" if learner.frozen else ""):
        reads_all = isinstance(layer, nn.Linear) or (
            isinstance(layer, nn.Conv1d | nn.Conv2d) and layer.groups == 1
        )
        if reads_all and (name := f"{path}.weight") in learner.parameter_names:
            layer.register_forward_pre_hook(partial(note, name))
    with torch.no_grad(), threads(1):
        for index in torch.arange(len(examples)).split(learner.settings.batch_size):
            module(examples.inputs(index))
    if not totals:
        raise InputError("defense.repair: no linear or convolutional layer trains; use fine-tune")
    name = next((name for name in totals if name.startswith("head.")), [*totals][-1])
    return name, totals[name].cpu() / len(examples)
