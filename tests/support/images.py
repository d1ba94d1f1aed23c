"""Small data sets, written in many formats."""

import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache
from PIL import Image

CLASSES = ("blue", "green", "red")


def pictures(per_class=12, side=32, seed=0):
    """Noise that leans toward the colour that names its class, in few enough colours for a GIF."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(3), per_class)
    images = rng.integers(0, 4, (len(labels), side, side, 3), dtype=np.uint8) * 40
    images[np.arange(len(labels)), :, :, 2 - labels] += 100
    return images, [CLASSES[label] for label in labels]


def write_folder(root, images, labels):
    paths = [root / label / f"{number}.png" for number, label in enumerate(labels)]
    for path, image in zip(paths, images, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return paths


def contents(dataset):
    """Every image with its class and part, in no order."""
    images = dataset.samples.images.permute(0, 2, 3, 1).numpy()
    names = [dataset.classes[label] for label in dataset.labels]
    return sorted(
        zip(map(np.ndarray.tobytes, images), names, dataset.is_test.tolist(), strict=True)
    )


def expected(images, names, test):
    return sorted(zip(map(np.ndarray.tobytes, images), names, test, strict=True))


def needs_weights(repository):
    cached = isinstance(try_to_load_from_cache(repository, "model.safetensors"), str)
    return pytest.mark.skipif(not cached, reason=f"{repository} is not in the Hugging Face cache")
