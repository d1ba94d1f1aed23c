"""Plug-ins as a user would write them, including broken ones."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from fbftl_flwr.aggregators import Combined
from fbftl_flwr.aggregators.base import ToldAttackers
from fbftl_flwr.methods.description import About, Method, setting


class Stripe:
    def __init__(self, rows=3):
        self.rows = rows

    def apply(self, pixels, labels, context):
        pixels[:, :, : self.rows] = 1
        return pixels


class CrashingAttack(Stripe):
    def __init__(self, members=(0,)):
        super().__init__()
        self.members = members

    def apply(self, pixels, labels, context):
        if context.member and context.member[0] in self.members:
            raise RuntimeError("the attack is broken")
        return super().apply(pixels, labels, context)


class KeepEven:
    def keep(self, samples, reference):
        return samples.labels % 2 == 0


class KeepNothing:
    def keep(self, samples, reference):
        return torch.zeros(len(samples), dtype=torch.bool)


class Faulty:
    """A filter that makes its process misbehave when the environment says so."""

    def keep(self, samples, reference):
        fault = os.environ.get("FAULT")
        if fault in ("SIGKILL", "SIGSTOP"):
            os.kill(os.getpid(), getattr(signal, fault))
        if fault == "raise":
            raise RuntimeError("out of cheese")
        if fault == "nan":
            reference.features(samples).fill_(float("nan"))
        return torch.ones(len(samples), dtype=torch.bool)


class Last:
    """Takes the last sender's update; can fail, die or wait on request."""

    def __init__(self, fault=""):
        self.fault = fault

    def aggregate(self, updates):
        if self.fault == "raise":
            raise RuntimeError("the rule is broken")
        if self.fault == "die":
            os._exit(9)
        if self.fault == "hang":
            Path("hanging").touch()
            time.sleep(600)
        return Combined(updates.matrix[-1], np.eye(len(updates))[-1])


class Classifier(nn.Module):
    """Written like Flower's quick start: functional steps, a shared pool, and dropout."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 32, 3)
        self.pool, self.drop = nn.MaxPool2d(2), nn.Dropout(0.2)
        self.fc = nn.Linear(32 * 6 * 6, 1000)

    def forward(self, x):
        x = self.drop(self.pool(F.relu(self.conv1(x))))
        return self.fc(torch.flatten(self.pool(F.relu(self.conv2(x))), 1))


def bare_backbone():
    return nn.Sequential(nn.Conv2d(1, 8, 5, stride=4), nn.ReLU())


class Still:
    def aggregate(self, updates):
        return Combined(np.zeros(updates.matrix.shape[1]), np.zeros(len(updates)))


class Invisible:
    def apply(self, pixels, labels, context):
        return pixels


@dataclass(frozen=True)
class Quantise(Method):
    """A defence at inference with no gradient."""

    levels: int = setting(4, ge=2)

    def deploy(self, model, pretrained, learned):
        return Quantised(model, self.levels - 1)


class Quantised(nn.Module):
    def __init__(self, model, steps):
        super().__init__()
        self.model, self.steps = model, steps

    def forward(self, pixels):
        return self.model((pixels * self.steps).round() / self.steps)


class Untrained:
    def pretrain(self, job):
        return job.initial


@dataclass(frozen=True)
class DropWorst(ToldAttackers):
    """Averages all but the f updates that do worst on public images."""

    about = About("drop-worst", "", needs=("public",))

    def aggregate(self, updates):
        public = updates.server.public
        logits = [torch.from_numpy(updates.logits(row, public)) for row in updates.matrix]
        losses = [F.cross_entropy(each, public.labels).item() for each in logits]
        shares = np.zeros(len(updates))
        shares[np.argsort(losses)[: -self.attackers]] = 1 / (len(updates) - self.attackers)
        return Combined(shares @ updates.matrix, shares)


class Counting:
    """A rule that keeps its memory in itself."""

    calls = 0

    def aggregate(self, updates):
        self.calls += 1
        shares = np.full(len(updates), 1 / len(updates))
        return Combined(shares @ updates.matrix / self.calls, shares)


class Peeking:
    """An update attack that probes the rule, and then sends what its clients trained."""

    def __init__(self, rows=1):
        self.rows = rows

    def craft(self, seen):
        seen.probe(np.tile(-seen.own, (self.rows, 1)))
        return seen.own


class Recording:
    def craft(self, seen):
        np.savez("seen.npz", honest=seen.honest, own=seen.own, step=seen.probe(seen.own))
        return -seen.own


class AlwaysFirstClass:
    """An update attack on a head of ten classes, whose biases come last."""

    def craft(self, seen):
        return 1e4 * (np.arange(seen.own.shape[1]) == seen.own.shape[1] - 10)
