"""KDk (Arazzi et al. 2024): pre-training on labels that a teacher has blurred."""

import torch
from torch import Tensor

# (k, epsilon) of FB-FTL's Table 7.
TABLE_7 = {"cifar10": (3, 0.45), "cinic10": (3, 0.4), "svhn": (3, 0.3), "gtsrb": (5, 0.6)}


def default_parameters(dataset_name: str, classes: int) -> tuple[int, float]:
    """Other data takes GTSRB's values if it has as many classes, and CIFAR-10's if not."""
    k, epsilon = TABLE_7.get(dataset_name, TABLE_7["gtsrb" if classes >= 43 else "cifar10"])
    return min(k, classes), epsilon


def soft_labels(teacher_logits: Tensor, labels: Tensor, k: int, epsilon: float) -> Tensor:
    """1 - epsilon for the true class; the teacher's k - 1 likeliest wrong ones share the rest."""
    wrong = teacher_logits.cpu().scatter(1, labels[:, None], -torch.inf)
    targets = torch.zeros_like(wrong).scatter(1, wrong.topk(k - 1).indices, epsilon / (k - 1))
    return targets.scatter(1, labels[:, None], 1 - epsilon)
