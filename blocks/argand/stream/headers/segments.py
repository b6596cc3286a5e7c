"""Cutting fields of any length into segments of one, so that they can share a plan and a batch.

A segment is a small frame of its own: its field's training, and then a run of data rows. A field's
last segment overlaps the one before it. One that is shorter than a segment repeats its rows.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from argand.kernels.cpu.decoding.fields import collect_bits, spread_bits
from argand.kernels.cpu.evm import error_power
from argand.kernels.cpu.sync.fields import cut_segments
from argand.phy.backend import Backend, Effort, Workspace
from argand.phy.detection import Detection
from argand.runtime.items import Sounding
from argand.stream.decoded import Soft
from argand.stream.headers.rows import FieldRows
from argand.waveform.fields import Field
from argand.waveform.space_time import unpaired_channel

_EVM_SYMBOLS = 256  # of each stream in a segment
_FOLLOWING_REFITS = 2
_CHANGE_GAIN = 0.3  # the share of each segment's change that goes into the rate of change


class Segments:
    """Those of some fields. Data rows are counted through all of these, one after another.

    Args:
        size: the data rows in a segment.

    Attributes:
        edges: [field + 1]; where each one's segments start, and where the last one's end.
        row_edges: the same, for data rows.
        rows: [segment, row]; which data rows each holds.
        grids: [segment, rx, training and data row, bin].
    """

    def __init__(self, backend: Backend, fields: FieldRows, size: int) -> None:
        self.shape, self.size = (shape := fields.shape), size
        self.format = shape.format(size)
        self.plan = backend.plan(self.format, antennas := fields.values.shape[1])
        counts = fields.counts
        self.edges, self.row_edges = np.zeros((2, len(counts) + 1), np.intp)
        np.cumsum(-(-counts // size), out=self.edges[1:])
        np.cumsum(counts, out=self.row_edges[1:])
        self.owners = self._alike = owners = np.arange(len(counts)).repeat(np.diff(self.edges))
        nominal = size * (np.arange(len(owners)) - self.edges[owners])
        starts = np.minimum(nominal, np.maximum(counts - size, 0)[owners])
        within = starts[:, None] + np.arange(size)
        # Of a row's copies, the first gives its soft bits.
        self._is_home = (nominal[:, None] <= within) & (within < counts[owners, None])
        within %= counts[owners, None]
        self.rows = self.row_edges[owners, None] + within

        chosen = np.empty((len(owners), shape.training_rows + size), np.intp)
        chosen[:, : shape.training_rows] = np.arange(shape.training_rows)
        chosen[:, shape.training_rows :] = shape.training_rows + within
        self.grids = np.empty((len(owners), antennas, chosen.shape[1], shape.bins), np.complex64)
        cut_segments(fields.values, chosen + fields.firsts[owners, None], self.grids)

    def batches(self) -> list[slice]:
        """Runs of segments that one workspace takes."""
        count, most = len(self.grids), self.plan.most_frames
        return [slice(first, min(first + most, count)) for first in range(0, count, most)]

    def estimate(self, batch: slice, out: Detection) -> AbstractContextManager[Workspace]:
        """Fit a batch to its training."""
        return self.plan.estimate_alike(
            torch.from_numpy(self.grids[batch]), self._alike[batch], out
        )

    def new_bits(self) -> np.ndarray:
        """Room for LLRs [data row, coded bit]."""
        return np.empty((self.row_edges[-1], self.shape.row_bits), np.float32)

    def collect(self, batch: slice, llr: Tensor, bits: np.ndarray) -> None:
        """Copy a batch's LLRs into the rows of `new_bits` that are at home in it."""
        is_home = self._is_home[batch]
        firsts, first_row = self._firsts(llr)[is_home], self.rows[batch.start][is_home[0]][0]
        places = self.shape.bit_places(llr.shape[3])
        collect_bits(llr.numpy().ravel(), firsts, places, bits[first_row:])

    def spread(self, batch: slice, segments: np.ndarray, bits: np.ndarray, prior: Tensor) -> None:
        """Copy such rows into the prior of some `segments`, which count from the batch's first."""
        firsts, places = (
            self._firsts(prior)[segments].ravel(),
            self.shape.bit_places(prior.shape[3]),
        )
        spread_bits(bits[self.rows[batch][segments].ravel()], firsts, places, prior.numpy().ravel())

    def soft(self, outputs: list[Detection]) -> list[Soft]:
        """Each field's, from the outputs of all batches."""
        shape, (segment, row) = self.shape, np.nonzero(self._is_home)
        symbols, error_var, llr = (torch.cat(parts).numpy() for parts in zip(*outputs, strict=True))
        elements = row[:, None] * shape.row_elements + shape.elements
        symbols, error_var = (
            part[segment[:, None], shape.streams, elements] for part in (symbols, error_var)
        )
        llr = llr[segment[:, None], shape.streams, :, elements]
        symbols.imag[:, shape.is_conjugate] *= -1
        llr[:, shape.is_conjugate, 1:2] *= -1
        by_field = (np.split(part, self.row_edges[1:-1]) for part in (symbols, error_var, llr))
        return [
            (s.ravel(), v.ravel(), b.reshape(s.size, -1)) for s, v, b in zip(*by_field, strict=True)
        ]

    def error_powers(self, outputs: list[Detection], fields: Sequence[Field]) -> list[float]:
        """Each field's, for its EVM. NaN where its symbols are not on the constellation."""
        rows = np.minimum(np.diff(self.row_edges), self.size)[self.owners]
        rows[self.edges[1:] - 1] -= [not field.is_padded for field in fields]  # it is partly empty
        elements, constellations = rows * self.shape.row_elements, self.format.constellations
        by_batch = [
            error_power(s.numpy(), v.numpy(), constellations, elements[batch], _EVM_SYMBOLS)
            for batch, (s, v, _) in zip(self.batches(), outputs, strict=True)
        ]
        sums = np.add.reduceat(np.concatenate(by_batch).mean(1), self.edges[:-1])
        is_measured = [field.iterates for field in fields]
        return np.where(is_measured, sums / np.diff(self.edges), np.nan).tolist()

    def soundings(self) -> list[Sounding]:
        """Each field's channel at its training, from every space-time stream."""
        layout, found = self.shape.layout, []
        for first in self.edges[:-1].tolist():
            with self.estimate(slice(first, first + 1), self.plan.outputs(1)) as work:
                h = work.channel(0).h[0, :, :, 0].numpy().swapaxes(0, 1)
            h = unpaired_channel(h, layout.alamouti_streams) if layout.alamouti_streams else h
            unitary = h.swapaxes(0, 1) / layout.fft_size**0.5  # the rows' FFT is not
            first_subcarrier = layout.band.start - layout.fft_size // 2
            found.append(Sounding(unitary[None, :, :, None], first_subcarrier))
        return found

    def detect_once(self, effort: Effort) -> tuple[np.ndarray, np.ndarray, list[Detection]]:
        """Under the training's fit alone: the LLRs, each field's SNR in dB, and the outputs."""
        bits, snr_db, outputs = self.new_bits(), [], []
        for batch in self.batches():
            outputs.append(out := self.plan.outputs(count := batch.stop - batch.start))
            with self.estimate(batch, out) as work:
                work.detect(np.arange(count), effort)
                snr_db.append(work.snr_db().numpy())
            self.collect(batch, out.llr, bits)
        return bits, np.concatenate(snr_db)[self.edges[:-1]], outputs

    def follow_channel(self) -> None:
        """Give each later segment of a single field the training that it would have had.

        Decisions on one segment after another show their mean channels, which are extrapolated at
        their recent rate of change. The new training keeps the real one's noise, as the estimator
        measures it there.
        """
        known = self.shape.known[..., self.shape.layout.band].astype(np.complex64)
        only, no, trained = np.zeros(1, np.intp), np.zeros(1, bool), self.shape.training_rows
        self._alike = np.arange(len(self.grids))
        for n, step in enumerate(np.diff(self.rows[:, 0]) / self.size):
            with self.estimate(slice(n, n + 1), self.plan.outputs(1)) as work:
                if not n:
                    fitted = work.channel(0).h[0, :, :, :trained].numpy()
                    noise = self.grids[0, :, :trained] - (fitted * known).sum(1)
                for _ in range(_FOLLOWING_REFITS):
                    work.detect(only, Effort.FULL)
                    work.refit(only, no)
                h = work.channel(0).h[0, :, :, trained:].numpy().mean(2, keepdims=True)
            if not n:
                last, change = h, np.zeros_like(h)
            last, change = h, change + _CHANGE_GAIN * (h - last - change)
            self.grids[n + 1, :, :trained] = ((h + step * change) * known).sum(1) + noise

    def _firsts(self, llr: Tensor) -> np.ndarray:
        """[segment, row]: where each row starts in a batch's flat LLRs."""
        segments = llr.stride(0) * np.arange(len(llr))
        return segments[:, None] + self.shape.row_elements * np.arange(self.size)
