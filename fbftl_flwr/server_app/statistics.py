"""The server's side of a closed-form head."""

from collections.abc import Sequence
from typing import Any

import torch

from fbftl_flwr.aggregators import Mean
from fbftl_flwr.aggregators.base import Sender
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.runtime.errors import RunError
from fbftl_flwr.training import closed_form
from fbftl_flwr.training.server_context import ServerContext
from fbftl_flwr.wire.checks import BadReplyError, check_values
from fbftl_flwr.wire.combine import Reply
from fbftl_flwr.wire.groups import StrictCombiner

Weighted = list[tuple[Arrays, float]]


def public_statistics(server: ServerContext) -> Weighted:
    if not len(public := server.public):
        return []
    reference = server.reference
    found = closed_form.statistics_of(reference.model, reference.features(public), public.labels)
    return [(found, len(public))]


class StatisticsCombiner(StrictCombiner):
    """Fits the last layer to the public statistics and those of one round's replies."""

    def __init__(self, server: ServerContext, public: Weighted, **options: Any) -> None:
        super().__init__(Mean(), **options)
        found = closed_form.last_layer(server.reference.model)
        assert found is not None
        self._name, self._blank = found[0], closed_form.blank_statistics(found[1])
        self._public, self._prior = public, closed_form.PRIOR_SAMPLES[server.public.modality.name]

    def combine(
        self, server_round: int, model: Arrays, sampled: Sequence[Sender], replies: Sequence[Reply]
    ) -> Arrays:
        _, accepted = self.screen(server_round, self._blank, sampled, replies, _check)
        record = self.history[-1]
        parts = [(accepted[sender], count) for sender, count in record.counts.items()]
        try:
            weight, bias = closed_form.fit_layer([*self._public, *parts], self._prior)
            layer = {f"{self._name}.weight": weight.numpy(), f"{self._name}.bias": bias.numpy()}
            check_values(layer)
        except (torch.linalg.LinAlgError, BadReplyError) as error:  # type: ignore[attr-defined]
            raise RunError(f"Round {server_round}: no head fits the statistics") from error
        total = sum(record.counts.values())
        record.shares = {sender: count / total for sender, count in record.counts.items()}
        return model | layer


def _check(statistics: Arrays, blank: Arrays) -> None:
    if problem := closed_form.impossibility(statistics):
        raise BadReplyError(problem)
