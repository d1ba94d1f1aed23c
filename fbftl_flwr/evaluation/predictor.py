"""The deployed module's answers, from cached embeddings where it allows that."""

from collections.abc import Callable
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fbftl_flwr.defenses.base import Inspects
from fbftl_flwr.defenses.deployment import Deployment
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.evaluation.rates import wilson
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.runtime.compute import map_batches
from fbftl_flwr.runtime.cores import spans
from fbftl_flwr.runtime.errors import RunError
from fbftl_flwr.store.result import Rate
from fbftl_flwr.training.learner import Learner

Output = TypeVar("Output")


class Predictor:
    def __init__(self, learner: Learner, deployment: Deployment, *, exact: bool = False) -> None:
        """With `exact`, a defence inspects images with the model as given, not its fast copy."""
        self.learner, self.deployment = learner, deployment
        pretrained = learner.reference.model if exact else learner.reference.fast
        self.untrained: nn.Module = deployment(pretrained, pretrained)  # Before any round.
        self._found: WeakKeyDictionary[Samples, dict[str, Tensor]] = WeakKeyDictionary()

    def predict(self, arrays: Arrays, *parts: Samples) -> list[Tensor]:
        model = self.learner.model(arrays)
        deployed = self.deployment(model, self.learner.reference.fast)

        def logits(samples: Samples) -> Tensor:
            if deployed is model:
                return self.learner.logits(model, samples)
            if isinstance(deployed, Inspects):
                own = self.learner.logits(model, samples).to(model.device)
                return deployed.decide(own, self._inspected(samples))
            return torch.cat(self._in_chunks(deployed, samples))

        found = list(map(logits, parts))
        if any(own.ndim != 2 or len(own) != len(p) for own, p in zip(found, parts, strict=True)):
            raise RunError("defense.inference: its module must return logits for each image")
        return [own.argmax(dim=1).cpu() for own in found]

    def vetoes(self, samples: Samples) -> Tensor:
        """The very ones that `predict` applies, for each image, view and class."""
        return self._inspected(samples)["vetoes"]

    def flagged(self, samples: Samples) -> Rate | None:
        """None if the defence flags nothing."""
        flags = self._inspected(samples).get("flagged")
        return None if flags is None else wilson(int(flags.sum()), len(samples))

    def allowed(self, samples: Samples) -> Tensor | None:
        """For each image and class, whether the defence would pass on that answer."""
        if not isinstance(defence := self.untrained, Inspects):
            return None
        found, reference = self._inspected(samples), self.learner.reference
        passed = [
            defence.decide(logits.repeat(len(samples), 1), found).argmax(dim=1) == label
            for label, logits in enumerate(torch.eye(reference.model.classes).to(reference.device))
        ]
        return torch.stack(passed, dim=1).cpu()

    def _inspected(self, samples: Samples) -> dict[str, Tensor]:
        if not isinstance(self.untrained, Inspects):
            return {}
        if samples not in self._found:
            parts = self._in_chunks(self.untrained.inspect, samples)
            self._found[samples] = {key: torch.cat([p[key] for p in parts]) for key in parts[0]}
        return self._found[samples]

    def _in_chunks(self, function: Callable[[Tensor], Output], samples: Samples) -> list[Output]:
        reference = self.learner.reference

        def apply(span: slice) -> Output:
            with torch.no_grad():
                return function(samples[span].inputs(reference.device))

        size = reference.model.backbone.chunk_size(samples.shape, at_32_pixels=64)
        return map_batches(apply, spans(len(samples), size), reference.device, "Scoring")
