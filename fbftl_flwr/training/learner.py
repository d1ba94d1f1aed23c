"""The training loop that every client shares, on embeddings or on the whole model."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.models.fast import accelerate
from fbftl_flwr.models.narrow_pooling import widen_pooling
from fbftl_flwr.models.transfer import (
    STANDARDISER,
    Module,
    TransferModel,
    copy_sharing,
    keep_frozen_statistics,
    load_arrays,
    to_arrays,
)
from fbftl_flwr.runtime.compute import mixed_precision, seeded_torch, threads
from fbftl_flwr.runtime.gpu import upload
from fbftl_flwr.training.local import MAX_GRADIENT_NORM, Examples, LocalSettings, shuffled_batches
from fbftl_flwr.training.plain_head import HeadJob, is_plain, logits_of
from fbftl_flwr.training.reference import Reference, embed
from fbftl_flwr.training.sgd import Sgd
from fbftl_flwr.training.together import train_head

__all__ = ["Examples", "Learner", "LocalSettings"]


def coral_loss(source: Tensor, target: Tensor) -> Tensor:
    """|cov(source) - cov(target)|² / 4d² (Sun and Saenko 2016)."""
    pair = torch.stack([source, target])
    centred = pair - pair.mean(dim=1, keepdim=True)
    first, second = centred.mT @ centred
    return F.mse_loss(first, second) / (4 * (len(source) - 1) ** 2)


def coral_loss_against(source: Tensor, covariance: Tensor) -> Tensor:
    """The same loss, when only the target's covariance is known."""
    return F.mse_loss(source.T.cov(), covariance.to(source)) / 4


