"""What the server sends once beside the pre-trained model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fbftl_flwr.assembly.data import FederationData
from fbftl_flwr.assembly.outline import DataOutline
from fbftl_flwr.disk.hashing import Arrays, prefixed, under
from fbftl_flwr.images.samples import Samples
from fbftl_flwr.runtime.compute import threads
from fbftl_flwr.scenario.schema import Scenario
from fbftl_flwr.training.reference import Reference
from fbftl_flwr.wire.protocol import EXTRA_PREFIX


@dataclass(frozen=True, eq=False)
class ClientSetup:
    """Only a client with its own data needs `public`, or failing that the `covariance` of the
    pre-trained model's logits on it. Any other client draws the same sample itself."""

    outline: DataOutline
    learned: Arrays
    public: Samples | None = None
    covariance: Tensor | None = None

    @classmethod
    def of(
        cls,
        scenario: Scenario,
        data: FederationData,
        reference: Reference,
        learned: Arrays,
        *,
        own_data: bool,
    ) -> "ClientSetup":
        """`own_data` is whether any client has data of its own."""
        outline = DataOutline.of(scenario, data)
        if not own_data:
            return cls(outline, learned)
        if outline.sends_images:
            return cls(outline, learned, public=reference.public)
        if len(reference.public) < 2:  # An empty sample turns CORAL off, as on other clients.
            return cls(outline, learned, public=reference.public[:0])
        logits = reference.logits(reference.public)
        with threads(1):
            return cls(outline, learned, covariance=logits.T.cov().cpu())

    def to_arrays(self) -> Arrays:
        arrays = prefixed("outline", self.outline.to_arrays())
        if self.public is not None:
            arrays |= {"images": self.public.images.numpy(), "labels": self.public.labels.numpy()}
        if self.covariance is not None:
            arrays["covariance"] = self.covariance.numpy()
        return arrays | prefixed("learned", self.learned)

    @classmethod
    def from_bundle(cls, bundle: Arrays) -> "ClientSetup":
        arrays = under(EXTRA_PREFIX.removesuffix("/"), bundle)
        public = covariance = None
        if "images" in arrays:
            public = Samples.of(torch.tensor(arrays["images"]), torch.tensor(arrays["labels"]))
        if "covariance" in arrays:
            covariance = torch.tensor(arrays["covariance"])
        outline = DataOutline.from_arrays(under("outline", arrays))
        if public is not None and public.shape != outline.shape:
            raise ValueError("the server's images are not of the size that it gave")
        return cls(outline, under("learned", arrays), public, covariance)
