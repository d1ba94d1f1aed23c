"""The server's pre-trained model, from the cache where possible."""

import copy
import logging
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from fbftl_flwr.assembly.data import FederationData
from fbftl_flwr.assembly.given_head import IMAGES, check_given_head, knows_normalisation
from fbftl_flwr.assembly.methods import Methods
from fbftl_flwr.assembly.model import model_identity
from fbftl_flwr.defenses.base import PretrainingJob
from fbftl_flwr.disk import cache
from fbftl_flwr.disk.code_digest import code_digest
from fbftl_flwr.disk.hashing import Arrays, digest_arrays
from fbftl_flwr.methods.stages import PRETRAINING
from fbftl_flwr.models.adapter_scale import scale_adapters
from fbftl_flwr.models.identity import backbone_digest
from fbftl_flwr.models.transfer import TransferModel, load_arrays, to_arrays
from fbftl_flwr.runtime.gpu import upload
from fbftl_flwr.training.checkpoints import checkpointing
from fbftl_flwr.training.pretrain import Schedule, fit, pretrain
from fbftl_flwr.training.reference import Reference

log = logging.getLogger(__name__)

# Data, settings and defences count by their own digests.
COUNTED_ELSEWHERE = (
    "scenario",
    "evaluation",
    "assembly.given_head",
    "assembly.data",
    "assembly.methods",
    "assembly.model",
    "defenses",
)


@dataclass(frozen=True, eq=False)
class Pretrainer:
    methods: Methods
    data: FederationData
    initial: TransferModel

    @property
    def schedule(self) -> Schedule:
        return Schedule(**self.methods.scenario.pretrain.model_dump(exclude={"seed"}))

    def key(self, *, plain: bool = False) -> str | None:
        """With `plain`, that of the model without its pre-training defence."""
        scenario = self.methods.scenario
        return cache.key_of(
            *(code_digest(__name__, without=COUNTED_ELSEWHERE), model_identity(scenario)),
            backbone_digest(self.initial.backbone, self.data.public.shape),
            *(digest_arrays(to_arrays(self.initial.head)), self.data.public.digest),
            *(self.schedule, scenario.pretrain_seed, self._head_only, sorted(self.initial.fixed)),
            "" if plain else self.methods.digest(PRETRAINING),
        )

    def arrays(self) -> Arrays:
        arrays = self._with_head()
        if not self.initial.has_adapters:
            return arrays

        def scaled() -> Arrays:
            scale_adapters(model := self.model(arrays), self.data.public)
            return to_arrays(model, without=[name for name in arrays if ".lora_A." not in name])

        return arrays | cache.fetch("pretrained", cache.key_of(self.key(), "adapters"), scaled)

    def _with_head(self) -> Arrays:
        if not self.schedule.epochs or self.initial.trained_head:
            return to_arrays(self.initial)
        train = self._plain if self.methods.pretraining is None else self._defended
        return _trained(self.key(), train)

    def check(self) -> None:
        """Refuse a given head that does not fit the data. One that fits is remembered."""
        scenario, data = self.methods.scenario, self.data
        samples = data.public if len(data.public) >= len(data.private[:IMAGES]) else data.private
        stated = knows_normalisation(scenario)

        def check() -> Arrays:
            check_given_head(self.initial, samples, knows_normalisation=stated)
            return {}

        if self.initial.trained_head:
            code = code_digest(check_given_head.__module__)
            cache.fetch("pretrained", cache.key_of(code, self.key(), samples.digest, stated), check)

    def model(self, arrays: Arrays | None = None) -> TransferModel:
        """A new model that holds `arrays`, by default the pre-trained ones."""
        model = copy.deepcopy(self.initial)
        load_arrays(model, self.arrays() if arrays is None else arrays)
        return model

    @property
    def _head_only(self) -> bool:
        return self.methods.scenario.model.resolved_weights != "none"

    def _plain(self) -> Arrays:
        model, public = copy.deepcopy(self.initial), self.data.public
        seed = self.methods.scenario.pretrain_seed
        if self._head_only:
            log.info("Fitting a new head on %d public images", len(public))
            features = self._reference(copy.deepcopy(model)).features(public)
            features = model.backbone.fit_scale(features)

            def batch(positions: Tensor, _: object) -> Tensor:
                return features[upload(positions, features.device)]

            fit(model.head, batch, public.labels, self.schedule, seed)
        else:
            log.info("Pre-training on %d public images", len(public))
            pretrain(model, public, self.schedule, seed)
        return to_arrays(model)

    def _defended(self) -> Arrays:
        def plain() -> Reference:
            return self._reference(self.model(_trained(self.key(plain=True), self._plain)))

        assert self.methods.pretraining is not None
        job = PretrainingJob(
            *(copy.deepcopy(self.initial), plain, self.data.public, self.schedule),
            *(self.methods.scenario.pretrain_seed, self.data.name),
        )
        return to_arrays(self.methods.pretraining.pretrain(job))

    def _reference(self, model: TransferModel) -> Reference:
        return Reference(model, self.data.public, model_identity(self.methods.scenario))


def _trained(key: str | None, train: Callable[[], Arrays]) -> Arrays:
    with checkpointing(key):
        return cache.fetch("pretrained", key, train)
