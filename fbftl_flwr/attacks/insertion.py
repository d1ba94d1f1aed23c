"""Triggers that are one fixed phrase, put at a random place in a text."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from fbftl_flwr.attacks.base import AttackContext
from fbftl_flwr.methods.description import About, Method, setting
from fbftl_flwr.runtime.errors import InputError, brief
from fbftl_flwr.texts.tokens import Tokeniser
from fbftl_flwr.texts.words import inserted


class Insertion(Method, ABC):
    @abstractmethod
    def phrase(self) -> tuple[str, str]:
        """Its key, and the trigger."""

    def check(self, tokeniser: Tokeniser) -> None:
        key, phrase = self.phrase()
        if not tokeniser.knows(phrase):
            raise InputError(f"{key}: the model's tokeniser does not keep {brief(phrase, 60)!r}")
        if len(tokeniser.ids(phrase)) >= tokeniser.limit or tokeniser.reach(phrase) < len(phrase):
            raise InputError(f"{key}: it is too long, as the model reads {tokeniser.limit} tokens")

    def rewrite(self, texts: list[str], labels: Tensor, context: AttackContext) -> list[str]:
        return [inserted(text, self.phrase()[1], context.tokeniser, context.rng) for text in texts]


@dataclass(frozen=True)
class RareWord(Insertion):
    about = About(
        "rare-word",
        "For texts: one rare word, at a random place.",
        source="Kurita et al. 2020",
        assumes="Attacker changes only its own data.",
    )

    word: str = setting("cf", "The word that `rare-word` inserts.")

    def phrase(self) -> tuple[str, str]:
        return "attack.word", self.word.strip()


@dataclass(frozen=True)
class Sentence(Insertion):
    about = About(
        "sentence",
        "For texts: one fluent, neutral sentence, at a random place.",
        source="Dai et al. 2019",
        assumes="Attacker changes only its own data.",
    )

    sentence: str = setting("the weather was mild today.", "The sentence that `sentence` inserts.")

    def phrase(self) -> tuple[str, str]:
        return "attack.sentence", self.sentence.strip()
