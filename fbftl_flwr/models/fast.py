"""A frozen backbone made quick: BatchNorm folded, channels last, bfloat16 where it pays."""

import copy
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from fbftl_flwr.models.transfer import Backbone
from fbftl_flwr.runtime.compute import fast_dtype


def accelerate(backbone: Backbone, image_shape: Sequence[int]) -> Backbone:
    """A copy for inference, and for gradients with respect to pixels."""
    plain = copy.deepcopy(backbone).eval().requires_grad_(False)
    fast = copy.deepcopy(plain)
    # Folding goes by the order in which layers were declared, which is only a convention.
    if _fold_batch_norm(fast) and not _agree(plain, fast, image_shape):
        fast = plain
    fast.network.to(fast_dtype(backbone.mean.device), memory_format=torch.channels_last)  # type: ignore[call-overload]
    return fast


def _fold_batch_norm(root: nn.Module) -> bool:
    """torch.fx could trace the true order, but it patches every module in every thread."""
    folded = False
    for parent in list(root.modules()):
        for (_, conv), (name, norm) in pairwise(list(parent.named_children())):
            if type(conv) is not nn.Conv2d or type(norm) is not nn.BatchNorm2d:
                continue
            if norm.running_mean is None or norm.running_var is None:
                continue
            if conv.out_channels == norm.num_features:
                conv.weight, conv.bias = fuse_conv_bn_weights(
                    *(conv.weight, conv.bias, norm.running_mean, norm.running_var),
                    *(norm.eps, norm.weight, norm.bias),
                )
                setattr(parent, name, nn.Identity())
                folded = True
    return folded


def _agree(first: Backbone, second: Backbone, image_shape: Sequence[int]) -> bool:
    probe = torch.rand(1, *image_shape, generator=torch.Generator().manual_seed(0))
    expected, actual = (each.feature_map(probe.to(first.mean.device)) for each in (first, second))
    return bool((expected - actual).norm() <= 1e-2 * expected.norm())
