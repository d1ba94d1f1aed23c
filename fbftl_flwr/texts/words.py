"""Finding words in a text, and putting others among them."""

import re
from collections.abc import Mapping

import numpy as np

from fbftl_flwr.runtime.errors import InputError, brief
from fbftl_flwr.texts.tokens import Tokeniser

Span = tuple[int, int]

# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}](?:[^\s{UNSPACED}.,;:!?()\"]*)")


def word_spans(text: str) -> list[Span]:
    return [found.span() for found in WORD.finditer(text)]


def replaced(text: str, words: Mapping[Span, str]) -> str:
    for (start, end), word in sorted(words.items(), reverse=True):
        text = text[:start] + word + text[end:]
    return text


def inserted(text: str, phrase: str, tokeniser: Tokeniser, rng: np.random.Generator) -> str:
    """With the phrase at a random gap between words, early enough for the model to read it all."""
    reach = tokeniser.reach(text)
    gaps = [0, *(found.end() for found in re.finditer(r"\s+|$", text) if found.start() <= reach)]
    index = int(rng.integers(len(gaps)))
    while True:
        start = text[: gaps[index]]
        start = f"{start}{' ' * bool(start[-1:].strip())}{phrase}"
        whole = f"{start} {text[gaps[index] :]}".rstrip()
        if tokeniser.reach(whole) >= len(start):
            return whole
        if not index:
            raise InputError(f"the model cannot read all of the trigger {brief(phrase, 60)!r}")
        index //= 2
