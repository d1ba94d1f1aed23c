"""A text network as a backbone: a whole classifier, or an encoder whose tokens are pooled."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fbftl_flwr.images.samples import Samples
from fbftl_flwr.models.head_finding import main_output
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.models.whole_backbone import WholeBackbone, up_to_head
from fbftl_flwr.runtime.cores import spans
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.texts.packing import unpack
from fbftl_flwr.texts.tokens import Tokeniser

CHUNK_TOKENS = 256
PIECE_TOKENS = 384
TEXTS_AT_ONCE = 4096

# From each token's state, and 1 for each token that is no padding.
POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": lambda states, mask: (states * mask).sum(dim=1) / mask.sum(dim=1),
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(dim=1),
    "lasttoken": lambda states, mask: (states * (mask - F.pad(mask[:, 1:], (0, 0, 0, 1)))).sum(1),
}


class TextBackbone(WholeBackbone):
    """Takes packed texts or a list of strings. Its map is the tokens' embeddings."""

    def __init__(self, network: nn.Module, tokeniser: Tokeniser) -> None:
        super().__init__(network.float())
        self.tokeniser = tokeniser

    def extra_repr(self) -> str:
        return repr(self.tokeniser)

    def inputs(self, pixels: Tensor | Sequence[str]) -> Tensor:
        """The token ids and the attention mask, stacked."""
        return self._stacked(self._ids(pixels))

    def run(self, pixels: Tensor) -> Any:
        return self._run(*self.inputs(pixels))

    def forward(self, texts: Tensor | Sequence[str]) -> Tensor:
        return self.from_tokens(*self.inputs(texts))

    def from_tokens(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.standardised(up_to_head(lambda: self._run(ids, mask)))

    def find_map(self, image_shape: Sequence[int]) -> None:
        tables = [layer for layer in self.network.modules() if isinstance(layer, nn.Embedding)]
        self._use_as_map(max(tables, key=lambda table: table.num_embeddings), 1)

    def is_slow(self, image_shape: Sequence[int]) -> bool:
        return True

    def chunk_size(self, image_shape: Sequence[int], at_32_pixels: int) -> int:
        return at_32_pixels

    def chunks(self, samples: Samples) -> Sequence[Tensor]:
        parts = (samples[span].images for span in spans(len(samples), TEXTS_AT_ONCE))
        lengths = (len(ids) for part in parts for ids in self._ids(part))
        return [torch.tensor(positions) for positions, _, _ in _by_length(lengths)]

    def embed_chunk(self, inputs: Tensor) -> Tensor:
        """A text's own length decides the shape of the batch that it is in, so its embedding is
        the same in any company."""
        rows, found = self._ids(inputs), dict[int, Tensor]()
        for positions, count, length in _by_length(map(len, rows)):
            filled = [rows[positions[index % len(positions)]] for index in range(count)]
            features = self.from_tokens(*self._stacked(filled, min(length, self.tokeniser.limit)))
            found |= dict(zip(positions, features, strict=False))
        return torch.stack([found[position] for position in range(len(rows))])

    def pieces(self, inputs: Tensor) -> Sequence[Tensor]:
        """Texts of like length, so that little is spent on padding."""
        lengths, pieces = [len(ids) for ids in self._ids(inputs)], [list[int]()]
        for position in sorted(range(len(lengths)), key=lengths.__getitem__):
            if len(pieces[-1]) * lengths[position] > PIECE_TOKENS:
                pieces.append([])
            pieces[-1].append(position)
        return [torch.tensor(piece) for piece in pieces]

    def _run(self, ids: Tensor, mask: Tensor) -> Any:
        return self.network(input_ids=ids, attention_mask=mask)

    def _ids(self, texts: Tensor | Sequence[str]) -> list[list[int]]:
        if isinstance(texts, str):
            raise TypeError("expected a list of texts, not one text")
        return list(map(self.tokeniser.ids, unpack(texts) if isinstance(texts, Tensor) else texts))

    def _stacked(self, rows: Sequence[Sequence[int]], length: int = 1) -> Tensor:
        return torch.stack(self.tokeniser.padded(rows, length)).to(self.mean.device)


class PooledText(TextBackbone):
    """Its embedding is the tokens' pooled state, brought to length 1."""

    def __init__(self, network: nn.Module, tokeniser: Tokeniser, pooling: str) -> None:
        super().__init__(network, tokeniser)
        self.pooling = pooling

    def from_tokens(self, ids: Tensor, mask: Tensor) -> Tensor:
        states = main_output(self._run(ids, mask)).float()
        pooled = POOLINGS[self.pooling](states, mask[..., None].float())
        return self.standardised(F.normalize(pooled, dim=1))


class OnTokens(nn.Module):
    """A text model behind its tokeniser, which an exported program cannot hold."""

    def __init__(self, model: TransferModel) -> None:
        super().__init__()
        assert isinstance(model.backbone, TextBackbone)
        self.backbone, self.head = model.backbone, model.head

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        logits: Tensor = self.head(self.backbone.from_tokens(input_ids, attention_mask))
        return logits


def tokeniser_of(model: TransferModel) -> Tokeniser:
    if not isinstance(model.backbone, TextBackbone):
        raise InputError("an attack on texts needs a model of texts")
    return model.backbone.tokeniser


def _by_length(lengths: Iterable[int]) -> list[tuple[list[int], int, int]]:
    """Batches: the positions in each, and its full number of rows and of tokens a row."""
    groups = defaultdict(list)
    for position, length in enumerate(lengths):
        step = max(2, 2 ** length.bit_length() // 16)
        groups[max(2, length + -length % step)].append(position)
    batches = []
    for length, positions in sorted(groups.items()):
        count = max(1, CHUNK_TOKENS // length)
        batches += [(positions[span], count, length) for span in spans(len(positions), count)]
    return batches
