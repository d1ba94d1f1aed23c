"""One of our aggregation rules around the app's strategy."""

from typing import Any

import torch
from torch.utils.data import TensorDataset

from fbftl_flwr.app_audit.array_names import ArrayNames
from fbftl_flwr.app_audit.subject import Subject
from fbftl_flwr.assembly.methods import Methods
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.methods.stages import AGGREGATOR, PREAGGREGATION
from fbftl_flwr.strategies import Robust
from fbftl_flwr.training.learner import LocalSettings
from fbftl_flwr.training.module_server import ModuleServer


class AppServer(ModuleServer):
    """For the rules that run a model on public images."""

    def __init__(self, subject: Subject, names: ArrayNames) -> None:
        self.names, public, clients = names, subject.shared, subject.scenario.clients
        if not len(public):  # A rule that asks for none may still draw noise over their range.
            public = Samples.of(public.modality.extremes(public.shape), torch.zeros(2))
        encoding = subject.images.encoding
        super().__init__(
            encoding.taking_loaded(subject.model.network),
            TensorDataset(encoding.as_loaded(public), public.labels),
            LocalSettings(
                clients.epochs, clients.batch_size, clients.learning_rate, clients.momentum
            ),
        )

    def _own_names(self, arrays: Arrays) -> dict[str, str]:
        return {key: self.names.own[key] for key in arrays}

    def __deepcopy__(self, memo: object) -> "AppServer":
        return self  # It holds no state, and attackers copy the strategy for each probe.


def hardened(strategy: Any, subject: Subject, names: ArrayNames) -> Any:
    """The strategy itself, if the scenario chooses no rule."""
    methods = Methods(subject.scenario)  # A new rule, which remembers no other run.
    if subject.scenario.defense.aggregator == AGGREGATOR.off and not methods.all_of(PREAGGREGATION):
        return strategy
    parameters = dict(subject.model.network.named_parameters(remove_duplicate=False))
    return Robust(
        strategy,
        methods.aggregator,
        buffers=[key for key, name in names.own.items() if name not in parameters],
        seed=subject.scenario.seed,
        server=AppServer(subject, names),
    )
