"""A client that sends class statistics in place of trained weights."""

import torch

from fbftl_flwr.clients.base import Client, Task, TrainingSet
from fbftl_flwr.clients.malicious import MaliciousClient
from fbftl_flwr.disk.hashing import Arrays
from fbftl_flwr.training.closed_form import statistics_of
from fbftl_flwr.training.learner import Examples


class StatisticsClient(Client):
    """Sums up the samples that another client would train on, for a closed-form head."""

    def __init__(self, client: Client) -> None:
        self.client, self.learner = client, client.learner

    def training_set(self, task: Task) -> TrainingSet:
        return self.client.training_set(task)

    def fit(self, task: Task, examples: Examples) -> Arrays:
        embeddings = examples.inputs(torch.arange(len(examples)))
        return statistics_of(self.learner.reference.model, embeddings, examples.labels)

    def claimed_count(self, task: Task, examples: Examples) -> float:
        """Statistics weigh as much as their count, so that is what an attacker scales."""
        attacker = innermost(self)
        if isinstance(attacker, MaliciousClient) and attacker.attacks(task):
            return len(examples) * attacker.tampering.factor(task.clients_per_attacker)
        return len(examples)


def innermost(client: Client) -> Client:
    """The client that holds the samples, inside any that filter them or sum them up."""
    return innermost(client.client) if hasattr(client, "client") else client
