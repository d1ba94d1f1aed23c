"""FoolsGold (Fung et al. 2020), as its authors run it on deep networks."""

from dataclasses import dataclass

import numpy as np

from fbftl_flwr.aggregators.base import Combined, Layout, Updates
from fbftl_flwr.aggregators.linalg import cosines, gram, normalised, weighted_sum
from fbftl_flwr.aggregators.matrix import Differences, Floats
from fbftl_flwr.methods.description import About, Method


def learning_rates(similarity: Floats) -> Floats:
    """From the cosines between clients' histories to each client's rate in [0, 1]."""
    similarity = similarity - np.diag(np.diag(similarity))
    closest = similarity.max(axis=1)
    pardoned = closest[:, None] < closest[None, :]
    ratio = np.divide(closest[:, None], closest, out=np.ones_like(similarity), where=pardoned)
    scores = np.clip(1 - (similarity * ratio).max(axis=1), 0, 1)
    if scores.max() < 1e-12:
        return np.zeros(len(scores))
    scores = np.clip(scores / scores.max(), 1e-12, 0.99)
    rates: Floats = np.clip(np.log(scores / (1 - scores)) + 0.5, 0, 1)
    return rates


def _last_matrix(layout: Layout) -> slice:
    matrices = [name for name, shape in layout.shapes.items() if len(shape) > 1]
    return layout.spans[matrices[-1]] if matrices else slice(None)


@dataclass(frozen=True)
class FoolsGold(Method):
    """Slow down clients whose summed updates to the last weight matrix look alike.

    The step is sum(rate * update) / n: it is not divided by the sum of the rates.
    """

    about = About(
        "foolsgold",
        "Slows clients whose histories look alike.",
        source="Fung et al. 2020",
        assumes="Attackers resemble each other; honest clients differ.",
    )

    def aggregate(self, updates: Updates) -> Combined:
        state = dict(updates.state)
        rows, span = updates.differences, _last_matrix(updates.layout)
        for index, sender in enumerate(map(str, updates.senders)):
            state[sender] = state.get(sender, 0) + rows.of_rows([index]).columns(span)[0]
        histories = Differences.of([state[str(sender)] for sender in updates.senders])
        rates = learning_rates(cosines(gram(histories)))
        update = weighted_sum(rows, rates / len(updates))
        note = "" if rates.any() else "all histories are alike; the model is unchanged"
        return Combined(update, normalised(rates), note, state)
