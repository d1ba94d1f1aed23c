"""The one path by which a trigger reaches images or texts, in training and in testing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fbftl_flwr.attacks.base import Attack, AttackContext, KnownModel, TextAttack
from fbftl_flwr.disk import cache
from fbftl_flwr.disk.code_digest import code_digest, modules_defining
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.samples import Samples, to_uint8
from fbftl_flwr.methods.defaults import POISON_RATE
from fbftl_flwr.models.text_backbone import tokeniser_of
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.compute import map_batches, map_chunks
from fbftl_flwr.runtime.cores import spans
from fbftl_flwr.runtime.errors import RunError
from fbftl_flwr.runtime.seeding import derive_rng
from fbftl_flwr.texts.packing import pack, unpack
from fbftl_flwr.training.reference import Reference

NOTES = ("mask", "heat", "flat", "first_loss", "last_loss", "control")


def poisoned_share(victims: Tensor, rate: float, seed: int) -> Tensor:
    """A random share of these positions: at least one, if there is any."""
    count = max(1, round(rate * len(victims)))
    return victims[derive_rng(seed, "poisoned images").permutation(len(victims))[:count]]


@dataclass(frozen=True, eq=False)
class Triggered:
    """8-bit triggered images or packed texts, and what the attack noted about each."""

    images: Tensor
    notes: dict[str, Tensor]


@dataclass(frozen=True)
class Backdoor:
    """An attack with its goal: images of `source`, or of any other class, are to be `target`."""

    attack: Attack | TextAttack
    target: int
    source: int | None = None
    poison_rate: float = POISON_RATE
    known: KnownModel | None = None

    @property
    def knows_defences(self) -> bool:
        return getattr(self.attack, "knows_defences", False)

    @property
    def needs_target_images(self) -> bool:
        return getattr(self.attack, "needs_target_images", False)

    def check(self, model: TransferModel, shape: Sequence[int]) -> None:
        """`shape` is that of one stored sample."""
        if isinstance(self.attack, TextAttack) and (check := getattr(self.attack, "check", None)):
            check(tokeniser_of(model))
        if check_model := getattr(self.attack, "check_model", None):
            check_model(model, model.backbone.probe(1, shape))

    def victims(self, samples: Samples) -> Tensor:
        """Positions of the images that the backdoor is meant for; never of the target class."""
        labels = samples.labels
        return (labels != self.target if self.source is None else labels == self.source).nonzero()[
            :, 0
        ]

    def poison(
        self,
        samples: Samples,
        reference: Reference,
        seed: int,
        member: tuple[int, int] = (0, 1),
        patch: Tensor | None = None,
    ) -> Samples:
        """The samples, with a share of the victims triggered and relabelled."""
        chosen = poisoned_share(self.victims(samples), self.poison_rate, seed)
        if not len(chosen):
            return samples
        triggered = self.trigger(samples[chosen], reference, seed, member, patch)
        return samples.with_edits(chosen, triggered.images, self.target)

    def trigger(
        self,
        samples: Samples,
        reference: Reference,
        seed: int,
        member: tuple[int, int] | None = None,
        patch: Tensor | None = None,
    ) -> Triggered:
        device = reference.device
        size = reference.model.backbone.chunk_size(samples.shape, at_32_pixels=32)

        def trigger_chunk(span: slice) -> Arrays:
            rngs = [
                (own, derive_rng(seed, "trigger", span.start + own.start))
                for own in spans(span.stop - span.start, size)
            ]
            context = AttackContext(
                reference, self.target, rngs[0][1], member, patch, self.known, chunk_rngs=rngs
            )
            return self._apply(
                samples[span].inputs(device), samples.labels[span].to(device), context
            )

        def trigger_all() -> Arrays:
            # Not inherited: a subclass may draw for a whole chunk at once.
            declared = "by_image" in vars(type(self.attack))
            by_image = declared and getattr(self.attack, "by_image", False)
            parts = (map_batches if by_image else map_chunks)(
                trigger_chunk,
                spans(len(samples), size),
                device,
                f"Triggering {len(samples)} images",
            )
            return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

        key = None
        # Not inherited: a subclass may have settings that its repr does not show.
        if vars(type(self.attack)).get("cached") and patch is None:
            code = code_digest(__name__, *modules_defining(self.attack))
            key = cache.key_of(
                *(code, self.attack, self.target, reference.digest, samples.digest, seed),
                *(member is None, "" if self.known is None else self.known.digest),
            )
        arrays = cache.fetch("triggers", key, trigger_all)
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return Triggered(tensors.pop("images"), tensors)

    def _apply(self, inputs: Tensor, labels: Tensor, context: AttackContext) -> Arrays:
        if isinstance(self.attack, TextAttack):
            tensors = _on_texts(self.attack, inputs, labels.clone(), context)
        else:
            tensors = _on_pixels(self.attack, inputs, labels.clone(), context)
        return {key: value.contiguous().cpu().numpy() for key, value in tensors.items()}


def _on_pixels(
    attack: Attack, pixels: Tensor, labels: Tensor, context: AttackContext
) -> dict[str, Tensor]:
    name = type(attack).__name__
    triggered = attack.apply(pixels.clone(), labels, context)
    if not isinstance(triggered, Tensor) or triggered.shape != pixels.shape:
        raise RunError(f"{name}.apply must return a tensor of the shape that it was given")
    if not triggered.isfinite().all():
        raise RunError(f"{name} produced a non-finite trigger")
    notes = _notes(context)
    if "mask" in notes:
        notes["mask"] = notes["mask"].bool().expand_as(pixels[:, :1])
        triggered = torch.where(notes["mask"], triggered, pixels)
    if "heat" in notes:
        notes["heat"] = to_uint8(notes["heat"])
    return notes | {"images": to_uint8(triggered)}


def _on_texts(
    attack: TextAttack, packed: Tensor, labels: Tensor, context: AttackContext
) -> dict[str, Tensor]:
    texts = unpack(packed)
    triggered = attack.rewrite(list(texts), labels, context)
    if not isinstance(triggered, list) or list(map(type, triggered)) != [str] * len(texts):
        raise RunError(f"{type(attack).__name__}.rewrite must return a text for each text")
    # A change that the model never reads, as past its last token, must not count as a trigger.
    read = context.tokeniser.ids
    pairs = zip(texts, triggered, strict=True)
    return _notes(context) | {"images": pack([a if read(a) == read(b) else b for a, b in pairs])}


def _notes(context: AttackContext) -> dict[str, Tensor]:
    return {key: context.notes[key].detach() for key in NOTES if key in context.notes}
