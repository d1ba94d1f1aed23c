"""A scenario's images: the public part, the test part and each client's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fbftl_flwr.assembly.model import model_spec
from fbftl_flwr.data.columns import Columns
from fbftl_flwr.data.dataset import Dataset, normalised_name, sorted_names
from fbftl_flwr.data.sources import load_dataset
from fbftl_flwr.data.split import (
    balanced_sample,
    dirichlet_partitions,
    iid_partitions,
    owned_partitions,
    split_dataset,
)
from fbftl_flwr.errors import InputError, brief
from fbftl_flwr.models.external import expected_inputs
from fbftl_flwr.samples import Samples
from fbftl_flwr.scenario.schema import Scenario, suggest

# The sample of public images that is sent to clients, for CORAL and for the attacker.
SHARED_IMAGES = 1024
SHARED_BYTES = 64 * 2**20
CALIBRATION_IMAGES = 1000

Loader = Callable[..., Dataset]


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
    test_copies: int = 0  # Copies of test images that were kept out of training.
    warnings: tuple[str, ...] = ()

    def client(self, partition: int) -> Samples:
        return self.private[self.partitions[partition]]

    def shared(self) -> Samples:
        fitting = SHARED_BYTES // torch.Size(self.public.shape).numel()
        chosen = balanced_sample(self.public, max(len(self.classes), min(SHARED_IMAGES, fitting)))
        return Samples.of(chosen.images, chosen.labels)


def load_source(
    scenario: Scenario, load: Loader = load_dataset, *, size: int | None = None
) -> Dataset:
    """`size` overrides the scenario's, for a client that must match its server's images."""
    data = scenario.data
    return load(
        data.source,
        size=size or data.size,
        fallback_size=expected_inputs(model_spec(scenario)).size,
        by_client=data.partition == "natural",
        columns=Columns(
            data.input_column, data.label_column, data.client_column, data.split_column
        ),
    )


def federation_data(
    scenario: Scenario, source: Dataset, load: Loader = load_dataset
) -> FederationData:
    data, seed, dataset = scenario.data, scenario.pretrain_seed, source
    separate = None
    if data.public:
        columns = Columns(data.input_column, data.label_column)  # It need name no client or split.
        separate = load(
            data.public, size=source.images.shape[-1], columns=columns, key="data.public"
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
    kept_out = _calibration_size(scenario, len(public))
    public, calibration = public[: len(public) - kept_out], public[len(public) - kept_out :]
    private, test = split.private, split.test
    if held := scenario.evaluation.holdout:
        private, test = private[held:], private[:held]
    if len(dataset.classes) < 2:
        raise InputError(f"data.source: it has only one class, {dataset.classes[0]!r}")
    if scenario.pretrain.epochs and len(public) < 2:
        raise InputError(f"data.source: {len(public)} public images are too few to pre-train on")
    partitions = _partition(scenario, dataset, private)
    return FederationData(
        *(dataset.name, source.digest, dataset.classes),
        *(public, calibration, private, test, partitions),
        warnings=source.warnings + (() if separate is None else separate.warnings),
    )


def _calibration_size(scenario: Scenario, public: int) -> int:
    if (asked := scenario.data.calibration) is None:
        wanted = scenario.defense.filter == "calibrated"
        return min(CALIBRATION_IMAGES, -(-public // 5)) if wanted else 0
    if asked > public - 2:
        raise InputError(f"data.calibration: {asked} leaves too few of the {public} public images")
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
        raise InputError(f"clients.count: {count} clients, but only {len(private)} private images")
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
