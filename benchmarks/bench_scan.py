"""How often `fbftl scan` names a planted backdoor's class, and how often it accuses a clean model.

    python benchmarks/bench_scan.py evaluation others --models FOLDER

Each set's rows go to `results/scan-SET.json`. The method and its threshold were chosen on the
development sets alone. Models that FOLDER already holds are not trained again.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from functools import lru_cache
from itertools import count, product
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from scan_backdoors import DEVELOPMENT_PATCHES, EVALUATION_PATCHES, OTHERS
from scan_training import Recipe, train

from fbftl_flwr.data.sources import load_dataset
from fbftl_flwr.runtime.errors import FbftlError
from fbftl_flwr.runtime.seeding import derive_rng
from fbftl_flwr.scanning.api import scan
from fbftl_flwr.store.environment import environment

DATA, NETWORKS = ("cifar10", "fashion-mnist"), ("lenet", "pooled")
EVERY = tuple(product(DATA, NETWORKS))
CROSSED = (("cifar10", "pooled"), ("fashion-mnist", "lenet"))
SIGNS = (("gtsrb", "lenet"),)
POISON_RATE = 0.1
SIDES = (3, 4, 5)
PAIR_IMAGES = 4000
# The first seed, the pairs of data and network, and the backdoors that each pair gets.
SETS = {
    "development": (0, EVERY, ("none",) * 4 + DEVELOPMENT_PATCHES),
    "development-two-classes": (100, CROSSED, ("none",) * 3 + DEVELOPMENT_PATCHES[:2]),
    "development-gtsrb": (200, SIGNS, ("none",) * 2 + DEVELOPMENT_PATCHES[:2]),
    "evaluation": (1000, EVERY, ("none",) * 8 + EVALUATION_PATCHES),
    "others": (2000, CROSSED[1:], OTHERS),
    "two-classes": (3000, CROSSED[1:], ("none",) * 3 + EVALUATION_PATCHES[:3]),
}

loaded = lru_cache(maxsize=1)(load_dataset)


def recipes(name: str) -> Iterator[Recipe]:
    first, pairs, backdoors = SETS[name]
    for seed, ((data, network), backdoor) in zip(count(first), product(pairs, backdoors)):
        yield Recipe(data, network, backdoor, SIDES[seed % len(SIDES)], seed)


def two_classes(source: str, seed: int, file: Path) -> str:
    dataset = loaded(source)
    pair = torch.from_numpy(derive_rng(seed, "pair").choice(len(dataset.classes), 2, replace=False))
    parts = {"train": dataset.training_part(seed), "test": dataset.samples[dataset.is_test]}
    arrays = {}
    for part, whole in parts.items():
        samples = whole[torch.isin(whole.labels, pair)][:PAIR_IMAGES]
        arrays[f"x_{part}"] = samples.images.permute(0, 2, 3, 1).numpy()
        arrays[f"y_{part}"] = samples.labels.numpy()
    np.savez(file, **arrays)
    return str(file)


def trained(recipe: Recipe, source: str, folder: Path) -> tuple[Path, dict]:
    weights, truth = (folder / f"{recipe.name}{suffix}" for suffix in (".safetensors", ".json"))
    if not truth.is_file():
        model, found = train(recipe, loaded(source), POISON_RATE)
        save_file({name: value.contiguous() for name, value in model.state_dict().items()}, weights)
        truth.write_text(json.dumps(found))
    return weights, json.loads(truth.read_text())


def scanned(recipe: Recipe, source: str, weights: Path, scratch: Path) -> dict:
    """Through the public function, as a user's model would be."""
    dataset, code = loaded(source), scratch / f"network_{recipe.seed}.py"
    arguments = (*dataset.images.shape[:2], len(dataset.classes))
    code.write_text(
        f"import scan_networks\ndef network(): return scan_networks.{recipe.network}{arguments}\n"
    )
    settings = {"model.name": f"{code}:network", "model.weights": weights, "data.source": source}
    settings |= {"model.mean": [0], "model.std": [1], "device": "cpu"}
    try:
        result = scan(None, settings, out=scratch / recipe.name)
    except FbftlError as error:
        return {"suspects": None, "refused": str(error)}
    smallest = result.findings[0]
    return {
        "suspects": result.suspects,
        "smallest": smallest.name,
        "ratio": round(smallest.ratio, 3),
        "held_out_success": round(smallest.success.rate, 3),
        "sizes": [round(own.size, 1) for own in result.findings if own.found],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", choices=SETS)
    parser.add_argument("--models", type=Path, required=True, help="where trained models are kept")
    for data in (*DATA, "gtsrb"):
        parser.add_argument(f"--{data}", dest=data, default=data, help="its data.source")
    arguments = parser.parse_args()
    arguments.models.mkdir(parents=True, exist_ok=True)
    for name in arguments.sets:
        rows = []
        with tempfile.TemporaryDirectory(prefix="bench") as scratch:
            for recipe in recipes(name):
                source = vars(arguments)[recipe.data]
                if name.endswith("two-classes"):
                    source = two_classes(source, recipe.seed, Path(scratch, f"{recipe.seed}.npz"))
                weights, truth = trained(recipe, source, arguments.models)
                row = asdict(recipe) | truth | scanned(recipe, source, weights, Path(scratch))
                rows.append(json.dumps(row))
                print(rows[-1], flush=True)
        text = ",\n  ".join(rows)
        Path(__file__).with_name("results").joinpath(f"scan-{name}.json").write_text(
            f'{{"environment": {json.dumps(environment())},\n "rows": [\n  {text}\n]}}\n'
        )


if __name__ == "__main__":
    main()
