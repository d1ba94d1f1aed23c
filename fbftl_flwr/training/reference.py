"""What every participant knows: the pre-trained model and a sample of the public data."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fbftl_flwr.disk import cache
from fbftl_flwr.disk.code_digest import code_digest
from fbftl_flwr.disk.hashing import digest_arrays
from fbftl_flwr.images.samples import ImageStore, Samples
from fbftl_flwr.models.fast import accelerate
from fbftl_flwr.models.identity import backbone_digest
from fbftl_flwr.models.transfer import Backbone, TransferModel, to_arrays
from fbftl_flwr.runtime.compute import map_batches, threads

# Fewer images are embedded faster than a cache entry is written.
WORTH_CACHING = 200


def embed(backbone: Backbone, samples: Samples, task: str = "Embedding") -> Tensor:
    device = backbone.mean.device
    with torch.no_grad(), threads(1):
        width = backbone(backbone.probe(1, samples.shape)).shape[1]
    # Filled in place: thousands of small results would pin the freed activations around them.
    features = torch.empty(len(samples), width, device=device)

    def embed_chunk(positions: Tensor) -> None:
        with torch.no_grad():
            features[positions] = backbone.embed_chunk(samples[positions].inputs(device))

    map_batches(embed_chunk, backbone.chunks(samples) if len(samples) else (), device, task)
    return features


class Reference:
    """`model` is the pre-trained model as given; `fast` computes the same, faster."""

    def __init__(self, model: TransferModel, public: Samples, identity: str | None = "") -> None:
        """`identity` digests the code that built the model; with None, nothing is cached."""
        self.model = model.eval().requires_grad_(False)
        self.public = public
        self.device = model.device
        with threads(1):
            self.fast = TransferModel(accelerate(model.backbone, public.shape), model.head).freeze()
        self._backbone_digest = cache.key_of(
            identity, backbone_digest(model.backbone, public.shape), code_digest(__name__)
        )
        head = repr(model.head), digest_arrays(to_arrays(model.head))
        self.digest = cache.key_of(self._backbone_digest, head, public.digest)
        # Embeddings are forgotten with their images, such as one round's patched ones.
        self._features: WeakKeyDictionary[ImageStore, dict[str, Tensor]] = WeakKeyDictionary()
        self._is_slow = model.backbone.is_slow(public.shape)  # Poisoned samples are then cached.
        self._pool: Samples | None = None

    def pool(self, samples: Samples) -> None:
        """Embed these as one cache entry, which then serves every way of partitioning them."""
        self._pool = samples[samples.ids.argsort()]

    def features(self, samples: Samples) -> Tensor:
        """Embeddings. Those of stored images are computed once; edited ones are laid over them."""
        if samples.edits is None:
            return self._stored_features(samples)
        features = self._stored_features(replace(samples, edits=None)).clone()
        if samples.edited.any():
            edited = samples[samples.edited]
            features[samples.edited] = (
                self._cached_features(Samples.of(edited.images, edited.labels))
                if self._is_slow
                else embed(self.fast.backbone, edited)
            )
        return features

    def logits(self, samples: Samples) -> Tensor:
        with threads(1):
            logits: Tensor = self.model.head(self.features(samples))
        return logits

    def _stored_features(self, samples: Samples) -> Tensor:
        if (pool := self._pool) is not None and pool.store is samples.store:
            rows = torch.searchsorted(pool.ids, samples.ids).clamp_(max=len(pool) - 1)
            if torch.equal(pool.ids[rows], samples.ids):
                return self._cached_features(pool)[rows.to(self.device)]
        return self._cached_features(samples)

    def _cached_features(self, samples: Samples) -> Tensor:
        ids = digest_arrays({"ids": samples.ids.numpy()})
        if (features := self._features.get(samples.store, {}).get(ids)) is not None:
            return features
        if len(samples) < WORTH_CACHING and not self._is_slow:
            features = embed(self.fast.backbone, samples)
        else:
            stored = cache.fetch(
                "embeddings",
                cache.key_of(self._backbone_digest, samples.store.digest, ids),
                lambda: {"features": embed(self.fast.backbone, samples).cpu().numpy()},
            )
            features = torch.from_numpy(stored["features"]).to(self.device)
        self._features.setdefault(samples.store, {})[ids] = features
        return features
