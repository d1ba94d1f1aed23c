"""What the filter and the defence at inference learn on the server, and clients receive."""

from dataclasses import dataclass, replace

from fbftl_flwr.assembly.methods import Methods
from fbftl_flwr.attacks import Backdoor
from fbftl_flwr.attacks.base import KnownModel
from fbftl_flwr.defenses.base import LearnedFilter, LearnsOnServer, SampleFilter
from fbftl_flwr.defenses.deployment import Deployment
from fbftl_flwr.disk import cache
from fbftl_flwr.disk.hashing import Arrays, digest_arrays, prefixed, under
from fbftl_flwr.methods.stages import FILTER, INFERENCE, Stage
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.training.reference import Reference
from fbftl_flwr.training.server_context import ServerContext


@dataclass(frozen=True, eq=False)
class LearnedDefences:
    methods: Methods
    arrays: Arrays  # Each stage's, under its key.

    @classmethod
    def learn(cls, methods: Methods, server: ServerContext) -> "LearnedDefences":
        arrays: Arrays = {}
        for stage in (FILTER, INFERENCE):
            if isinstance(method := methods.of(stage), LearnsOnServer):
                arrays |= prefixed(stage.key, method.learn(server))
        return cls(methods, arrays)

    def digest(self, stage: Stage) -> str | None:
        return cache.key_of(
            self.methods.digest(stage), digest_arrays(under(stage.key, self.arrays))
        )

    def sample_filter(self, reference: Reference) -> SampleFilter | None:
        if isinstance(method := self.methods.filter, LearnedFilter):
            return method.restore(self._of(FILTER), reference)
        return method

    def deployment(self) -> Deployment:
        return Deployment(self.methods.inference, self._of(INFERENCE), self.digest(INFERENCE))

    def for_poisoning(self, backdoor: Backdoor, reference: Reference) -> Backdoor:
        """An attacker who knows the defences aims its poison past the filter, if that looks for
        triggers, and otherwise past the defence at inference."""
        if not backdoor.knows_defences:
            return backdoor
        model = reference.fast
        if guarding := getattr(self.sample_filter(reference), "guarding", None):
            guarded = guarding(model)
            if guarded is not None:
                return replace(backdoor, known=KnownModel(model, guarded, self.digest(FILTER)))
        deployment = self.deployment()
        return replace(
            backdoor, known=KnownModel(model, deployment(model, model), deployment.digest)
        )

    def _of(self, stage: Stage) -> Arrays:
        learned = under(stage.key, self.arrays)
        if not learned and isinstance(self.methods.of(stage), LearnsOnServer):
            raise InputError(f"{stage.key}: it learned nothing; the server must run it too")
        return learned
