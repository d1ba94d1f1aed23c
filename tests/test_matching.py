"""Every matching of FB-FTL works on a backbone, or is refused before training."""

import pytest
import torch
import torch.nn.functional as F
from support import fused_networks, networks
from support.scenarios import SMALL

from fbftl_flwr import InputError, load_scenario
from fbftl_flwr.assembly.plan import make_plan
from fbftl_flwr.attacks.unfused import Unfused
from fbftl_flwr.training.reference import Reference


def planned(module, network, matching):
    settings = {"model.name": f"{module.__file__}:{network}", "attack.matching": matching}
    settings |= {"attack.placement": "corner", "attack.size": 16, "attack.step_size": 0.05}
    return make_plan(load_scenario(overrides=SMALL | settings))


@pytest.mark.parametrize("matching", ["all-image", "all-batch"])
@pytest.mark.parametrize(
    ("module", "network"),
    [
        (networks, "transformer"),
        (fused_networks, "torchvision_transformer"),
        (fused_networks, "hard_gates"),
    ],
)
def test_all_weights_are_matched_through_fused_operations(module, network, matching):
    plan = planned(module, network, matching)
    reference = Reference(plan.pretrainer.initial, plan.data.shared()[:40], None)
    notes = plan.backdoor.trigger(plan.data.test[:2], reference, seed=0).notes
    assert (notes["last_loss"] < notes["first_loss"]).all()


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True}, {"scale": 0.1, "attn_mask": torch.ones(5, 5).triu().bool()}],
)
def test_plain_forms_give_what_fused_ones_do(options):
    parts = 4 * torch.randn(3, 1, 2, 5, 8, generator=torch.Generator().manual_seed(0))

    def compute():
        return F.hardsigmoid(F.scaled_dot_product_attention(*parts, **options))

    with Unfused():
        plain = compute()
    torch.testing.assert_close(plain, compute())


def test_a_model_without_the_needed_derivative_is_refused_by_the_plan():
    planned(fused_networks, "without_second_derivative", "head")
    with pytest.raises(InputError, match=r"attack\.matching: .* no second derivative"):
        planned(fused_networks, "without_second_derivative", "all-batch")
    with pytest.raises(InputError, match="gradient in its pixels"):
        planned(fused_networks, "without_gradient", "head")
