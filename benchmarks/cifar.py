"""The papers' main setting, for the benchmarks that use it."""

from argparse import Namespace

from fbftl_flwr import load_scenario
from fbftl_flwr.assembly.model import build_learner
from fbftl_flwr.assembly.plan import Plan, make_plan
from fbftl_flwr.training.learner import Learner

EXPERIMENT = "fb-ftl-cifar10"


def pretrained(arguments: Namespace, device: str = "cpu") -> tuple[Plan, Learner]:
    plan = make_plan(
        load_scenario(EXPERIMENT, {"data.source": arguments.cifar10, "device": device})
    )
    return plan, build_learner(plan.scenario, plan.pretrainer.model(), plan.data.shared())
