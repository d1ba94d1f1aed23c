"""The server's pre-trained model, from the cache where possible."""

import copy
import logging
from dataclasses import dataclass, replace
from typing import NamedTuple

from fbftl_flwr.assembly.data import FederationData
from fbftl_flwr.assembly.model import model_identity
from fbftl_flwr.defenses import harden, kdk
from fbftl_flwr.disk import cache
from fbftl_flwr.disk.code_digest import code_digest
from fbftl_flwr.disk.hashing import Arrays, digest_arrays
from fbftl_flwr.models.identity import backbone_digest
from fbftl_flwr.models.transfer import TransferModel, load_arrays, to_arrays
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.training.pretrain import Schedule, fit, pretrain
from fbftl_flwr.training.reference import Reference

log = logging.getLogger(__name__)


class Blur(NamedTuple):
    """KDk's settings."""

    k: int
    epsilon: float


class Hardening(NamedTuple):
    epochs: int


Defence = Blur | Hardening | None


@dataclass(frozen=True, eq=False)
class Pretrainer:
    scenario: Scenario
    data: FederationData
    initial: TransferModel
    defence: Defence

    @property
    def schedule(self) -> Schedule:
        return Schedule(**self.scenario.pretrain.model_dump(exclude={"seed"}))

    def key(self, defence: Defence) -> str | None:
        # The data and the settings count by their values, and a defence only if it is chosen.
        unused = ["scenario", "assembly.data", "assembly.model", *["defenses"] * (not defence)]
        return cache.key_of(
            *(code_digest(__name__, without=unused), model_identity(self.scenario)),
            backbone_digest(self.initial.backbone, self.data.public.shape),
            *(digest_arrays(to_arrays(self.initial.head)), self.data.public.digest),
            *(self.schedule, self.scenario.pretrain_seed, repr(defence), self._head_only),
        )

    def model(self) -> TransferModel:
        return self._trained(self.defence) if self.schedule.epochs else copy.deepcopy(self.initial)

    @property
    def _head_only(self) -> bool:
        return self.scenario.model.resolved_weights != "none"

    def _trained(self, defence: Defence) -> TransferModel:
        model = copy.deepcopy(self.initial)
        load_arrays(
            model, cache.fetch("pretrained", self.key(defence), lambda: self._train(defence))
        )
        return model

    def _train(self, defence: Defence) -> Arrays:
        model, public = copy.deepcopy(self.initial), self.data.public
        seed, identity = self.scenario.pretrain_seed, model_identity(self.scenario)
        if self._head_only:
            log.info("Fitting a new head on %d public images", len(public))
            features = Reference(copy.deepcopy(model), public, identity).features(public)
            fit(model.head, lambda index, _: features[index], public.labels, self.schedule, seed)
            return to_arrays(model)
        if isinstance(defence, Hardening):
            model = self._trained(None)
            log.info("Hardening the model against patches")
            harden(model, public, replace(self.schedule, epochs=defence.epochs), seed)
            return to_arrays(model)
        targets = None
        if defence:  # The teacher is the model that plain pre-training gives.
            teacher = Reference(self._trained(None), public, identity)
            targets = kdk.soft_labels(teacher.logits(public), public.labels, *defence)
        log.info("Pre-training on %d public images%s", len(public), " with KDk" if defence else "")
        pretrain(model, public, self.schedule, seed, targets)
        return to_arrays(model)
