"""What simulated transmitters send."""

from collections.abc import Callable, Iterator

import numpy as np


def random_payloads(size: int, seed: int) -> Callable[[int], bytes]:
    """Return a function from a frame's number to `size` random bytes, repeatable in any order."""
    return lambda frame: np.random.default_rng([seed, frame]).bytes(size)


def batches(payload: Callable[[int], bytes], frames: int | None) -> Iterator[list[bytes]]:
    """Input for a `Transmitter`: the first `frames` payloads, or all of them for None."""
    first = 0
    while frames is None or first < frames:
        last = first + 8 if frames is None else min(first + 8, frames)
        yield [payload(frame) for frame in range(first, last)]
        first = last
