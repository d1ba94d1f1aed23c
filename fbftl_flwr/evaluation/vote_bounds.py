"""What a vote of heads proves of each scored image."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from fbftl_flwr.aggregators.election import UNKNOWN, Election, Flags, Integers
from fbftl_flwr.defenses.base import Inspects
from fbftl_flwr.defenses.voting_head import VotingHead
from fbftl_flwr.disk import cache
from fbftl_flwr.evaluation.predictor import Predictor
from fbftl_flwr.evaluation.scorer import Scorer
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.runtime.compute import threads
from fbftl_flwr.training.reference import Reference, embed

# A head's best class must lead by this share of its largest logit, or its vote counts as hostile:
# float32 sums differ a little between batch sizes and machines.
ROUNDING = 1e-4


def passes_on_the_vote(predictor: Predictor) -> bool:
    """Whether the deployed module answers with the vote's best class among those that it allows."""
    deployed = predictor.untrained
    narrows = isinstance(deployed, Inspects) and getattr(deployed, "only_rules_out", False)
    return narrows or deployed is predictor.learner.reference.fast


class Bounds:
    """What hostile clients can make of the scored images, given the other groups' votes.

    Scores come from a fast copy of the backbone, often in bfloat16, and users deploy the float32
    one. So each image has two elections, and a proof must hold in both.
    """

    def __init__(self, scorer: Scorer, head: VotingHead, failed: Collection[int]) -> None:
        self._scorer, self._head, self._failed = scorer, head, list(failed)
        self._exact = Predictor(scorer.learner, scorer.predictor.deployment, exact=True)
        labels = scorer.test.labels.numpy()
        withstood = [own.withstood(labels) for own in self._elections(scorer.test)]
        self._withstood = np.minimum(*withstood)
        self._tries: list[tuple[Integers, Election]] = []
        if (triggered := scorer.triggered_set) is not None:
            first = torch.arange(len(triggered.samples)), triggered.samples
            for positions, samples in (first, *triggered.retries):
                self._tries += [(positions.numpy(), own) for own in self._elections(samples)]

    def surely_right(self, hostile: int) -> Flags:
        return np.asarray(self._withstood >= min(hostile, self._head.voters))

    def may_succeed(self, hostile: int) -> Flags:
        """With any of the triggers that were scored on each image."""
        triggered = self._scorer.triggered_set
        assert triggered is not None
        possible = np.zeros(len(triggered.samples), bool)
        for positions, election in self._tries:
            possible[positions] |= election.can_win(triggered.backdoor.target, hostile)
        return possible

    def _elections(self, samples: Samples) -> list[Election]:
        reference = self._scorer.learner.reference
        return [
            self._election(reference.features(samples), self._scorer.predictor.allowed(samples)),
            self._election(_as_deployed(reference, samples), self._exact.allowed(samples)),
        ]

    def _election(self, embeddings: Tensor, allowed: Tensor | None) -> Election:
        with torch.no_grad(), threads(1):
            votes = _clear_votes(self._head.ballots(embeddings))
        votes[:, self._failed] = UNKNOWN
        flags = None if allowed is None else allowed.numpy()
        return Election(votes[:, :-1], self._head.classes, votes[:, -1], flags)


def _as_deployed(reference: Reference, samples: Samples) -> Tensor:
    stored = cache.fetch(
        "embeddings",
        cache.key_of(reference.digest, samples.digest, "as deployed"),
        lambda: {"features": embed(reference.model.backbone, samples, "Proving").cpu().numpy()},
    )
    return torch.from_numpy(stored["features"]).to(reference.device)


def _clear_votes(logits: Tensor) -> Integers:
    best = logits.topk(2, dim=2)
    lead = best.values[..., 0] - best.values[..., 1]
    clear = lead > ROUNDING * best.values.abs().amax(dim=2).clamp_min(1)  # NaN is never clear.
    return torch.where(clear, best.indices[..., 0], UNKNOWN).cpu().numpy()
