"""What the defences cost, beside the plain work that they add to."""

import copy
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from cifar import EXPERIMENT
from measure import Row, side_by_side

from fbftl_flwr import load_scenario
from fbftl_flwr.assembly.plan import make_plan
from fbftl_flwr.defenses import harden, train_detector
from fbftl_flwr.defenses.detector.training import alarms
from fbftl_flwr.training.pretrain import pretrain
from fbftl_flwr.training.reference import Reference, embed

IMAGES = 256


def run(arguments: Namespace, scratch: Path) -> Iterator[Row]:
    for name in ("convnet", "resnet18"):
        settings = {"data.source": arguments.cifar10, "device": "cpu", "model.name": name}
        plan = make_plan(load_scenario(EXPERIMENT, settings))
        model, samples = plan.pretrainer.initial, plan.data.public[:IMAGES]
        schedule = replace(plan.pretrainer.schedule, epochs=1)
        reference = Reference(copy.deepcopy(model), samples)
        calls = {
            "plain": partial(pretrain, model, samples, schedule),
            "robust": partial(harden, model, samples, schedule),
            "backbone": partial(embed, reference.fast.backbone, samples),
            "detector": partial(alarms, train_detector(reference, samples, steps=1), samples),
        }
        side_by_side(1, **calls)  # Kernels are chosen on the first call.
        yield {"model": name, "images": IMAGES, **side_by_side(3, **calls)}
