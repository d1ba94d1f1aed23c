"""Choosing the probability under which a view vetoes a class."""

import math

import torch
from torch import Tensor

from fbftl_flwr.methods.defaults import LOOK_ALIKES

CANDIDATES = 500
# A veto may put a wrong answer right. Federating would have put some of those right anyway,
# and its other gains are partly lost to refusals.
RESCUE_WORTH = 0.5
# A point of accuracy must take at least this many points off the mean bound.
LEAST_RETURN = 0.5


def fewest_images(budget: float) -> int:
    """With fewer, a floor that vetoes no right answer among them may still cost too much."""
    return math.ceil(1 / budget)


def choose_floor(probabilities: Tensor, logits: Tensor, labels: Tensor, budget: float) -> float:
    """The floor that proves most, at a cost that stays one standard error within the budget.

    `probabilities` are the views', and `logits` the pre-trained model's, on held-out images.
    """
    lowest, highest = probabilities.aminmax(dim=1)
    is_label = labels[:, None] == torch.arange(logits.shape[1])
    of_labels, was_right = lowest[is_label], logits.argmax(dim=1) == labels
    shares = torch.linspace(0, 1, CANDIDATES, dtype=of_labels.dtype)
    best, least = 0.0, math.inf
    for floor in of_labels.quantile(shares, interpolation="lower").unique().tolist():
        answers = logits.masked_fill(lowest < floor, -torch.inf).argmax(dim=1)
        right = (answers == labels) & (of_labels >= floor)
        costs = (was_right & ~right).double() - RESCUE_WORTH * (right & ~was_right)
        cost = (float(costs.sum()) + _standard_error(costs)) / len(labels)
        if cost > budget:
            break
        bound = float((highest[~is_label] >= floor).float().mean())
        if bound + LEAST_RETURN * cost < least:
            best, least = floor, bound + LEAST_RETURN * cost
    return best


def _standard_error(costs: Tensor) -> float:
    """Of their sum. Look-alikes lie side by side, and tend to be lost together."""
    runs = torch.stack([run.sum() for run in (costs - costs.mean()).split(LOOK_ALIKES)])
    return math.sqrt(max(float(runs.square().sum()), float(costs.square().sum())) + 1)
