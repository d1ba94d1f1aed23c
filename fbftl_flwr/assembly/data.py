"""A scenario's images: the public part, the test part and each client's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fbftl_flwr.assembly.model import model_spec
from fbftl_flwr.data.columns import Columns
from fbftl_flwr.data.dataset import Dataset, normalised_name, sorted_names
from fbftl_flwr.data.look_alikes import look_alikes_aside
from fbftl_flwr.data.sources import load_dataset
from fbftl_flwr.data.split import (
    balanced_sample,
    dirichlet_partitions,
    iid_partitions,
    owned_partitions,
    split_dataset,
    without_copies,
)
from fbftl_flwr.disk.hashing import digest_arrays, digest_of
from fbftl_flwr.images.modality import TEXTS
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.methods.description import Need, needs_of
from fbftl_flwr.methods.stages import FILTER, INFERENCE, REPAIR
from fbftl_flwr.models.external import expected_inputs
from fbftl_flwr.runtime.errors import InputError, brief
from fbftl_flwr.scenario.methods import create
from fbftl_flwr.scenario.schema import Scenario, suggest

# The sample of public images that clients use, for CORAL and for the attacker.
SHARED_IMAGES = 1024
SHARED_BYTES = 64 * 2**20
CALIBRATION_IMAGES = 1000
# Those come in groups of look-alikes, so more are needed.
UNRELATED_CALIBRATION_IMAGES = 2500

Loader = Callable[..., Dataset]


class _TooFewImagesError(InputError):
    pass


@dataclass(frozen=True, eq=False)
class FederationData:
    name: str
    source_digest: str
    classes: tuple[str, ...]
    public: Samples
    calibration: Samples  # Public too, but never trained on.
    private: Samples
    test: Samples
    partitions: list[Tensor]
    test_hashes: NDArray[np.uint64]
    test_copies: int = 0  # Copies of test images that were kept out of training.
    warnings: tuple[str, ...] = ()

    def client(self, partition: int) -> Samples:
        return self.private[self.partitions[partition]]

    def shared(self) -> Samples:
        return small_sample(self.public, len(self.classes))

    @cached_property
    def split_digest(self) -> str:
        """Equal in two processes only if they put the same images in every part."""
        shares = {
            "positions": torch.cat(self.partitions).numpy(),
            "sizes": np.array([len(share) for share in self.partitions], dtype=np.int64),
        }
        parts = (self.public, self.calibration, self.private, self.test)
        return digest_of([part.digest for part in parts], digest_arrays(shares))


def small_sample(samples: Samples, classes: int) -> Samples:
    """A class-balanced sample that is small enough to keep in memory and to send."""
    fitting = SHARED_BYTES // torch.Size(samples.shape).numel()
    chosen = balanced_sample(samples, max(classes, min(SHARED_IMAGES, fitting)))
    return Samples.of(chosen.images, chosen.labels)


def load_source(
    scenario: Scenario, load: Loader = load_dataset, *, size: int | None = None
) -> Dataset:
    """`size` overrides the scenario's, for a client that must match its server's images."""
    data, inputs = scenario.data, expected_inputs(model_spec(scenario))
    dataset = load(
        data.source,
        texts=inputs.modality is TEXTS,
        size=size or data.size,
        fallback_size=inputs.size,
        framing=inputs.framing,
        by_client=data.partition == "natural",
        columns=Columns(
            data.input_column, data.label_column, data.client_column, data.split_column
        ),
    )
    return _in_order_of(inputs.classes, dataset)


def _in_order_of(head: Sequence[str], dataset: Dataset) -> Dataset:
    """A head that names the data's very classes decides their order."""
    own = {name.casefold(): name for name in dataset.classes}
    if len(own) < len(dataset.classes) or sorted(name.casefold() for name in head) != sorted(own):
        return dataset
    order = [own[name.casefold()] for name in head]
    return dataset.conformed(order, dataset.images.shape[0], "data.source")


