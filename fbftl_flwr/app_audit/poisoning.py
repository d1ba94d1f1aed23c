"""Poisoning the batches of the app's own training loop, and counting those that it trains on."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from fbftl_flwr.app_audit.app_model import AppModel
from fbftl_flwr.app_audit.batches import (
    BatchLayout,
    class_indices,
    intercepting_loaders,
    relabelled,
)
from fbftl_flwr.app_audit.encoding import value_range
from fbftl_flwr.app_audit.randomness import seeded
from fbftl_flwr.assembly.learned import LearnedDefences
from fbftl_flwr.assembly.methods import Methods
from fbftl_flwr.attacks import Backdoor, Mislabelling
from fbftl_flwr.disk.hashing import Arrays, digest_arrays
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.runtime.seeding import derive_seed
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.training.learner import Learner

KEPT_BYTES = 2**28  # Of triggered images, which a costly attack need not make again each epoch.

_active: list["Poisoning"] = []


def training_data(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Connects training that takes no batches from a `DataLoader` to `fbftl audit`.

    On a hostile node of an audit it returns poisoned copies, and anywhere else its arguments.
    """
    return _active[-1].hand_over(images, labels) if _active else (images, labels)


@dataclass(frozen=True, eq=False)
class Attacker:
    """What the hostile nodes know. It is sent to Ray's workers, which each build the rest."""

    scenario: Scenario
    classes: tuple[str, ...]
    layout: BatchLayout
    model: AppModel
    state: Arrays  # Of the model that its triggers are made for.
    public: Samples
    _kept: dict[int, Tensor] = field(default_factory=dict)

    @cached_property
    def learner(self) -> Learner:
        return self.model.learner(self.state, self.public)

    @cached_property
    def attack(self) -> Backdoor | Mislabelling:
        methods = Methods(self.scenario)
        attack = methods.poisoning(self.classes)
        assert attack is not None
        if isinstance(attack, Mislabelling):
            return attack
        return LearnedDefences(methods, {}).for_poisoning(attack, self.learner.reference)

    def fits(self, images: Tensor) -> bool:
        # Poisson sampling, as in Opacus, can draw no image.
        return len(images) > 0 and self.model.encoding.fits(images, self.model.image_shape)

    def poison(
        self, images: Tensor, labels: Tensor, node: int, trigger: Tensor | None
    ) -> tuple[Tensor, Tensor, int]:
        """Copies, and how many are poisoned. An image's content decides whether it is, so the same
        ones are in every epoch and round, whatever the loader's order."""
        encoding, attack = self.model.encoding, self.attack
        samples = Samples.of(encoding.stored(images), class_indices(labels))
        seed = derive_seed(self.scenario.seed, "poison", node)
        draws = [derive_seed(seed, digest_arrays({"": image})) for image in samples.images.numpy()]
        if isinstance(attack, Mislabelling):
            wanted = replace(attack, poison_rate=1).poison(samples, len(self.classes), seed).labels
        else:
            wanted = samples.labels.index_fill(0, attack.victims(samples), attack.target)
        drawn = torch.tensor([draw < attack.poison_rate * 2**63 for draw in draws])
        rows = (drawn & (wanted != samples.labels)).nonzero()[:, 0]
        if len(rows) and isinstance(attack, Backdoor):
            keys = [draws[row] for row in rows.tolist()]
            triggered = self._triggered(samples[rows], keys, node, trigger)
            images = encoding.edited(images, rows, samples[rows].images, triggered)
        return images, relabelled(labels, rows, wanted[rows]), len(rows)

    def _triggered(
        self, samples: Samples, keys: list[int], node: int, trigger: Tensor | None
    ) -> Tensor:
        assert isinstance(self.attack, Backdoor)
        made = {}
        if new := [row for row, key in enumerate(keys) if key not in self._kept]:
            member, reference = (node, self.scenario.attackers), self.learner.reference
            triggered = self.attack.trigger(
                samples[torch.tensor(new)], reference, keys[new[0]], member, trigger
            )
            made = dict(zip((keys[row] for row in new), triggered.images, strict=True))
        if trigger is None and len(self._kept) * math.prod(samples.shape) < KEPT_BYTES:
            self._kept.update(made)
        return torch.stack([made[key] if key in made else self._kept[key] for key in keys])


class Poisoning:
    """One hostile node's handling of one message.

    A loader's batch counts as trained on if a backward pass follows before that loader's next batch
    or its end. Batches that are drawn with gradients off, for validation, are left clean.
    """

    def __init__(self, attacker: Attacker, node: int, trigger: Tensor | None) -> None:
        self.attacker, self.node, self.trigger = attacker, node, trigger
        self.trained = self.poisoned = 0
        self.loaded: tuple[float, float] | None = None
        self.failure: Exception | None = None
        self.busy = False  # The attack runs networks and backward passes of its own.
        self._pending: dict[int, tuple[int, int]] = {}
        self._handed_over = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(intercepting_loaders(self._on_batch, self._on_end))
            for name in ("backward", "grad"):
                counting = self._counting(getattr(torch.autograd, name))
                stack.enter_context(patch.object(torch.autograd, name, counting))
            _active.append(self)
            stack.callback(_active.pop)
            yield

    def hand_over(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if not self.attacker.fits(images):
            return images, labels
        images, labels, poisoned = self._poison(images, labels)
        self._handed_over = True
        earlier = self._pending.get(id(self), (0, 0))
        self._pending[id(self)] = earlier[0] + len(labels), earlier[1] + poisoned
        return images, labels

    def _on_batch(self, dataset: Any, batch: Any) -> Any:
        self._on_end(dataset)
        # The app may load what it has handed over, which must not be poisoned twice.
        if self.busy or not torch.is_grad_enabled() or self._handed_over:
            return batch
        layout = BatchLayout.of(batch, self.attacker.layout.images, self.attacker.layout.labels)
        if layout is None or not self.attacker.fits(layout.read(batch)[0]):
            return batch
        images, labels, poisoned = self._poison(*layout.read(batch))
        self._pending[id(dataset)] = len(labels), poisoned
        return layout.replaced(batch, images, labels)

    def _on_end(self, dataset: Any) -> None:
        self._pending.pop(id(dataset), None)

    def _poison(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, int]:
        self.busy, self.loaded = True, self.loaded or value_range(images)
        try:
            with seeded(0), torch.enable_grad():  # The app's own draws stay those of the twin.
                return self.attacker.poison(images, labels, self.node, self.trigger)
        except Exception as error:
            self.failure = error
            raise
        finally:
            self.busy = False

    def _counting(self, differentiate: Callable[..., Any]) -> Callable[..., Any]:
        def counting(*arguments: Any, **options: Any) -> Any:
            while self._pending and not self.busy:
                _, (trained, poisoned) = self._pending.popitem()
                self.trained, self.poisoned = self.trained + trained, self.poisoned + poisoned
            return differentiate(*arguments, **options)

        return counting
