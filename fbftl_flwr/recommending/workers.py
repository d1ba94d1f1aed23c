"""Worker processes, which can be stopped in the middle of a trial when time runs out."""

from concurrent.futures import Future, ThreadPoolExecutor

from fbftl_flwr.engines.children import Child, Job

MODULE = "fbftl_flwr.recommending.worker"


class Workers:
    def __init__(self, environments: list[dict[str, str]]) -> None:
        self._environments = environments
        self._children = [Child(MODULE, environment) for environment in environments]
        self._busy: dict[int, Future[None]] = {}
        self._threads = ThreadPoolExecutor(len(environments))

    def __len__(self) -> int:
        return len(self._children)

    def start(self, job: Job, label: str) -> Future[None]:
        """On an idle worker, of which there must be one. A dead one is replaced."""
        slot = next(n for n in range(len(self)) if n not in self._busy or self._busy[n].done())
        if not self._children[slot].alive:
            self._children[slot].close()
            self._children[slot] = Child(MODULE, self._environments[slot])
        self._busy[slot] = self._threads.submit(self._children[slot].do, job, label)
        return self._busy[slot]

    def interrupt(self) -> None:
        for slot, future in self._busy.items():
            if not future.done():
                self._children[slot].close()
                future.exception()

    def close(self) -> None:
        for child in self._children:
            child.close()
        self._threads.shutdown()