def federation_data(
    scenario: Scenario, source: Dataset, load: Loader = load_dataset
) -> FederationData:
    data, seed, dataset = scenario.data, scenario.pretrain_seed, source
    separate = None
    if data.public:
        columns = Columns(data.input_column, data.label_column)  # It need name no client or split.
        separate = load(
            data.public,
            texts=source.samples.modality is TEXTS,
            size=source.images.shape[-1],
            framing=expected_inputs(model_spec(scenario)).framing,
            columns=columns,
            key="data.public",
        )
        dataset, separate = _with_common_classes(source, separate)
    has_share = scenario.pretrain.epochs and separate is None
    split = split_dataset(
        dataset,
        seed,
        public_share=data.public_share if has_share else 0.0,
        public_from_test=data.public_from_test,
        limit=data.limit,
    )
    public = split.public if separate is None else separate.training_part(seed)
    for lacking in data.public_lacks:
        public = public[public.labels != class_index(dataset.classes, lacking, "data.public_lacks")]
    private, test = split.private, split.test
    if held := scenario.evaluation.holdout:
        private, test = private[held:], private[:held]
    if len(dataset.classes) < 2:
        raise InputError(f"data.source: it has only one class, {dataset.classes[0]!r}")
    # Copies go after the split, so that they change nothing for data that has none.
    test_hashes, before = dataset.hashes[test.ids.numpy()], len(public) + len(private)
    public = without_copies(public, (separate or dataset).hashes, test_hashes)
    private = without_copies(private, dataset.hashes, test_hashes)
    copies = before - len(public) - len(private)
    with _blaming_copies(copies):
        public, calibration = _set_calibration_aside(scenario, public)
        partitions = _partition(scenario, dataset, private)
    warnings = source.warnings + (() if separate is None else separate.warnings)
    if copies:
        warnings += (
            f"Copies of test {test.modality.name} were kept out of training: {copies:,} in all.",
        )
    return FederationData(
        *(dataset.name, source.digest, dataset.classes, public, calibration, private, test),
        partitions=partitions,
        test_hashes=test_hashes,
        test_copies=copies,
        warnings=warnings,
    )


@contextmanager
def _blaming_copies(copies: int) -> Iterator[None]:
    try:
        yield
    except _TooFewImagesError as error:
        if not copies:
            raise
        raise InputError(
            f"{error}. {copies:,} copies of test images were kept out of training; "
            "use training images that differ from the test images"
        ) from error


def _set_calibration_aside(scenario: Scenario, public: Samples) -> tuple[Samples, Samples]:
    stages = FILTER, REPAIR, INFERENCE
    needs = {need for stage in stages for need in needs_of(create(scenario, stage))}
    cut = len(public) - _calibration_size(scenario, len(public), needs)
    if scenario.pretrain.epochs and cut < 2:
        key = "data.public" if scenario.data.public else "data.source"
        raise _TooFewImagesError(
            f"{key}: {cut} public {public.modality.name} are too few to pre-train on"
        )
    if "unrelated calibration" in needs:
        return look_alikes_aside(public, len(public) - cut, scenario.pretrain_seed)
    return public[:cut], public[cut:]


def _calibration_size(scenario: Scenario, public: int, needs: set[Need]) -> int:
    if (asked := scenario.data.calibration) is None:
        unrelated = "unrelated calibration" in needs
        most = UNRELATED_CALIBRATION_IMAGES if unrelated else CALIBRATION_IMAGES
        return min(most, -(-public // 5)) if "calibration" in needs else 0
    if asked > public - 2:
        raise _TooFewImagesError(
            f"data.calibration: {asked} leaves too few of the {public} public images"
        )
    return asked


def _with_common_classes(source: Dataset, public: Dataset) -> tuple[Dataset, Dataset]:
    if not set(source.classes) & set(public.classes):
        raise InputError("data.public: it has no class name in common with data.source")
    if public.images.digest == source.images.digest:
        raise InputError("data.public: it is the same data as data.source")
    every = {*source.classes, *public.classes}
    classes = source.classes if len(every) == len(source.classes) else sorted_names(every)
    channels = max(source.images.shape[0], public.images.shape[0])
    return (
        source.conformed(classes, channels, "data.source"),
        public.conformed(classes, channels, "data.public"),
    )


def _partition(scenario: Scenario, dataset: Dataset, private: Samples) -> list[Tensor]:
    count = scenario.clients.count
    if len(private) < count:
        raise _TooFewImagesError(
            f"clients.count: {count} clients, but only {len(private)} private "
            f"{private.modality.name}"
        )
    if scenario.data.partition == "iid":
        return iid_partitions(len(private), count, scenario.seed)
    if scenario.data.partition == "dirichlet":
        return dirichlet_partitions(private.labels, count, scenario.data.alpha, scenario.seed)
    present = dataset.owners[~dataset.is_test].unique()
    if any(not dataset.owner_names[owner] for owner in present):
        raise InputError(
            "data.partition: natural needs CLIENT/CLASS/image folders, or a client in every row"
        )
    if len(present) != count:
        raise InputError(
            f"clients.count: the data has {len(present)} clients; set clients.count={len(present)}"
        )
    return owned_partitions(torch.searchsorted(present, dataset.owners[private.ids]), count)


def class_index(classes: Sequence[str], value: int | str, key: str) -> int:
    if isinstance(value, int):
        if not 0 <= value < len(classes):
            raise InputError(
                f"{key}: {value} is not an index into the {len(classes)} classes; "
                "a class name goes in quotes"
            )
        return value
    name = normalised_name(value)
    if name not in classes:
        raise InputError(f"{key}: there is no class {name!r}; {brief(suggest(name, classes))}")
    return classes.index(name)
