"""ResNet-18's training and embedding, beside eager float32 and the processor's own limit."""

import copy
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from cifar import pretrained
from measure import Row, side_by_side
from plain_app import eager
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from fbftl_flwr.assembly.plan import Plan
from fbftl_flwr.models.transfer import TransferModel
from fbftl_flwr.runtime.compute import fast_dtype
from fbftl_flwr.training.pretrain import pretrain
from fbftl_flwr.training.reference import Reference, embed


def run(arguments: Namespace, scratch: Path) -> Iterator[Row]:
    plan, learner = pretrained(arguments)
    model = learner.reference.model
    yield from compare(plan, model, images=512)
    fast_dtype.cache_clear()
    with patch("torch.cpu._is_avx512_bf16_supported", return_value=False):
        yield from compare(plan, model, images=512)
    fast_dtype.cache_clear()


def compare(plan: Plan, trained: TransferModel, images: int) -> Iterator[Row]:
    reference, samples = Reference(trained, plan.data.shared()), plan.data.public[:images]
    plain, pictures = eager.Plain(reference.model), eager.Pictures(samples.images, samples.labels)
    with FlopCounterMode(display=False) as counter:
        plain.embed(samples[:1].pixels(reference.device))
    flops, features = counter.get_total_flops() * len(samples), {}

    def finished(work):
        def call() -> None:
            work()
            if reference.device.type == "cuda":
                torch.cuda.synchronize()

        call()  # Kernels are chosen on the first call.
        return call

    seconds = side_by_side(
        3,
        ours=finished(lambda: features.update(ours=embed(reference.fast.backbone, samples))),
        eager=finished(lambda: features.update(eager=eager.embed(plain, pictures))),
    )
    ours, theirs = (reference.model.head(each).argmax(dim=1) for each in features.values())
    agreement = (ours == theirs).float().mean().item()
    yield {
        "work": "embedding",
        "images": len(samples),
        "flops": flops,
        "agreement": agreement,
        **seconds,
    }

    model, schedule = (
        copy.deepcopy(plan.pretrainer.initial),
        replace(plan.pretrainer.schedule, epochs=1),
    )
    student = eager.Plain(model).train()
    optimiser = torch.optim.SGD(student.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    augmented = eager.Pictures(samples.images, samples.labels, augment=True)
    loader = DataLoader(augmented, schedule.batch_size, shuffle=True)
    seconds = side_by_side(
        3,
        ours=finished(lambda: pretrain(model, samples, schedule)),
        eager=finished(lambda: eager.train_epoch(student, loader, optimiser)),
    )
    yield {"work": "pre-training", "images": len(samples), "flops": 3 * flops, **seconds}

    matrix = torch.ones(4096, 4096, dtype=fast_dtype(reference.device), device=reference.device)
    seconds = side_by_side(5, ours=finished(lambda: matrix @ matrix))
    yield {"work": "matrix product", "flops": 2 * 4096**3, "dtype": str(matrix.dtype), **seconds}
