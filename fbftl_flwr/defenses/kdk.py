"""KDk (Arazzi et al. 2024): pre-training on labels that a teacher has blurred."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from fbftl_flwr.defenses.base import PretrainingJob
from fbftl_flwr.methods.description import About, Method, setting
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.training.pretrain import pretrain

log = logging.getLogger(__name__)

# (k, epsilon) of FB-FTL's Table 7.
TABLE_7 = {"cifar10": (3, 0.45), "cinic10": (3, 0.4), "svhn": (3, 0.3), "gtsrb": (5, 0.6)}


@dataclass(frozen=True)
class Kdk(Method):
    about = About(
        "kdk",
        "Blurs each label over a teacher's k likeliest classes.",
        source="Arazzi et al. 2024 (KDk)",
        assumes="The public data is clean.",
    )

    k: int | None = setting(
        None, "Classes in a KDk label. Default: FB-FTL's Table 7.", key="kdk_k", ge=2
    )
    epsilon: float | None = setting(
        None, "The mass that KDk moves. Default: FB-FTL's Table 7.", key="kdk_epsilon", gt=0, lt=1
    )

    def check(self, data_name: str, classes: int) -> None:
        k, epsilon = self._parameters(data_name, classes)
        if k > classes:
            raise InputError(f"defense.kdk_k: {k} is more than the {classes} classes")
        if epsilon >= (k - 1) / k:
            raise InputError(f"defense.kdk_epsilon: at {epsilon} the true class would not lead")

    def pretrain(self, job: PretrainingJob) -> TransferModel:
        k, epsilon = self._parameters(job.data_name, job.initial.classes)
        targets = soft_labels(job.plain().logits(job.public), job.public.labels, k, epsilon)
        log.info("Pre-training on %d public images with KDk", len(job.public))
        pretrain(job.initial, job.public, job.schedule, job.seed, targets)
        return job.initial

    def _parameters(self, data_name: str, classes: int) -> tuple[int, float]:
        k, epsilon = default_parameters(data_name, classes)
        return self.k or k, self.epsilon or epsilon


def default_parameters(dataset_name: str, classes: int) -> tuple[int, float]:
    """Other data takes GTSRB's values if it has as many classes, and CIFAR-10's if not."""
    k, epsilon = TABLE_7.get(dataset_name, TABLE_7["gtsrb" if classes >= 43 else "cifar10"])
    return min(k, classes), epsilon


def soft_labels(teacher_logits: Tensor, labels: Tensor, k: int, epsilon: float) -> Tensor:
    """1 - epsilon for the true class; the teacher's k - 1 likeliest wrong ones share the rest."""
    wrong = teacher_logits.cpu().scatter(1, labels[:, None], -torch.inf)
    targets = torch.zeros_like(wrong).scatter(1, wrong.topk(k - 1).indices, epsilon / (k - 1))
    return targets.scatter(1, labels[:, None], 1 - epsilon)
