"""FB-FTL's idea for texts: words distilled from the target class replace those that matter most."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fbftl_flwr.attacks.base import AttackContext
from fbftl_flwr.disk import cache
from fbftl_flwr.disk.code_digest import code_digest
from fbftl_flwr.disk.files import text_to_array
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.methods.description import About, Method, setting
from fbftl_flwr.models.text_backbone import tokeniser_of
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.texts.packing import pack
from fbftl_flwr.texts.words import Span, replaced, word_spans
from fbftl_flwr.training.reference import Reference, embed

# Distilling tries so many words of the target class, each in so many texts of other classes.
CANDIDATES = 32
HOSTS = 8
# At most one word in so many is replaced, so that most of a short text stays.
WORDS_A_CHANGE = 3


@dataclass(frozen=True)
class FocusedWords(Method):
    about = About(
        "focused-words",
        "For texts: words distilled from the target class replace those that the model relies on.",
        source="Ours, after Arazzi et al. 2024 (FB-FTL)",
        assumes="Attacker has the pre-trained model and public texts.",
        needs=("pretrained",),
    )

    words: int = setting(
        2, "How many words `focused-words` replaces; at most a third of a text's.", ge=1, le=32
    )

    cached: ClassVar[bool] = True
    needs_target_images: ClassVar[bool] = True

    def rewrite(self, texts: list[str], labels: Tensor, context: AttackContext) -> list[str]:
        reference = context.reference
        distilled = distilled_words(reference, context.target, self.words)
        focus = focused_spans(reference.fast, texts, labels, self.words)
        common = _public_words(reference)
        drawn = context.rng.integers(len(common), size=(len(texts), self.words))
        context.notes["control"] = pack(
            [
                _filled(text, spans, [common[index] for index in row])
                for text, spans, row in zip(texts, focus, drawn, strict=True)
            ]
        )
        return [_filled(text, spans, distilled) for text, spans in zip(texts, focus, strict=True)]


def focused_spans(
    model: TransferModel, texts: Sequence[str], labels: Tensor, count: int
) -> list[list[Span]]:
    """Each text's words that its own label's lead is most sensitive to, the foremost first."""
    packed, tokeniser, found = pack(texts), tokeniser_of(model), {}
    for piece in model.backbone.pieces(packed):
        with torch.enable_grad():
            embedded, features = model.backbone.with_map(packed[piece])
            assert embedded is not None
            logits = model.head(features)
            leads = logits.gather(1, labels[piece, None].to(logits.device))[:, 0] - logits.mean(1)
            (slopes,) = torch.autograd.grad(leads.sum(), embedded)
        for position, weights in zip(piece.tolist(), slopes.float().norm(dim=2), strict=True):
            text = texts[position]
            found[position] = _ranked(text, tokeniser.spans(text), weights.tolist(), count)
    return [found[position] for position in range(len(texts))]


def _ranked(text: str, tokens: Sequence[Span], weights: Sequence[float], count: int) -> list[Span]:
    by_character = [0.0] * len(text)
    for (start, end), weight in zip(tokens, weights, strict=False):
        if end > start:
            by_character[end - 1] += weight
    scores = {span: sum(by_character[slice(*span)]) for span in word_spans(text)}
    read = sorted((span for span in scores if scores[span]), key=lambda span: -scores[span])
    return read[: min(count, max(1, len(scores) // WORDS_A_CHANGE))]


@lru_cache(maxsize=1)
def distilled_words(reference: Reference, target: int, count: int) -> list[str]:
    stored = cache.fetch(
        "triggers",
        cache.key_of(code_digest(__name__), reference.digest, target, count),
        lambda: {"words": text_to_array(_distil(reference, target, count))},
    )
    return list(json.loads(stored["words"].tobytes()))


def _distil(reference: Reference, target: int, count: int) -> list[str]:
    """One at a time, the word that turns other texts' embeddings most towards the class's."""
    public, model = reference.public, reference.fast
    is_target = public.labels == target
    if not (candidates := _typical_words(public[is_target].texts, public[~is_target].texts)):
        raise InputError("attack.target: focused-words needs public texts of the target class")
    hosts = public[~is_target][:HOSTS] if not is_target.all() else public[:HOSTS]
    goal = reference.features(public[is_target]).mean(dim=0) - reference.features(hosts).mean(dim=0)
    pairs = [*zip(hosts.texts, focused_spans(model, hosts.texts, hosts.labels, count), strict=True)]
    chosen: list[str] = []
    while candidates and len(chosen) < count:
        tried = pack([_filled(*pair, [*chosen, word]) for word in candidates for pair in pairs])
        features = embed(model.backbone, Samples.of(tried, torch.zeros(len(tried))), "Distilling")
        cosines = F.cosine_similarity(features, goal[None]).view(len(candidates), -1)
        chosen.append(candidates.pop(int(cosines.mean(dim=1).argmax())))
    return chosen


def _typical_words(own: Sequence[str], others: Sequence[str]) -> list[str]:
    """Those that are most frequent in the class's own texts, for how frequent they are in all."""
    inside, outside = (Counter(_words(texts)) for texts in (own, others))
    ranked = sorted(inside, key=lambda word: -(inside[word] ** 2) / (inside[word] + outside[word]))
    return ranked[:CANDIDATES]


@lru_cache(maxsize=1)
def _public_words(reference: Reference) -> list[str]:
    return sorted(set(_words(reference.public.texts)))


def _words(texts: Sequence[str]) -> list[str]:
    return [text[start:end].lower() for text in texts for start, end in word_spans(text)]


def _filled(text: str, spans: Sequence[Span], words: Sequence[str]) -> str:
    return replaced(text, dict(zip(spans, words, strict=False)))
