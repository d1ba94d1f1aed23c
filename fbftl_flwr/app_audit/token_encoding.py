"""Between the tokens that an app feeds its network and texts. It mirrors `Encoding`."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fbftl_flwr.images.samples import Samples
from fbftl_flwr.models.classifier import split_off_head
from fbftl_flwr.models.hf.checkpoint import Checkpoint
from fbftl_flwr.models.text_backbone import TextBackbone
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.texts.packing import pack, unpack
from fbftl_flwr.texts.tokens import Tokeniser

# If more of the test texts change on their way to text and back, it is another tokeniser's work.
MOST_ALTERED = 0.1


@dataclass(frozen=True)
class TokenEncoding:
    """The app's inputs are as `TokenLayout` reads them."""

    tokeniser: Tokeniser
    altered: int = 0  # The test texts whose tokens our texts do not give exactly.

    @classmethod
    def infer(
        cls, batches: Sequence[Tensor], network: nn.Module, name: str | None
    ) -> "TokenEncoding":
        """The app is taken to read no more tokens than its widest test batch has."""
        configs = (getattr(part, "config", None) for part in network.modules())
        name = name or next(filter(None, (getattr(own, "name_or_path", "") for own in configs)), "")
        if not name:
            raise InputError("app.tokenizer: name the app's tokeniser, by its hub id or its folder")
        checkpoint = Checkpoint.named(os.path.abspath(name) if os.path.isdir(name) else name)
        with checkpoint.reading("app.tokenizer"):
            widest = max(batch.shape[-1] for batch in batches)
            encoding = cls(tokeniser := Tokeniser(checkpoint.load("AutoTokenizer"), widest))
        rows = [row for batch in batches for row in _rows(batch)]
        altered = sum(tokeniser.ids(tokeniser.text(row)) != row for row in rows)
        if altered > MOST_ALTERED * len(rows):
            raise InputError(
                f"app.tokenizer: that of {name} does not give app.test's tokens for {altered:,} of "
                f"{len(rows):,} texts; name the one that the app uses"
            )
        return replace(encoding, altered=altered)

    def stored(self, tokens: Tensor) -> Tensor:
        return pack([self.tokeniser.text(row) for row in _rows(tokens)])

    def as_loaded(self, samples: Samples) -> Tensor:
        return self._tokens(samples.images, 1)

    def value_range(self, samples: Samples) -> tuple[float, float] | None:
        return None

    def fits(self, tokens: Tensor, shape: Sequence[int]) -> bool:
        return tokens.ndim == 3 and tokens.shape[1] == 2 and not tokens.is_floating_point()

    def edited(self, tokens: Tensor, rows: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """A copy with other texts in those rows, and wider if they need it."""
        new = self._tokens(after, tokens.shape[-1]).to(tokens)
        wider = F.pad(tokens, (0, new.shape[-1] - tokens.shape[-1]))
        wider[:, 0, tokens.shape[-1] :] = self.tokeniser.padding
        return wider.index_put((rows,), new)

    def model(self, network: nn.Module, shape: Sequence[int]) -> TransferModel:
        return split_off_head(TextBackbone(network, self.tokeniser), shape)

    def taking_loaded(self, network: nn.Module) -> nn.Module:
        network = copy.deepcopy(network)
        network.register_forward_pre_hook(_as_keywords, with_kwargs=True)
        return network

    def notes(self) -> list[str]:
        note = f"{self.altered:,} texts of app.test were scored with slightly different tokens."
        return [note] * bool(self.altered)

    def _tokens(self, packed: Tensor, length: int) -> Tensor:
        rows = [self.tokeniser.ids(text) for text in unpack(packed)]
        return torch.stack(self.tokeniser.padded(rows, length), dim=1)


def _rows(tokens: Tensor) -> list[list[int]]:
    return [ids[mask != 0].tolist() for ids, mask in tokens]


def _as_keywords(network: nn.Module, args: Any, options: Any) -> tuple[Any, Any]:
    ids, mask = args[0].unbind(dim=1)
    return (), {"input_ids": ids, "attention_mask": (mask != 0).long()}
