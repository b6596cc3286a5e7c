"""The block that sends what a cell's grants ask for."""

from collections.abc import Iterator

import numpy as np

from argand.errors import ArgandError, about
from argand.runtime.block import Block
from argand.runtime.items import Samples
from argand.waveform.nr.scheduled import NrCell, Sending

_LAST_RETRANSMISSION_FRAMES = 100  # after the last payload, no grant is waited for longer
_SILENCE_SAMPLES = 2**16


class GrantTransmitter(Block):
    """Lists of payloads -> `Samples` with a channel for each of the cell's streams.

    They start with the log's first slot. Each payload is the next new block, padded with zeros.
    Retransmissions carry their block again, and a grant for which no payload is left goes unused.
    """

    antennas: int

    def __init__(self, cell: NrCell) -> None:
        self.cell, self.antennas = cell, cell.streams
        self.period_samples = cell.period_samples
        self._slots = cell.sendings()
        self._next = next(self._slots, None)
        self._waiting: dict[int, bytes] = {}  # by block, until its first grant
        self._sent: dict[tuple[int, int], bytes] = {}  # each process's latest block
        self._blocks = self._samples = self._last_slot = 0

    def process(self, item: list[bytes]) -> Iterator[Samples]:
        self._waiting |= enumerate(item, self._blocks)
        self._blocks += len(item)
        while self._next and all(each.block < self._blocks for each in self._next[1]):
            yield from self._send(*self._next)
        if self._waiting and not self._next:
            raise ArgandError(f"the grants have room for only {min(self._waiting):,} payloads")

    def finish(self) -> Iterator[Samples]:
        patience = _LAST_RETRANSMISSION_FRAMES * self.cell.carrier.slots
        while self._next and (self._waiting or self._next[0] - self._last_slot < patience):
            yield from self._send(*self._next)

    def _send(self, number: int, sendings: list[Sending]) -> Iterator[Samples]:
        self._next = next(self._slots, None)
        if not (sendings := [each for each in sendings if each.block < self._blocks]):
            return
        with about(f"sfn {sendings[0].pusch.grant.sfn}, slot {sendings[0].pusch.grant.slot}"):
            payloads = [*map(self._payload, sendings)]
            grid = self.cell.slot_grid([each.pusch for each in sendings], payloads)
        while gap := min(self.cell.slot_start(number) - self._samples, _SILENCE_SAMPLES):
            yield self._run(np.zeros((gap, self.antennas), np.complex64))
        yield self._run(self.cell.transmit_slot(grid, number))
        self._last_slot = number

    def _payload(self, sending: Sending) -> bytes:
        process = sending.pusch.grant.process
        if sending.block in self._waiting:
            self._sent[process] = self._waiting.pop(sending.block)
        return self._sent[process]

    def _run(self, values: np.ndarray) -> Samples:
        cell = self.cell
        run = Samples(values, self._samples, cell.sample_rate_hz, cell.carrier_frequency_hz)
        self._samples = run.end_sample
        return run
