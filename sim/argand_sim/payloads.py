"""What simulated transmitters send."""

from collections.abc import Callable, Iterator
from itertools import count, islice

import numpy as np


def random_payloads(size: int, seed: int) -> Callable[[int], bytes]:
    """Return a function from a frame's number to `size` random bytes, repeatable in any order."""
    return lambda frame: np.random.default_rng([seed, frame]).bytes(size)


def batches(payload: Callable[[int], bytes], frames: int | None) -> Iterator[list[bytes]]:
    """Input for a `Transmitter`: the first `frames` payloads, or all of them for None."""
    return in_lists(map(payload, islice(count(), frames)))


def in_lists(payloads: Iterator[bytes]) -> Iterator[list[bytes]]:
    """The same for any payloads."""
    return iter(lambda: [*islice(payloads, 8)], [])
