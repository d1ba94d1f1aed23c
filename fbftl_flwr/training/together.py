"""Running a round's clients so that their heads train as one batch.

Each client gets a thread, but only one thread runs at a time. A client that comes to train its head
waits, and the last to arrive trains all the heads.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from fbftl_flwr.runtime.compute import use_one_thread
from fbftl_flwr.runtime.cores import spans
from fbftl_flwr.training.plain_head import HeadJob, Weights, train_alone
from fbftl_flwr.training.stacked_heads import train_stacked

Output = TypeVar("Output")

MOST_TOGETHER = 128

_thread = threading.local()


def train_head(job: HeadJob) -> Weights:
    group: _Group | None = getattr(_thread, "group", None)
    return train_alone(job) if group is None else group.train(job)


def run_together(calls: Sequence[Callable[[], Output]]) -> list[Output]:
    outputs: list[Output] = []
    for span in spans(len(calls), MOST_TOGETHER):
        group = _Group(len(calls[span]))
        with ThreadPoolExecutor(len(calls[span]), "fbftl-together", use_one_thread) as pool:
            outputs += pool.map(group.run, calls[span])
    return outputs


class _Group:
    def __init__(self, members: int) -> None:
        self._unfinished, self._turn = members, threading.Condition()
        self._waiting: dict[HeadJob, Future[Weights]] = {}

    def run(self, call: Callable[[], Output]) -> Output:
        _thread.group = self
        with self._turn:
            try:
                return call()
            finally:
                self._unfinished -= 1
                self._train_if_all_wait()

    def train(self, job: HeadJob) -> Weights:
        trained = self._waiting[job] = Future[Weights]()
        self._train_if_all_wait()
        self._turn.wait_for(trained.done)
        return trained.result()

    def _train_if_all_wait(self) -> None:
        if len(self._waiting) < self._unfinished:
            return
        waiting, self._waiting = self._waiting, {}
        alike: dict[object, list[HeadJob]] = defaultdict(list)
        for job in waiting:
            shapes = tuple(layer.shape for layer in job.weights)
            alike[job.settings, shapes, id(job.public), id(job.covariance)].append(job)
        try:
            for jobs in alike.values():
                for job, weights in zip(jobs, train_stacked(jobs), strict=True):
                    waiting.pop(job).set_result(weights)
        except Exception as error:
            for trained in waiting.values():
                trained.set_exception(error)
        self._turn.notify_all()
