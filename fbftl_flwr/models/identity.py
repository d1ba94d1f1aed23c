"""What decides a model's outputs, for cache keys."""

from collections.abc import Sequence

import torch

from fbftl_flwr.disk import cache
from fbftl_flwr.disk.code_digest import code_digest, modules_defining
from fbftl_flwr.disk.hashing import digest_arrays
from fbftl_flwr.models.transfer import Backbone, to_arrays
from fbftl_flwr.runtime.compute import fast_dtype, threads


def backbone_digest(backbone: Backbone, image_shape: Sequence[int]) -> str | None:
    """Its weights, its layers' code, and its answer to one input, which also shows what the code
    read from elsewhere. The backbone must be in evaluation mode."""
    device = backbone.mean.device
    with torch.no_grad(), threads(1):
        answer = backbone(backbone.probe(1, image_shape))
    return cache.key_of(
        code_digest(*modules_defining(*backbone.modules())),
        *(repr(backbone), digest_arrays(to_arrays(backbone) | {"": answer.cpu().numpy()})),
        *(device.type, fast_dtype(device)),
    )
