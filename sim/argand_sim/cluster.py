"""Running jobs here, or on a Ray cluster. A result depends on its job alone."""

import logging
import socket
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, TypeVar
from uuid import uuid4

import torch

from argand.errors import ArgandError

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_RETRIES = 8  # of a job whose worker dies


class Cluster:
    """Runs jobs on the Ray cluster at `address`, or in this process if there is none.

    It connects at once, so that a wrong address is reported before anything is written.
    """

    def __init__(self, address: str | None = None, gpus: int = 0) -> None:
        self._gpus = gpus
        self._ray = None if address is None else _connect(address)
        if self._ray and gpus > self._ray.cluster_resources().get("GPU", 0):
            raise ArgandError(f"the cluster at {address} has no GPU")

    def run(
        self, prepare: Callable[[], Callable[[_Job], _Result]], jobs: Iterable[_Job]
    ) -> Iterator[tuple[_Job, _Result]]:
        """Yield (job, result) for each, in the order in which they finish.

        Each worker calls `prepare` once, and then calls the function that it returns on jobs.
        A job is drawn only when there is room for it.
        """
        if (ray := self._ray) is None:
            work = prepare()
            yield from ((job, work(job)) for job in jobs)
            return
        shared = ray.put(_Preparation(prepare))
        waiting = iter(jobs)
        running = list[Any]()
        task = ray.remote(num_cpus=1, num_gpus=self._gpus, max_retries=_RETRIES)(_work)
        while True:
            free_slots = 2 * int(ray.cluster_resources().get("CPU", 1)) - len(running)
            running += [task.remote(shared, job) for job in islice(waiting, max(0, free_slots))]
            if not running:
                return
            (done,), running = ray.wait(running)
            try:
                yield ray.get(done)
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", None) or error
                raise ArgandError(
                    f"on the cluster: {(str(cause) or repr(cause)).splitlines()[-1]}"
                ) from None


class _Preparation:
    """A `prepare` function whose pickled copies compare equal, so workers can cache its result."""

    def __init__(self, prepare: Callable[[], Any]) -> None:
        self.prepare = prepare
        self._identity = uuid4().int

    def __hash__(self) -> int:
        return self._identity

    def __eq__(self, other: object) -> bool:
        return hash(self) == hash(other)


@lru_cache(1)
def _prepared(preparation: _Preparation) -> Callable[[Any], Any]:
    torch.set_num_threads(1)
    return preparation.prepare()


def _work(preparation: _Preparation, job: Any) -> tuple[Any, Any]:
    return job, _prepared(preparation)(job)


def _connect(address: str) -> Any:
    try:
        import ray
    except ImportError:
        raise ArgandError(
            '--cluster needs Ray; in Argand\'s folder, run pip install ".[cluster]"'
        ) from None
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        if port.isdigit():  # Ray itself would try for many minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(
            address, logging_level=logging.ERROR, log_to_driver=False, ignore_reinit_error=True
        )
    except (OSError, OverflowError, RuntimeError, ValueError) as error:
        raise ArgandError(f"cannot reach a Ray cluster at {address}: {error}") from None
    return ray