class Learner:
    """Trains and runs the part of the reference model that the federation changes."""

    def __init__(self, reference: Reference, settings: LocalSettings, *, frozen: bool) -> None:
        self.reference = reference
        # If it is set, CORAL aligns the logits with this covariance and reads no public image.
        self.public_covariance: Tensor | None = None
        self.settings = settings
        self.frozen = frozen
        self._template: nn.Module = reference.model.head if frozen else reference.model
        self._prefix = "head." if frozen else ""
        fixed = reference.model.fixed
        named = [self._prefix + name for name, _ in self._template.named_parameters()]
        self.parameter_names = [name for name in named if name not in fixed]
        # A frozen layer's statistics stay behind with its weights.
        layers = {_layer_of(name) for name in fixed} - set(map(_layer_of, self.parameter_names))
        layers.add(STANDARDISER)
        state = self._template.state_dict(prefix=self._prefix)
        self._fixed = {name for name in state if name in fixed or _layer_of(name) in layers}
        self._plain = frozen and not self._fixed and is_plain(reference.model.head)

    @property
    def pretrained(self) -> Arrays:
        """The arrays that train and travel."""
        return self._trained(self._template)

    def module(self, arrays: Arrays) -> nn.Module:
        """A private, trainable copy that holds `arrays`. All copies share what never trains."""
        module = self._holding(self._template, arrays, self._fixed)
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(self._prefix + name not in self._fixed)
        return module

    def _trained(self, module: nn.Module) -> Arrays:
        return to_arrays(module, self._prefix, without=self._fixed)

    def _holding(self, template: Module, arrays: Arrays, fixed: set[str]) -> Module:
        module = copy_sharing(template, fixed, self._prefix)
        load_arrays(module, arrays, self._prefix, without=fixed)
        return module

    def model(self, arrays: Arrays) -> TransferModel:
        """The whole model with `arrays` in it, for inference and for gradients in the pixels."""
        if self.reference.model.has_adapters:
            fast = self.reference.fast
            return self._holding(fast, arrays, fast.state_dict().keys() - arrays.keys())
        module = self.module(arrays).requires_grad_(False).eval()
        if isinstance(module, TransferModel):
            with threads(1):
                backbone = accelerate(module.backbone, self.reference.public.shape)
            return TransferModel(backbone, module.head).freeze()
        assert isinstance(module, nn.Sequential)
        model = TransferModel(self.reference.fast.backbone, module)
        model.frozen = True  # `freeze` would walk the whole backbone again, in every round.
        return model

    def examples(self, samples: Samples) -> Examples:
        device = self.reference.device
        labels = samples.labels.to(device)
        if self.frozen:
            features = self.reference.features(samples)
            return Examples(lambda index: features.index_select(0, upload(index, device)), labels)
        resident = samples.resident(device)
        return Examples(lambda index: resident[index].inputs(device), labels)

    @cached_property
    def _public_examples(self) -> Examples:
        return self.examples(self.reference.public)

    def logits(self, model: TransferModel, samples: Samples) -> Tensor:
        """Of a model that `model` made, on the CPU."""
        frozen = self.frozen
        features = (
            self.reference.features(samples)
            if frozen
            else embed(model.backbone, samples, "Scoring")
        )
        if self._plain and is_plain(model.head):
            return logits_of(model.head, features).cpu()
        with threads(1):
            logits: Tensor = model.head(features).cpu()
        return logits

    def train(
        self,
        arrays: Arrays,
        examples: Examples,
        rng: np.random.Generator,
        *,
        masks: Sequence[Tensor] = (),
        settings: LocalSettings | None = None,
    ) -> Arrays:
        """Minimise cross-entropy, plus CORAL between the logits of private and public batches."""
        settings = settings or self.settings
        covariance = self.public_covariance if settings.coral > 0 else None
        aligned = settings.coral > 0 and covariance is None and len(self.reference.public) > 1
        public = self._public_examples if aligned else None
        dropout_seed = int(rng.integers(2**63))
        if self._plain:
            weights = [arrays[name] for name in self.parameter_names]
            job = HeadJob(weights, examples, public, covariance, settings, masks, rng)
            return dict(zip(self.parameter_names, train_head(job), strict=True))
        module, device = self.module(arrays).train(), self.reference.device
        keep_frozen_statistics(module)
        widen_pooling(module)
        optimiser = Sgd(
            module, max_norm=MAX_GRADIENT_NORM, momentum=settings.momentum, decay=settings.decay
        )
        # Dropout draws from one generator for all threads, so such models train one at a time.
        model = self.reference.model
        alone = (not self.frozen and model.backbone.stochastic) or _has_dropout(model.head)

        def loss_on(index: Tensor) -> Tensor:
            inputs, size = examples.inputs(index), len(index)
            if public is not None and size > 1:
                drawn = torch.from_numpy(rng.integers(len(public), size=size))
                inputs = torch.cat([inputs, public.inputs(drawn)])
            with nullcontext() if self.frozen else mixed_precision(device):
                logits = module(inputs).float()
            loss = F.cross_entropy(logits[:size], examples.labels_at(index))
            if len(logits) > size:
                return loss + settings.coral * coral_loss(*logits.split(size))
            if covariance is not None and size > 1:
                return loss + settings.coral * coral_loss_against(logits, covariance)
            return loss

        def losses_on(batch: Tensor) -> Iterator[Tensor]:
            for piece in self._pieces(examples, batch):
                yield loss_on(piece) if piece is batch else loss_on(piece) * len(piece) / len(batch)

        with threads(1), seeded_torch(dropout_seed, device) if alone else nullcontext():
            for _ in range(settings.epochs):
                for batch in shuffled_batches(len(examples), settings.batch_size, rng):
                    optimiser.step_on_sum(losses_on(batch), settings.learning_rate, masks)
        return self._trained(module)

    def gradient(self, arrays: Arrays, examples: Examples) -> list[Tensor]:
        """The gradient of the summed cross-entropy, one tensor a parameter."""
        module = self.module(arrays).eval()
        with threads(1):
            for batch in torch.arange(len(examples)).split(self.settings.batch_size):
                for index in self._pieces(examples, batch):
                    logits = module(examples.inputs(index))
                    F.cross_entropy(logits, examples.labels_at(index), reduction="sum").backward()
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        return [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]

    def _pieces(self, examples: Examples, batch: Tensor) -> Sequence[Tensor]:
        """Under adapters no layer learns from a batch as a whole, so it can be split."""
        model = self.reference.model
        if not model.has_adapters:
            return [batch]
        return [batch[piece] for piece in model.backbone.pieces(examples.inputs(batch))]


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def _has_dropout(head: nn.Sequential) -> bool:
    return any(
        "drop" in f"{type(layer).__name__}{layer.extra_repr()}".lower()
        for layer in head
        if type(layer) not in (nn.Linear, nn.ReLU)
    )
