"""A client that drops suspect samples before it trains."""

from weakref import WeakKeyDictionary

import torch

from fbftl_flwr.clients.base import Client, Task, TrainingSet
from fbftl_flwr.defenses import ConfidenceFilter, SampleFilter
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.runtime.compute import threads
from fbftl_flwr.runtime.errors import RunError
from fbftl_flwr.training.learner import Examples


class FilteringClient(Client):
    """Filters another client's samples; with RG-FedAvg's rule by default."""

    def __init__(self, client: Client, sample_filter: SampleFilter | None = None) -> None:
        self.client, self.learner = client, client.learner
        self.sample_filter = sample_filter or ConfidenceFilter()
        self._filtered: WeakKeyDictionary[TrainingSet, TrainingSet] = WeakKeyDictionary()

    def training_set(self, task: Task) -> TrainingSet:
        whole = self.client.training_set(task)
        if self.client.evades_filter(task):
            return whole
        if whole not in self._filtered:
            with threads(1):
                kept = torch.as_tensor(
                    self.sample_filter.keep(whole.samples, self.learner.reference)
                )
            if kept.dtype != torch.bool or kept.shape != whole.kept.shape:
                name = type(self.sample_filter).__name__
                raise RunError(f"{name}.keep must return one boolean for each sample")
            examples = whole.examples.select(kept.cpu().nonzero()[:, 0])
            self._filtered[whole] = TrainingSet(whole.samples, kept.cpu(), examples)
        return self._filtered[whole]

    def fit(self, task: Task, examples: Examples) -> Arrays:
        return self.client.fit(task, examples)
