"""From samples to the payloads of bodies that share a layout. Effort follows need:

1. All are detected under their training's fit, in segments of one size, and decoded.
2. Those that fail go through the turbo loop, in segments that repeat no row. One that was cut off
   does not, nor one that another frame has overrun if none of its packets has passed.
3. One whose channel changes has that followed from start to end, and then takes the loop. If its
   pilots show the change, it skips step 2. Or else that shows it, by a good start and a bad end.
4. One whose training the estimator could not explain takes the loop with least squares. Beamforming
   and far echoes can make a channel that is not smooth over frequency.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from argand.kernels.cpu.backend import CpuBackend
from argand.phy.backend import Backend, Effort
from argand.phy.detection.cancellation import CancellingDetector
from argand.phy.estimation.least_squares import LeastSquaresEstimator
from argand.phy.hardware.facts import FrameFacts
from argand.phy.hardware.radios import IdealRadios
from argand.phy.iterations import Allow
from argand.phy.turbo import Receiver
from argand.runtime.items import Sounding
from argand.stream.decoded import Soft
from argand.stream.headers.rows import FieldRows, demodulate
from argand.stream.headers.segments import Segments
from argand.stream.headers.workspace import FieldWorkspace, better, have_passed, read_fields
from argand.waveform import Payload
from argand.waveform.fields import Field

_SHORT_ROWS = 16  # in a segment of the first pass, or one whose channel is followed
_LOOP_ROWS = 32  # the most in any other
_MOST_BATCH_ROWS = 2048  # in one turbo loop, to bound its memory
_MISFIT_DB = 4.0  # by which the estimator's SNR falls short of the preamble's, for step 4
_GOOD_START = 0.5  # the most doubt in a first segment, and its share of the worst one's, for step 3
_FADING = 2.0  # times what noise explains
_RETRY_PROMISE = np.array([0.01])


@dataclass
class Reading:
    """What has been made of one body so far. `cfo` is in cycles per sample."""

    payloads: list[Payload]
    cfo: float
    snr_db: float
    error_power: float
    soft: Soft | None
    channel: Sounding | None
    rounds: int = 0
    is_fading: bool = False


class BodyReader(NamedTuple):
    """For one batch of a stream."""

    receiver: Receiver
    allow: Allow

    def read(
        self,
        samples: np.ndarray,
        hits: np.ndarray,
        bodies: Sequence[Field],
        symbols: np.ndarray,
        is_overrun: np.ndarray,
    ) -> list[Reading]:
        """The last three are as in `FoundFrames`."""
        rows = demodulate(bodies[0].layout, samples, hits, symbols)
        readings = self._first_pass(rows, bodies)
        failed = [
            n
            for n, (reading, body) in enumerate(zip(readings, bodies, strict=True))
            if not have_passed(reading.payloads)
            and body.iterates
            and symbols[n] == body.symbols
            and (not is_overrun[n] or any(payload.crc_ok for payload in reading.payloads))
        ]
        if not (failed and self.receiver.rounds):
            return readings
        chosen = np.array(failed)[self.allow(np.full(len(failed), _RETRY_PROMISE))]
        for n in chosen:
            _fill_empty_elements(rows, n, bodies[n])
            readings[n].is_fading = rows.fading[n] > _FADING and rows.counts[n] > _LOOP_ROWS
        steady = np.array([n for n in chosen if not readings[n].is_fading], np.intp)
        for size, some in _alike(rows.counts, steady):
            self._iterate(
                Segments(self.receiver.backend, rows.take(some), size), some, bodies, readings
            )
        for n in chosen:
            self._retry(rows, n, hits[n], bodies, readings)
        return readings

    def _first_pass(self, rows: FieldRows, bodies: Sequence[Field]) -> list[Reading]:
        receiver, segments = self.receiver, Segments(self.receiver.backend, rows, _SHORT_ROWS)
        is_cheap = (receiver.packets_only and receiver.rounds > 0) or not bodies[0].iterates
        bits, snr_db, outputs = segments.detect_once(Effort.LINEAR if is_cheap else Effort.FULL)
        soft = [None] * len(bodies) if receiver.packets_only else segments.soft(outputs)
        payloads = read_fields(bodies, bits, segments.row_edges)
        channels = segments.soundings() if receiver.keeps_channel else [None] * len(bodies)
        measured = rows.cfo.tolist(), snr_db.tolist(), segments.error_powers(outputs, bodies)
        return [*map(Reading, payloads, *measured, soft, channels)]

    def _retry(
        self,
        rows: FieldRows,
        n: int,
        hit: np.void,
        bodies: Sequence[Field],
        readings: list[Reading],
    ) -> None:
        """Steps 3 and 4."""
        reading, one, antennas = readings[n], np.array([n]), len(rows.shape.layout.training)
        preamble_db = 10 * np.log10(hit["power"] / (antennas * hit["noise"]))
        if reading.is_fading and self._may_retry(reading):
            segments = Segments(self.receiver.backend, rows.take(one), _SHORT_ROWS)
            segments.follow_channel()
            self._iterate(segments, one, bodies, readings)
        if reading.snr_db < preamble_db - _MISFIT_DB and self._may_retry(reading):
            size = min(int(rows.counts[n]), _LOOP_ROWS)
            self._iterate(Segments(_unsmoothed(), rows.take(one), size), one, bodies, readings)

    def _may_retry(self, reading: Reading) -> bool:
        return not have_passed(reading.payloads) and bool(self.allow(_RETRY_PROMISE)[0])

    def _iterate(
        self, segments: Segments, some: np.ndarray, bodies: Sequence[Field], readings: list[Reading]
    ) -> None:
        """Run the turbo loop on `some` of the bodies, and improve their readings."""
        receiver, rounds = self.receiver, np.zeros(len(some), np.int32)
        fields = [bodies[n] for n in some]
        with FieldWorkspace.estimated(segments, fields) as work:
            radios = IdealRadios(work, FrameFacts(np.arange(len(some))))
            receiver.policy(self.allow).iterate_coded(radios, rounds)
        soft = None if receiver.packets_only else segments.soft(work.outputs)
        powers = segments.error_powers(work.outputs, fields)
        for k, doubt in enumerate(np.split(work.doubt, segments.edges[1:-1])):
            reading = readings[some[k]]
            reading.rounds += int(rounds[k])
            reading.is_fading |= doubt[0] < _GOOD_START * doubt.max()
            reading.payloads = better(reading.payloads, work.payloads[k])
            if reading.payloads is work.payloads[k]:
                reading.error_power, reading.soft = powers[k], soft[k] if soft else None


@cache
def _unsmoothed() -> Backend:
    return CpuBackend(LeastSquaresEstimator, CancellingDetector())


def _alike(counts: np.ndarray, chosen: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Sizes of segment, each with a few of the chosen fields that take it."""
    sizes = np.minimum(counts[chosen], _LOOP_ROWS)
    for size in np.unique(sizes).tolist():
        some = chosen[sizes == size]
        loops = counts[some].cumsum() // _MOST_BATCH_ROWS
        for loop in np.unique(loops):
            yield size, some[loops == loop]


def _fill_empty_elements(rows: FieldRows, n: int, body: Field) -> None:
    """A refit would take empty elements for data, so they get those of the row before."""
    layout, last = body.layout, rows.firsts[n] + rows.shape.training_rows + rows.counts[n] - 1
    bins = np.flatnonzero(layout.data[layout.band])[body.empty_elements]
    rows.values[last, :, bins] = rows.values[last - 1, :, bins]
