"""The ends of a graph whose input and results are a program's own objects."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from argand.errors import ArgandError
from argand.runtime.block import Block, SampleSource
from argand.runtime.items import Samples
from argand.waveform import Waveform
from argand.waveform.layout import MAX_ANTENNAS

_RUN_VALUES = 2**20


class ArraySource(SampleSource):
    """Complex samples [time, antenna], or [time] for one antenna.

    Attributes:
        threads: 1 for so few samples that they make one batch, which threads could not share.
    """

    antennas: int

    def __init__(self, samples: ArrayLike) -> None:
        super().__init__()
        try:
            values = np.asarray(samples)
        except (ValueError, TypeError, RuntimeError) as error:
            raise ArgandError(f"the samples are not an array: {error}") from None
        if values.dtype.kind != "c":
            given = values.dtype if values.ndim else type(samples).__name__
            raise ArgandError(f"the samples must be an array of complex I/Q, got {given}")
        self._values = values[:, None] if values.ndim == 1 else values
        if self._values.ndim != 2 or not 1 <= self._values.shape[1] <= MAX_ANTENNAS:
            is_transposed = values.ndim == 2 and 1 <= len(values) <= MAX_ANTENNAS
            raise ArgandError(
                f"the samples must be [time, antenna] with 1 to {MAX_ANTENNAS} antennas, "
                f"got {[*values.shape]}{'; transpose them' * is_transposed}"
            )
        self.samples, self.antennas = self._values.shape
        self.threads = 1 if values.size <= _RUN_VALUES else None

    def runs(self) -> Iterator[Samples]:
        most = _RUN_VALUES // max(4, self.antennas)
        for first in range(0, len(self._values), most):
            # Kernels are compiled for arrays that are contiguous and writable, though none writes.
            yield Samples(
                np.require(self._values[first : first + most], np.complex64, ["C", "W"]), first
            )


class Collector(Block):
    """Keeps every item that it is given."""

    inline = True

    def __init__(self) -> None:
        self.items: list[Any] = []

    def process(self, item: Any) -> Iterable[None]:
        self.items.append(item)
        return ()


def as_payloads(given: Any, waveform: Waveform) -> list[bytes]:
    """One payload for each item. A single run of bytes is cut as `argand transmit` cuts a file."""
    if isinstance(given, np.ndarray) and given.ndim == 1 and given.dtype != object:
        given = _as_bytes(given)
    if isinstance(given, bytes | bytearray | memoryview):
        whole, first, payloads = bytes(given), 0, []
        sizes = waveform.payload_sizes()
        while first < len(whole):
            # Past a waveform's last payload, one more shows its transmitter that there is no room.
            payloads.append(whole[first : (first := first + next(sizes, len(whole)))])
        return payloads
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [_as_bytes(given)]
    return [*map(_as_bytes, given)]


def _as_bytes(payload: Any) -> bytes:
    if isinstance(payload, bytes | bytearray | memoryview):
        return bytes(payload)
    if isinstance(payload, np.ndarray) and payload.dtype == np.uint8 and payload.ndim == 1:
        return payload.tobytes()
    given = (
        f"{payload.dtype} {[*payload.shape]}"
        if isinstance(payload, np.ndarray)
        else type(payload).__name__
    )
    hint = "; encode text first" * isinstance(payload, str)
    raise ArgandError(f"a payload must be bytes or a row of uint8, got {given}{hint}")
