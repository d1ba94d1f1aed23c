"""Several heads on one backbone, as one head whose logits are their votes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fbftl_flwr.aggregators.election import unpack
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.training.closed_form import is_affine
from fbftl_flwr.training.learner import Learner

# How sharply the gradient follows each head's best classes, in deviations of its logits.
SHARPNESS = 2.0


class VotingHead(nn.Sequential):
    """A class's logit is its number of votes, plus less than one to settle ties as `Election`
    does. The server's own head has the casting vote.

    Votes have no gradient, so this passes on that of soft ones, and an attacker is not blinded.
    """

    def __init__(
        self, heads: Sequence[nn.Sequential], casting: nn.Sequential, classes: int
    ) -> None:
        rest = [list(head) for head in (*heads, casting)]
        shared = []
        while len(rest[0]) > 1 and all(_same(own[0], rest[-1][0]) for own in rest):
            shared.append([own.pop(0) for own in rest][-1])
        linear = len(rest[-1]) == 1 and is_affine(rest[-1][0])
        voters = _stacked([own[0] for own in rest]) if linear else _Each(rest)
        super().__init__(*shared, voters)
        self.classes, self.voters = classes, len(heads)
        # Powers of two apart, so that sums of them are exact.
        self._place = 0.5 / 2 ** classes.bit_length()

    def ballots(self, embeddings: Tensor) -> Tensor:
        """The logits for each input and head. The casting head's come last."""
        logits: Tensor = super().forward(embeddings)  # type: ignore[no-untyped-call]
        return torch.unflatten(logits, 1, (self.voters + 1, self.classes))

    def forward(self, embeddings: Tensor) -> Tensor:
        logits = self.ballots(embeddings)
        places = torch.arange(self.classes, device=logits.device)
        chosen = (logits.argmax(dim=2, keepdim=True) == places).float()
        votes: Tensor = chosen[:, :-1].sum(dim=1) + chosen[:, -1] / 2 - self._place * places
        if not embeddings.requires_grad or torch.compiler.is_exporting():
            return votes
        # Standardised, so that no head's scale, however wild, drowns the others.
        tame = logits[:, :-1].nan_to_num(0).clamp(-1e12, 1e12)
        spread = tame.detach().std(dim=2, keepdim=True) + 1e-12
        soft = F.softmax(SHARPNESS * tame / spread, dim=2).sum(dim=1)
        return votes + (soft - soft.detach())


class _Each(nn.ModuleList):
    def __init__(self, heads: Sequence[Sequence[nn.Module]]) -> None:
        super().__init__(nn.Sequential(*layers) for layers in heads)

    def forward(self, embeddings: Tensor) -> Tensor:
        return torch.cat([head(embeddings.clone()) for head in self], dim=1)  # One may edit them.


def _stacked(layers: Sequence[nn.Module]) -> nn.Module:
    states = [layer.state_dict() for layer in layers]
    state = {name: torch.cat([own[name] for own in states]) for name in states[0]}
    outputs, inputs = state["weight"].shape
    stacked = nn.Linear(inputs, outputs, device="meta")
    stacked.load_state_dict(state, assign=True)
    return stacked


def _same(first: nn.Module, second: nn.Module) -> bool:
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


def voting_model(pretrained: TransferModel, heads: Sequence[nn.Sequential]) -> TransferModel:
    head = VotingHead(heads, pretrained.head, pretrained.classes).requires_grad_(False).eval()
    model = TransferModel(pretrained.backbone, head)
    model.frozen, model.training = True, False
    return model


class VotingLearner(Learner):
    """Its `model` also takes the packed arrays of all groups."""

    def model(self, arrays: Arrays) -> TransferModel:
        single = super().model
        heads = [single(own).head for own in unpack(arrays)]
        return voting_model(self.reference.fast, heads) if heads else single(arrays)
