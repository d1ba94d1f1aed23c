"""A frozen backbone made quick: BatchNorm folded, channels last, bfloat16 where it pays."""

import copy
from collections.abc import Sequence
from itertools import pairwise

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from fbftl_flwr.models.narrow_pooling import widen_pooling
from fbftl_flwr.models.transfer import Backbone
from fbftl_flwr.models.whole_backbone import WholeBackbone
from fbftl_flwr.runtime.compute import fast_dtype


def accelerate(backbone: Backbone, image_shape: Sequence[int]) -> Backbone:
    """A copy for inference, and for gradients with respect to pixels."""
    plain = copy.deepcopy(backbone).eval().requires_grad_(False)
    fast = copy.deepcopy(plain)
    # Folding goes by the order in which layers were declared, which is only a convention.
    if _fold_batch_norm(fast) and not _agree(plain, fast, image_shape, 0.01):
        fast = plain
    # Someone else's code may insist on float32, or compute in a way that rounding spoils.
    exact = copy.deepcopy(fast) if isinstance(fast, WholeBackbone) else None
    fast.network.to(fast_dtype(backbone.mean.device))
    fast.set_channels_last(fast.channels_last)
    widen_pooling(fast)
    return fast if exact is None or _agree(exact, fast, image_shape, 0.05) else exact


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


def _agree(first: Backbone, second: Backbone, image_shape: Sequence[int], within: float) -> bool:
    expected = first(probe := first.probe(1, image_shape))
    try:
        return bool((expected - second(probe)).norm() <= within * expected.norm())
    except (RuntimeError, TypeError):
        return False
