"""Telling, without a CRC, that a frame probably has wrong bits."""

from itertools import compress

import numpy as np

from argand.runtime.items import Packet, Symbols
from argand.waveform import Waveform

_MOST_WRONG_BITS = 1.0  # that a frame's soft bits may lead us to expect
_STRAY = 20.0  # times its error variance: a symbol so far from any point is as likely wrong as not
_SURE_NATS = 30.0  # beyond which the chance of error is nothing, and would only overflow


class Doubts:
    """The frames whose soft bits foretell an error, until their packets come.

    Attributes:
        samples: where those frames start.
    """

    def __init__(self) -> None:
        self.samples: set[int] = set()

    def judge(self, waveform: Waveform, item: Symbols) -> None:
        """Note which of these frames are in doubt."""
        wrong_bits = np.zeros(len(item.sample))
        for run in (item.format or waveform.format).runs:
            for stream, constellation in enumerate(run.constellations):
                some = slice(None), run.elements, stream
                sizes = abs(item.llr[some][..., : constellation.bits])
                wrong_bits += (1 / (1 + np.exp(np.minimum(sizes, _SURE_NATS)))).sum((1, 2))
                # Soft bits take the noise as steady, so a spoiled stretch leaves them far too sure.
                symbols, error_var = item.values[some], item.error_var[some]
                least = np.maximum(_STRAY * error_var, (constellation.unit / 2) ** 2)
                is_stray = abs(symbols - constellation.nearest(symbols)) ** 2 > least
                wrong_bits += is_stray.sum(1) / 2
        self.samples.update(compress(item.sample, wrong_bits > _MOST_WRONG_BITS))

    def take(self, packets: list[Packet]) -> set[int]:
        """The samples of those packets that are in doubt, which are then forgotten."""
        found = {packet.sample for packet in packets if packet.sample in self.samples}
        self.samples -= found
        return found
