"""The app's test data as images or texts, and the public samples that some methods need."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data import DataLoader

from fbftl_flwr.app_audit.batches import BatchLayout, TokenLayout, class_indices, tensors_in
from fbftl_flwr.app_audit.encoding import Encoding
from fbftl_flwr.app_audit.token_encoding import TokenEncoding
from fbftl_flwr.data.columns import Columns
from fbftl_flwr.data.sources import load_dataset
from fbftl_flwr.images.modality import TEXTS
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.runtime.errors import InputError
from fbftl_flwr.runtime.seeding import derive_rng
from fbftl_flwr.scenario.schema import Scenario

PUBLIC_IMAGES = 1000
ENCODING_BYTES = 2**28  # The normalisation is inferred from so much, and the rest kept as 8 bits.


@dataclass(frozen=True, eq=False)
class AppImages:
    samples: Samples
    layout: BatchLayout
    encoding: Encoding | TokenEncoding
    class_names: tuple[str, ...]  # Empty if the data set has none.

    @classmethod
    def read(cls, source: Any, network: nn.Module, scenario: Scenario) -> "AppImages":
        """`source` is a data set or a loader."""
        data, model = scenario.data, scenario.model
        given = (model.mean or (0.0,), model.std or (1.0,)) if model.mean or model.std else None
        dataset = source.dataset if isinstance(source, DataLoader) else source
        batches = iter(source if isinstance(source, DataLoader) else DataLoader(source, 256))
        seen: dict[int, nn.Module] = {}

        def note(module: nn.Module, inputs: Any) -> None:
            if type(module).__name__ == "Normalize" and hasattr(module, "std"):
                seen[id(module)] = module

        first, size = list[tuple[Tensor, Tensor]](), 0
        with register_module_forward_pre_hook(note):
            for batch in batches:
                if not first:
                    layout = _layout(batch, data.input_column, data.label_column)
                first.append(layout.read(batch))
                if (size := size + first[-1][0].nbytes) > ENCODING_BYTES:
                    break
        if not first:
            raise InputError("app.test: it holds no images")
        inputs = [own for own, _ in first]
        encoding = (
            TokenEncoding.infer(inputs, network, scenario.app.tokenizer)
            if isinstance(layout, TokenLayout)
            else Encoding.infer(torch.cat(inputs), given, list(seen.values()))
        )
        parts = [
            (encoding.stored(images), class_indices(labels))
            for images, labels in chain(first, map(layout.read, batches))
        ]
        samples = Samples.of(*map(torch.cat, zip(*parts, strict=True)))
        order = derive_rng(scenario.pretrain_seed, "split").permutation(len(samples))
        names = _class_names(dataset, layout.labels)
        return cls(samples[torch.from_numpy(order)], layout, encoding, names)

    def classes(self, count: int) -> tuple[str, ...]:
        """`count` is how many the network has."""
        if not 0 <= self.samples.labels.min() <= self.samples.labels.max() < count:
            raise InputError(f"app.test: its labels do not fit a network of {count} classes")
        named = len(set(self.class_names)) == count
        return self.class_names if named else tuple(map(str, range(count)))

    def split(
        self, scenario: Scenario, classes: tuple[str, ...], *, needs_public: bool
    ) -> tuple[Samples, Samples]:
        """The public images and the scored ones, which never overlap."""
        data, samples = scenario.data, self.samples
        if data.public:
            channels, *sides = samples.shape
            if len(set(sides)) > 1:
                raise InputError("data.public: it can be used only with square images")
            columns = Columns(data.input_column, data.label_column)
            public = load_dataset(
                data.public,
                size=samples.shape[-1],
                texts=samples.modality is TEXTS,
                columns=columns,
                key="data.public",
            )
            public = public.conformed(classes, channels, "data.public")
            return public.training_part(scenario.pretrain_seed), samples
        count = data.public_from_test or needs_public * min(PUBLIC_IMAGES, len(samples) // 5)
        if count >= len(samples):
            raise InputError(f"data.public_from_test: app.test has only {len(samples)} images")
        return samples[:count], samples[count:]


def _layout(batch: Any, images: str | None, labels: str | None) -> BatchLayout:
    if layout := BatchLayout.of(batch, images, labels):
        return layout
    parts = [f"{key} {tuple(part.shape)}" for key, part in tensors_in(batch).items()]
    raise InputError(
        f"app.test: expected images and their classes in a batch, or single texts' input_ids, "
        f"attention_mask and classes, but it holds "
        f"{', '.join(parts) or 'no tensors'}; in a dict, name them with data.input_column and "
        "data.label_column"
    )


def _class_names(dataset: Any, label_key: Any) -> tuple[str, ...]:
    """Where torchvision and Hugging Face keep them."""
    while hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    features = getattr(dataset, "features", None)
    column = features.get(label_key) if isinstance(features, dict) else None
    names = getattr(column, "names", getattr(dataset, "classes", ()))
    return tuple(map(str, names)) if isinstance(names, list | tuple) else ()
