"""How a model's tokeniser reads a text."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.texts.packing import encoded

MOST_TOKENS = 512


class Tokeniser:
    """It reads the first `limit` tokens of a text. Threads may share it, as nothing changes it."""

    def __init__(self, tokenizer: Any, limit: int) -> None:
        """`tokenizer` is one of `transformers`."""
        from tokenizers import Tokenizer

        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError("its tokeniser has no fast form; save one with a tokenizer.json")
        described = tokenizer.backend_tokenizer.to_str()
        self._backend = Tokenizer.from_str(described)
        self._backend.no_padding()
        self._backend.enable_truncation(limit)
        self._unknown = tokenizer.unk_token_id
        self._digest = hashlib.sha256(described.encode()).hexdigest()
        self.limit = limit
        self.padding: int = tokenizer.pad_token_id or 0

    def __repr__(self) -> str:
        return f"Tokeniser({self._digest}, limit={self.limit})"

    def __deepcopy__(self, memo: object) -> "Tokeniser":
        return self

    def ids(self, text: str) -> list[int]:
        return list(self._read(text).ids)

    def spans(self, text: str) -> list[tuple[int, int]]:
        """The characters that each token stands for; none, if the tokeniser added it."""
        return list(self._read(text).offsets)

    def reach(self, text: str) -> int:
        """How many of its characters the model reads."""
        return max((end for _, end in self.spans(text)), default=0)

    def knows(self, text: str) -> bool:
        """Whether the text leaves any token, and none that stands for all unknown words."""
        ids = self._backend.encode(text, add_special_tokens=False).ids
        return bool(ids) and self._unknown not in ids

    def text(self, ids: Sequence[int]) -> str:
        """A text that has these tokens, as nearly as the tokeniser allows."""
        added = set(self.ids(""))
        start, end = (bool(ids) and ids[place] in added for place in (0, -1))
        inner = list(ids[start : len(ids) - end])
        return str(self._backend.decode(inner, skip_special_tokens=False))

    def padded(self, rows: Sequence[Sequence[int]], length: int = 1) -> tuple[Tensor, Tensor]:
        """Token ids and their attention mask, at least `length` wide."""
        sizes = [len(row) for row in rows]
        length = max(length, *sizes)
        ids = torch.tensor([[*row, *[self.padding] * (length - len(row))] for row in rows])
        return ids, (torch.arange(length) < torch.tensor(sizes).clamp(min=1)[:, None]).long()

    def _read(self, text: str) -> Any:
        return self._backend.encode(encoded(text).decode())
