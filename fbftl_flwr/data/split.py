"""Public, private and test parts, and the clients' shares of the private one."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fbftl_flwr.data.dataset import Dataset
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.runtime.seeding import derive_rng

TEST_SHARE = 0.2
DIRICHLET_DRAWS = 200


@dataclass(frozen=True, eq=False)
class Split:
    """Three shuffled parts. They share an image only if the data set holds it twice."""

    public: Samples
    private: Samples
    test: Samples


def split_dataset(
    dataset: Dataset,
    seed: int,
    *,
    public_share: float = 0.5,
    public_from_test: int = 0,
    limit: int | None = None,
) -> Split:
    order = torch.from_numpy(derive_rng(seed, "split").permutation(len(dataset.labels)))
    shuffled, is_test = dataset.samples[order], dataset.is_test[order]
    if not is_test.any():
        is_test = torch.arange(len(order)) < max(1, round(TEST_SHARE * len(order)))
    train, test = shuffled[~is_test][:limit], shuffled[is_test]
    if public_from_test:
        if public_from_test >= len(test):
            raise InputError(
                f"data.public_from_test: {public_from_test} leaves none of the {len(test)} "
                "test images to evaluate on"
            )
        return Split(test[:public_from_test], train, test[public_from_test:])
    cut = round(public_share * len(train))
    return Split(train[:cut], train[cut:], test)


def without_copies(
    samples: Samples, hashes: NDArray[np.uint64], unwanted: NDArray[np.uint64]
) -> Samples:
    """`hashes` has one value for each image of the data set that the samples come from."""
    return samples[torch.from_numpy(~np.isin(hashes[samples.ids.numpy()], unwanted))]


def iid_partitions(count: int, clients: int, seed: int) -> list[Tensor]:
    order = torch.from_numpy(derive_rng(seed, "partition").permutation(count))
    return list(order.tensor_split(clients))


def dirichlet_partitions(labels: Tensor, clients: int, alpha: float, seed: int) -> list[Tensor]:
    """Deal each class out in Dirichlet(alpha) shares, drawing again until no client is empty."""
    rng = derive_rng(seed, "partition")
    classes, sizes = np.unique(labels.numpy(), return_counts=True)
    for _ in range(DIRICHLET_DRAWS):
        counts = rng.multinomial(sizes, rng.dirichlet(np.full(clients, alpha), len(classes)))
        if counts.sum(axis=0).all():
            break
    else:
        raise InputError(
            f"data.alpha: {alpha} leaves some of the {clients} clients without images; "
            "raise it or lower clients.count"
        )
    owners = np.empty(len(labels), dtype=np.int64)
    for label, dealt in zip(classes, counts, strict=True):
        owners[labels.numpy() == label] = rng.permutation(np.repeat(np.arange(clients), dealt))
    return owned_partitions(torch.from_numpy(owners), clients)


def owned_partitions(owners: Tensor, clients: int) -> list[Tensor]:
    return list(owners.argsort(stable=True).split(owners.bincount(minlength=clients).tolist()))


def balanced_sample(samples: Samples, count: int) -> Samples:
    """The first few images of every class, `count` in all."""
    by_class = samples.labels.argsort(stable=True)
    ordered = samples.labels[by_class]
    rank = torch.empty_like(by_class)
    rank[by_class] = torch.arange(len(ordered)) - torch.searchsorted(ordered, ordered)
    return samples[rank.argsort(stable=True)[:count]]
