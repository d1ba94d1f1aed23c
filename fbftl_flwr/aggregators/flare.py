"""FLARE (Wang et al. 2022)."""

from dataclasses import dataclass

import numpy as np

from fbftl_flwr.aggregators.base import Combined, Updates
from fbftl_flwr.aggregators.linalg import normalised, squared_distances, weighted_sum
from fbftl_flwr.aggregators.matrix import Floats
from fbftl_flwr.methods.description import About, Method, setting


def discrepancies(activations: Floats) -> Floats:
    """MMD² between clients, from (client, input, unit), with the kernel exp(-distance² / units)."""
    clients, inputs, units = activations.shape
    # A diverged model's activations may be infinite or undefined.
    points = np.nan_to_num(activations).astype(np.float64).reshape(-1, units)
    squares = np.square(points).sum(axis=1)
    means = np.zeros((clients, clients))
    for client in range(clients):
        own, later = slice(client * inputs, (client + 1) * inputs), slice(client * inputs, None)
        distances = squares[later, None] + squares[own] - 2 * points[later] @ points[own].T
        kernel = np.exp(-np.maximum(distances, 0) / units).reshape(clients - client, -1)
        means[client, client:] = means[client:, client] = kernel.mean(axis=1)
    return squared_distances(means)


def votes_received(distances: Floats) -> Floats:
    """Each client votes for its floor(n / 2) - 1 nearest others. Those that tie share a vote."""
    count = max(1, len(distances) // 2 - 1)
    others = np.where(np.eye(len(distances), dtype=bool), np.inf, distances)
    last = np.sort(others)[:, count - 1, None]
    tied = np.isclose(others, last, rtol=0, atol=1e-13)
    nearer = (others < last) & ~tied
    left = (count - nearer.sum(axis=1, keepdims=True)) / tied.sum(axis=1, keepdims=True)
    votes: Floats = (nearer + tied * left).sum(axis=0)
    return votes


@dataclass(frozen=True)
class Flare(Method):
    """Weigh each client by softmax(votes / mean votes). Each votes for the models whose last hidden
    layer is nearest its own, on public inputs of one class. Nobody gets weight 0.

    The authors floor the unbiased MMD² at 0. All models see the same inputs, so it is negative for
    similar ones, and they would all tie; this is the biased MMD². Where only the last layer trains,
    the hidden layer tells nothing, and the logits take its place.
    """

    about = About(
        "flare",
        "Weighs by votes among models with similar hidden activations.",
        source="Wang et al. 2022",
        assumes="The server has clean data, and no update is oversized.",
        needs=("public",),
    )

    images: int = setting(
        32, "The most public images on which FLARE compares models.", key="flare_images", ge=1
    )

    def aggregate(self, updates: Updates) -> Combined:
        rows, server, note = updates.differences, updates.server, ""
        inputs, clients = server.of_one_class(self.images), range(len(rows))
        outputs = [server.hidden(updates.model_after(rows.row(i)), inputs) for i in clients]
        if all(np.array_equal(own, outputs[0]) for own in outputs):
            outputs = [updates.logits(rows.row(i), inputs) for i in clients]
            note = "all hidden layers are alike; the logits were compared"
        votes = votes_received(discrepancies(np.array(outputs)))
        shares = normalised(np.exp((votes - votes.max()) / votes.mean()))
        return Combined(weighted_sum(rows, shares), shares, note)
