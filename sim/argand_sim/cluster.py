"""Running numbered jobs here, or on a Ray cluster. A job's result depends on its number alone."""

import logging
import socket
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, TypeVar
from uuid import uuid4

import torch

from argand.errors import ArgandError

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
        self, prepare: Callable[[], Callable[[int], _Result]], numbers: Iterable[int]
    ) -> Iterator[tuple[int, _Result]]:
        """Yield (number, result) for each job, in the order in which they finish.

        Each worker calls `prepare` once, and then calls the function it returns on job numbers.
        """
        if (ray := self._ray) is None:
            work = prepare()
            yield from ((number, work(number)) for number in numbers)
            return
        shared = ray.put(_Preparation(prepare))
        waiting = iter(numbers)
        running = list[Any]()
        job = ray.remote(num_cpus=1, num_gpus=self._gpus, max_retries=_RETRIES)(_work)
        while True:
            free_slots = 2 * int(ray.cluster_resources().get("CPU", 1)) - len(running)
            running += [
                job.remote(shared, number) for number in islice(waiting, max(0, free_slots))
            ]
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
def _prepared(preparation: _Preparation) -> Callable[[int], Any]:
    torch.set_num_threads(1)
    return preparation.prepare()


def _work(preparation: _Preparation, number: int) -> tuple[int, Any]:
    return number, _prepared(preparation)(number)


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
