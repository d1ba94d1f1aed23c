"""Choosing the probability under which a view vetoes a class."""

import math

import torch
from torch import Tensor

CANDIDATES = 500
# A veto may put a wrong answer right. Federating would have put some of those right anyway.
RESCUE_WORTH = 0.75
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
        lost, rescued = int((was_right & ~right).sum()), int((right & ~was_right).sum())
        error = math.sqrt(lost + RESCUE_WORTH**2 * rescued + 1)
        cost = (lost - RESCUE_WORTH * rescued + error) / len(labels)
        if cost > budget:
            break
        bound = float((highest[~is_label] >= floor).float().mean())
        if bound + LEAST_RETURN * cost < least:
            best, least = floor, bound + LEAST_RETURN * cost
    return best
