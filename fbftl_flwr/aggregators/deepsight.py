"""DeepSight (Rieger et al. 2022)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fbftl_flwr.aggregators.base import Combined, Updates
from fbftl_flwr.aggregators.clip import clipped_mean
from fbftl_flwr.aggregators.clustering import density_clusters, distances_between, equidistant
from fbftl_flwr.aggregators.linalg import cosines, gram, normalised, row_norms
from fbftl_flwr.aggregators.matrix import Differences, Floats
from fbftl_flwr.methods.description import About, Method

NOISE_SETS = 3
# A diverged model's probabilities are 0, 1 or undefined.
MAX_LOG_RATIO = 50


def output_layer(updates: Updates, classes: int) -> tuple[Floats, Floats]:
    """How far each client moved each output's weights in all, and its change to their bias.

    The weights stand in for a bias that the layer lacks. In a model with no matrix, each value
    counts as an output.
    """
    shapes, spans = updates.layout.shapes, updates.layout.spans
    names = list(shapes)
    matrices = [name for name in names if len(shapes[name]) > 1]
    fitting = [name for name in matrices if shapes[name][0] == classes] or matrices
    last = (fitting or names)[-1]
    outputs = shapes[last][:1] or (1,)
    biases = [name for name in names[names.index(last) + 1 :][:1] if shapes[name] == outputs]
    moved = np.zeros((len(updates), *outputs))
    for name in (last, *biases):
        changes = updates.differences.columns(spans[name])
        moved += [np.abs(own).reshape(*outputs, -1).sum(axis=1, dtype=float) for own in changes]
    return moved, changes


def normalised_energies(moved: Floats) -> Floats:
    """The paper's NEUPs."""
    return np.array([normalised(energies**2) for energies in moved])


def threshold_exceedings(energies: Floats) -> NDArray[np.intp]:
    """How many outputs each client has moved much: few, if its data had few labels."""
    thresholds = max(0.01, 1 / energies.shape[1]) * energies.max(axis=1, keepdims=True)
    counts: NDArray[np.intp] = (energies > thresholds).sum(axis=1)
    return counts


def _log_probabilities(logits: Floats) -> Floats:
    finite = np.nan_to_num(logits.astype(np.float32)).astype(np.float64)
    shifted = finite - finite.max(axis=1, keepdims=True)
    logarithms: Floats = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return logarithms


def probability_ratios(logits: Floats, global_logits: Floats) -> Floats:
    """The paper's DDifs, as (set of random inputs, class)."""
    change = _log_probabilities(logits) - _log_probabilities(global_logits)
    ratios = np.exp(np.minimum(change, MAX_LOG_RATIO))
    means: Floats = ratios.reshape(NOISE_SETS, -1, ratios.shape[1]).mean(axis=1)
    return means


def _apart(distances: Floats) -> Floats:
    """1 for two clients in different clusters. One that is in no cluster is its own."""
    if equidistant(distances):
        return np.zeros(distances.shape)
    labels = density_clusters(distances, 2)
    labels = np.where(labels < 0, -1 - np.arange(len(labels)), labels)
    apart: Floats = np.not_equal.outer(labels, labels).astype(float)
    return apart


@dataclass(frozen=True)
class DeepSight(Method):
    """Suspect the clients that move few outputs. Cluster by the outputs moved, by predictions on
    random inputs and by the output bias, and drop each cluster of which a third is suspect. Clip
    the rest to the median norm of all, and average.

    The paper has 20,000 inputs in each set, and leaves HDBSCAN's settings open.
    """

    about = About(
        "deepsight",
        "Drops clusters of updates that move few outputs, and clips the rest.",
        source="Rieger et al. 2022",
        assumes="Attackers train on fewer labels than honest clients do.",
    )

    noise_inputs: int = 64  # In each set.

    def aggregate(self, updates: Updates) -> Combined:
        rows, norms = updates.differences, row_norms(updates.differences)
        noise = updates.server.noise(NOISE_SETS * self.noise_inputs)
        global_logits = updates.server.logits(updates.model, noise)
        moved, biases = output_layer(updates, global_logits.shape[1])
        energies = normalised_energies(moved)
        exceedings = threshold_exceedings(energies)
        suspect = exceedings <= np.median(exceedings) / 2
        admitted, note = np.ones(len(rows), bool), ""
        if len(rows) < 3 or energies.shape[1] < 3:
            note = "too few updates or outputs to compare; all were admitted"
        elif suspect.any():  # Otherwise every cluster is kept, whatever the clusters are.
            logits = [updates.logits(rows.row(index), noise) for index in range(len(rows))]
            ratios = np.stack([probability_ratios(own, global_logits) for own in logits], axis=1)
            views = (
                np.mean([_apart(distances_between(own, own)) for own in ratios], axis=0),
                _apart(distances_between(energies, energies)),
                _apart(1 - cosines(gram(Differences.of(biases)))),
            )
            together = _apart(np.mean(views, axis=0)) == 0
            admitted = 3 * (together & suspect).sum(axis=1) < together.sum(axis=1)
        return clipped_mean(updates, admitted, norms, float(np.median(norms)), note)
