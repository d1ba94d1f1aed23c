"""Successful FB-FTL triggers a second, for each reading of the paper, on the pre-trained model."""

import os
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

from cifar import pretrained
from measure import Row

from fbftl_flwr.attacks import Backdoor, FbFtl
from fbftl_flwr.evaluation.triggered import TriggeredTestSet

IMAGES = {"head": 256, "all-image": 64, "all-batch": 64}


def run(arguments: Namespace, scratch: Path) -> Iterator[Row]:
    plan, learner = pretrained(arguments)
    for matching, count in IMAGES.items():
        backdoor = Backdoor(FbFtl(matching=matching), plan.backdoor.target)
        with patch.dict(os.environ, FBFTL_CACHE=str(scratch)):
            started = time.perf_counter()
            probe = TriggeredTestSet(learner, plan.data.test, backdoor, count, seed=0)
            seconds = time.perf_counter() - started
            success = probe.success(learner.reference.logits(probe.samples).argmax(dim=1).cpu())
        yield {"matching": matching, "seconds": round(seconds, 1), "success": success.model_dump()}
