"""Whole fields as the frames of a turbo loop.

Each segment is fitted and detected as an uncoded frame of its own. A field's decoder ties its
segments together.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor

from argand.fec import Decoded
from argand.fec.field_codes import Uncoded
from argand.kernels.cpu.decoding.fields import decode_fields, field_extrinsic
from argand.phy.backend import Effort, Steps, Workspace
from argand.phy.decoding import CERTAIN_NATS, PRIOR_LIMIT_NATS
from argand.phy.detection import Detection
from argand.stream.headers.segments import Segments
from argand.waveform import Payload
from argand.waveform.fields import Field


def read_fields(
    fields: Sequence[Field], bits: np.ndarray, edges: np.ndarray
) -> list[list[Payload]]:
    """Decode and check fields, whose LLRs [row, coded bit] lie between these rows."""
    data = decode_fields(
        [field.code for field in fields], bits.ravel(), (edges * bits.shape[1]).tolist()
    )
    return [field.unpack(its_data) for field, its_data in zip(fields, data, strict=True)]


def have_passed(payloads: list[Payload]) -> bool:
    """Whether none has failed its CRC."""
    return all(payload.crc_ok is not False for payload in payloads)


def better(old: list[Payload], new: list[Payload]) -> list[Payload]:
    """Of two readings of one field, that which delivers more."""
    sizes = [
        sum(len(each.data) for each in both if each.crc_ok is not False) for both in (old, new)
    ]
    return old if sizes[0] > sizes[1] else new


class FieldWorkspace(Steps):
    """Its frames are fields. Their noise and SNR are those of their first segments.

    Attributes:
        payloads: each field's best so far.
        doubt: [segment]; the mean that the last `feed_back` has left of its bits.
    """

    def __init__(
        self,
        segments: Segments,
        fields: Sequence[Field],
        batches: Sequence[Workspace],
        outputs: list[Detection],
    ) -> None:
        self._segments, self._fields, self.outputs = segments, fields, outputs
        self._batches = [*zip(segments.batches(), batches, strict=True)]
        self._bits, self._extrinsic = segments.new_bits(), segments.new_bits()
        self.frames, self.decoders = len(fields), [self]
        self.payloads: list[list[Payload]] = [[] for _ in fields]
        self.crc_ok = np.zeros((len(fields), 1), bool)
        self.doubt = np.ones(len(segments.grids))

    @classmethod
    @contextmanager
    def estimated(cls, segments: Segments, fields: Sequence[Field]) -> Iterator["FieldWorkspace"]:
        """With every segment fitted to its training."""
        plan, batches = segments.plan, segments.batches()
        outputs = [plan.outputs(batch.stop - batch.start) for batch in batches]
        with ExitStack() as fitted:
            works = [
                fitted.enter_context(segments.estimate(batch, out))
                for batch, out in zip(batches, outputs, strict=True)
            ]
            yield cls(segments, fields, works, outputs)

    def detect(self, frames: np.ndarray, effort: Effort, only_failed: bool = False) -> None:
        for batch, work, chosen in self._of(frames):
            work.detect(chosen, effort)
            self._segments.collect(batch, work.llr, self._bits)

    def refit(self, frames: np.ndarray, interference: np.ndarray) -> None:
        is_searched = np.isin(self._segments.owners, frames[interference])
        for batch, work, chosen in self._of(frames):
            work.refit(chosen, is_searched[batch][chosen])

    def decode(self, frames: np.ndarray, patient: np.ndarray) -> np.ndarray:
        for f in frames.tolist():
            (found,) = read_fields(
                [self._fields[f]], self._bits, self._segments.row_edges[f : f + 2]
            )
            self.payloads[f], self.crc_ok[f] = better(self.payloads[f], found), have_passed(found)
        return self.crc_ok[frames, 0]

    def feed_back(self, frames: np.ndarray) -> np.ndarray:
        row_doubt = np.zeros(len(self._bits))
        for f in frames.tolist():
            field, rows = self._fields[f], self._rows(f)
            extrinsic = field_extrinsic(field.code, self._bits[rows].ravel())
            prior, count = self._extrinsic[rows].ravel(), len(extrinsic)
            extrinsic.clip(-PRIOR_LIMIT_NATS, PRIOR_LIMIT_NATS, prior[:count])
            prior[count:] = 0
            # With no code, only the detector can tell whether a refit has helped.
            evidence = (self._bits if isinstance(field.code, Uncoded) else self._extrinsic)[rows]
            doubt = 1 - np.minimum(abs(evidence) / CERTAIN_NATS, 1) ** 2
            doubt.ravel()[count:] = 0
            row_doubt[rows] = doubt.mean(1)
        for batch, work, chosen in self._of(frames):
            work.feed_back(chosen)  # it has no decoders, so this only readies its prior
            self._segments.spread(batch, chosen, self._extrinsic, work.prior)
            self.doubt[batch][chosen] = row_doubt[self._segments.rows[batch][chosen]].mean(1)
        return np.array([row_doubt[self._rows(f)].mean() for f in frames.tolist()])

    def coupling_db(self, frames: np.ndarray) -> np.ndarray:
        return np.concatenate([work.coupling_db(some) for _, work, some in self._heads(frames)])

    def noise_cov(self, frames: np.ndarray) -> np.ndarray:
        return np.concatenate([work.noise_cov(some) for _, work, some in self._heads(frames)])

    def snr_db(self) -> Tensor:
        return torch.cat([work.snr_db() for _, work in self._batches])[self._segments.edges[:-1]]

    def decoded(self) -> Decoded:
        """Each field's packets, one after another."""
        return Decoded([b"".join(p.data for p in each) for each in self.payloads], self.crc_ok)

    def _rows(self, field: int) -> slice:
        return slice(*self._segments.row_edges[field : field + 2])

    def _of(self, frames: np.ndarray) -> Iterator[tuple[slice, Workspace, np.ndarray]]:
        """Each batch that has segments of these fields, and their places in it."""
        is_wanted = np.zeros(self.frames, bool)
        is_wanted[frames] = True
        return self._marked(is_wanted[self._segments.owners])

    def _heads(self, frames: np.ndarray) -> Iterator[tuple[slice, Workspace, np.ndarray]]:
        """The same for their first segments only."""
        is_wanted = np.zeros(len(self.doubt), bool)
        is_wanted[self._segments.edges[frames]] = True
        return self._marked(is_wanted)

    def _marked(self, is_wanted: np.ndarray) -> Iterator[tuple[slice, Workspace, np.ndarray]]:
        for batch, work in self._batches:
            if len(chosen := np.flatnonzero(is_wanted[batch])):
                yield batch, work, chosen
