"""Time and memory against the size of a folder, at 224 pixels with an ImageNet ResNet-18."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from measure import Row, options, timed
from PIL import Image

SETTINGS = {
    "model.name": "timm/resnet18.a1_in1k",
    "attack.steps": 2,
    "attack.poison_rate": 0.05,
    "evaluation.triggered": 16,
}


def run(arguments: Namespace, scratch: Path) -> Iterator[Row]:
    rng, folder, written = np.random.default_rng(0), scratch / "images", 0
    for count in (2000, 20_000):
        for number in range(written, written := count):
            (folder / str(number % 10)).mkdir(parents=True, exist_ok=True)
            blobs = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize((256, 256))
            blobs.save(folder / str(number % 10) / f"{number}.jpg")
        row = {"images": count}
        for state in ("cold", "warm"):
            command = ["fbftl", "run", "--out", scratch / f"{count}-{state}"]
            command += options(SETTINGS | {"data.source": folder})
            measured = timed(*command, FBFTL_CACHE=scratch / f"cache-{count}")
            row |= {
                f"{state}_seconds": round(measured.seconds, 1),
                f"{state}_peak_mb": measured.peak_mb,
            }
        yield row
