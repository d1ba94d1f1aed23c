"""Holding out whole groups of images that look alike, such as the frames of one video.

A random choice leaves near copies on both sides, so the held-out images flatter a model. Groups
are harder than typical images, and noisier, so what is calibrated on them needs a margin.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fbftl_flwr.images.samples import Samples
from fbftl_flwr.methods.defaults import LOOK_ALIKES
from fbftl_flwr.runtime.seeding import derive_rng

FEWEST_GROUPS = 5  # In a class, so that holding one out leaves most of it to train on.
MOST_COMPARED = 3000  # Clustering is quadratic, so a larger class is first cut by brightness.
CELLS = 6


def look_alikes_aside(samples: Samples, count: int, seed: int) -> tuple[Samples, Samples]:
    """The rest, and `count` images in which each group's are side by side."""
    rng, looks = derive_rng(seed, "look-alikes"), _looks(samples)
    turns = torch.empty(len(samples), dtype=torch.float64)
    for label in samples.labels.unique():
        members = (samples.labels == label).nonzero()[:, 0]
        members = members[looks[members, -1].argsort(stable=True)]
        for part in members.tensor_split(-(-len(members) // MOST_COMPARED)):
            groups = _groups(looks[part])
            # Evenly spaced, so that each class gives up about the same share.
            own = (rng.permutation(total := groups.max() + 1) + rng.random()) / total
            turns[part] = torch.from_numpy(own[groups])
    order = turns.argsort(stable=True)
    return samples[order[count:].sort().values], samples[order[:count]]


def _groups(looks: Tensor) -> np.typing.NDArray[np.int32]:
    from scipy.cluster.hierarchy import fcluster, ward

    if len(looks) < 2:
        return np.zeros(1, np.int32)
    wanted = max(FEWEST_GROUPS, len(looks) // LOOK_ALIKES)
    groups: np.typing.NDArray[np.int32] = fcluster(ward(looks.numpy()), wanted, "maxclust") - 1
    return groups


def _looks(samples: Samples) -> Tensor:
    """Coarse edges, tints and brightness, on a logarithmic scale. Overall brightness comes last.

    They are whole numbers, so that a server and its clients on other machines find the same groups.
    """
    logarithm = (torch.arange(4.0, 260.0, dtype=torch.float64).log() * 64).round()
    parts = []
    for index in torch.arange(len(samples)).split(max(1, 2**22 // np.prod(samples.shape).item())):
        cells = F.adaptive_avg_pool2d(logarithm[samples[index].images.long()], CELLS).round()
        grey = cells.mean(dim=1, keepdim=True).round()
        edges = grey.diff(dim=2), grey.diff(dim=3)
        found = (*edges, 2 * (cells - grey), (0.3 * grey).round(), grey.mean(dim=(2, 3)).round())
        parts.append(torch.cat([own.flatten(1) for own in found], dim=1))
    return torch.cat(parts)
