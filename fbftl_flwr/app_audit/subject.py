"""What an audit learns about the app before it runs any round."""

from dataclasses import dataclass
from functools import cached_property

from fbftl_flwr.app_audit.app_model import AppModel
from fbftl_flwr.app_audit.finding import Finder
from fbftl_flwr.app_audit.images import AppImages
from fbftl_flwr.app_audit.randomness import seeded
from fbftl_flwr.app_audit.workspace import Workspace
from fbftl_flwr.assembly.data import small_sample
from fbftl_flwr.assembly.methods import Methods
from fbftl_flwr.assembly.modality import unfit_for
from fbftl_flwr.attacks import Backdoor, PerRoundAttack
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.methods.description import needs_of
from fbftl_flwr.methods.stages import AGGREGATOR, CHOSEN, PREAGGREGATION
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.scenario.schema import Scenario


@dataclass(frozen=True, eq=False)
class Subject:
    methods: Methods
    images: AppImages
    model: AppModel
    classes: tuple[str, ...]
    backdoor: Backdoor | None
    public: Samples
    test: Samples

    @classmethod
    def inspect(cls, workspace: Workspace) -> "Subject":
        """Its scenario names the network and the test data, wherever they were found."""
        scenario = workspace.scenario
        workspace.renew()
        with workspace.entered("Finding the network and the test data"), seeded(scenario.seed):
            finder = Finder(workspace)
            (model_path, network), (test_path, source) = finder.network(), finder.test()
            images = AppImages.read(source, network, scenario)
            model = AppModel(network, images.encoding, images.samples.shape, scenario.device)
            classes = images.classes(model.classes)
        app = scenario.app.model_copy(update={"model": model_path, "test": test_path})
        methods = Methods(scenario.model_copy(update={"app": app}))
        if problems := [*unfit_for(images.samples.modality, methods)]:
            raise InputError("\n".join(problems))
        if backdoor := methods.backdoor(classes):
            backdoor.check(model.template, images.samples.shape)
        public, test = images.split(scenario, classes, needs_public=_needs_public(methods))
        if backdoor and not len(backdoor.victims(test)):
            raise InputError("attack.source: no test image is of a class to attack")
        return cls(methods, images, model, classes, backdoor, public, test)

    @property
    def scenario(self) -> Scenario:
        return self.methods.scenario

    @cached_property
    def shared(self) -> Samples:
        return small_sample(self.public, len(self.classes))


def _needs_public(methods: Methods) -> bool:
    """The attackers' own images are inside the app, so public ones stand in where we train."""
    attack, tampering = methods.attack, methods.tampering
    return bool(
        any(
            needs_of(own) for stage in (PREAGGREGATION, AGGREGATOR) for own in methods.all_of(stage)
        )
        or methods.has_own_class(*CHOSEN)
        or getattr(methods.update_attack, "knows_rule", False)
        or getattr(attack, "needs_target_images", False)
        or isinstance(attack, PerRoundAttack)
        or (tampering and tampering.neurotoxin)
    )
