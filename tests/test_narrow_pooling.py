import copy

import pytest
import torch
from torch import nn

from fbftl_flwr.models.narrow_pooling import widen_pooling


@pytest.mark.parametrize(
    "pool", [nn.MaxPool2d(2), nn.MaxPool2d(2, ceil_mode=True), nn.MaxPool2d(3, 2, padding=1)]
)
@pytest.mark.parametrize(("channels", "widened"), [(6, True), (2, True), (16, False)])
def test_values_and_gradients_are_pytorchs_own_ties_included(pool, channels, widened):
    generator = torch.Generator().manual_seed(0)
    maps = torch.randint(4, (33, channels, 21, 24), generator=generator).bfloat16()
    maps = maps.contiguous(memory_format=torch.channels_last).requires_grad_()
    widen_pooling(fast := copy.deepcopy(pool))
    ours, plain = fast(maps), pool(maps)
    assert ("MaxPool" not in ours.grad_fn.name()) == widened
    ours, plain = ours.sub_(2).relu_(), plain.sub_(2).relu_()  # A next layer may work in place.
    assert torch.equal(ours, plain) and ours.stride() == plain.stride()
    error = torch.randint(-8, 8, plain.shape, generator=generator).bfloat16()
    assert torch.equal(*(torch.autograd.grad(own, maps, error)[0] for own in (ours, plain)))
