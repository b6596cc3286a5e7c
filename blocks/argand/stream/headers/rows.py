"""Fields as the receiver has them: rows of demodulated symbols, with their training first.

A row is one OFDM symbol. Under a space-time code it is two, on twice the antennas and streams.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from argand.kernels.cpu.decoding.fields import BitPlaces
from argand.kernels.cpu.sync.fields import MOST_SLIP_SAMPLES, demodulate_fields, field_tables
from argand.kernels.vectors import padded, uninitialised
from argand.phy.reference import KEPT_PLANS
from argand.waveform import FrameFormat, FrameLayout, UserFormat
from argand.waveform.fields import FieldLayout
from argand.waveform.space_time import paired_channel, paired_symbols


@lru_cache(KEPT_PLANS)
def _shared(layout: FrameLayout) -> FrameLayout:
    """One object for equal layouts, which are then quick to compare."""
    return layout


class RowShape:
    """What the rows of one `FieldLayout` hold. Get one from `row_shape`.

    Attributes:
        known: [stream, training row, bin], on the scale of unit-power data.
        streams, elements, is_conjugate: [data symbol of a row]; where the detector has each.
    """

    def __init__(self, layout: FieldLayout) -> None:
        self.layout, self.tables = layout, field_tables(layout)
        self.bins = layout.band.stop - layout.band.start
        self.row_elements = int(layout.data.sum())
        self.row_bits = layout.joint_symbols * layout.symbol_bits
        self.known = layout.training / layout.data_gain
        if layout.alamouti_streams:
            size = np.linalg.norm(self.known[0], axis=0)
            self.known = np.eye(2 * layout.streams)[..., None] * size
            self._to_channel = np.linalg.pinv(layout.training[..., layout.band].T)
        places = np.indices([layout.joint_symbols, self.row_elements, layout.streams])
        second, self.elements, stream = places.reshape(3, -1)
        self.streams, self.is_conjugate = layout.joint_symbols * stream + second, second > 0
        self.format = lru_cache(KEPT_PLANS)(self._format)
        self.bit_places = lru_cache(KEPT_PLANS)(self._bit_places)

    @property
    def training_rows(self) -> int:
        return self.known.shape[1]

    def paired(self, rows: np.ndarray) -> np.ndarray:
        """One field's symbols [symbol, rx, bin] -> its rows under the space-time code."""
        layout, trained = self.layout, len(self.layout.training_starts)
        h = np.zeros((len(layout.training), *rows.shape[1:]), np.complex64)
        h[..., : self.bins] = np.einsum(
            "kst,trk->srk", self._to_channel, rows[:trained, :, : self.bins]
        )
        training = paired_channel(h, layout.alamouti_streams)
        training[..., : self.bins] *= self.known[0, 0, layout.band]
        return np.vstack([training, paired_symbols(rows[trained:])])

    def _format(self, data_rows: int) -> FrameFormat:
        """That of a segment. Its prefix only tells the estimator how long the echoes may be."""
        layout = self.layout
        is_data = np.arange(self.training_rows + data_rows) >= self.training_rows
        prefix = layout.echo_samples or layout.prefix_samples
        segment = FrameLayout(
            known=np.pad(self.known, [(0, 0), (0, data_rows), (0, 0)]).astype(np.complex64),
            data=np.outer(is_data, layout.data),
            prefix_samples=np.full(len(is_data), prefix),
        )
        return FrameFormat(
            _shared(segment), (UserFormat(range(len(self.known)), layout.constellation),)
        )

    def _bit_places(self, row_length: int) -> BitPlaces:
        """In LLRs [stream, bit, element] whose rows have this length."""
        layout, bits = self.layout, self.layout.constellation.bits
        order = layout.symbol_bits * np.arange(layout.joint_symbols)[:, None] + layout.places
        symbol, bit = np.divmod(order.ravel(), bits)
        offsets = (self.streams[symbol] * bits + bit) * row_length + self.elements[symbol]
        is_flipped = (self.is_conjugate[symbol] & (bit == 1)) ^ layout.inverted
        return BitPlaces(offsets.astype(np.uint32), 1 - 2 * is_flipped.astype(np.float32))


row_shape = lru_cache(KEPT_PLANS)(RowShape)


class FieldRows(NamedTuple):
    """Some fields of one layout.

    Attributes:
        values: [row, rx, bin] complex; bins are padded to whole vectors.
        firsts: [field]; the first of each one's training rows.
        counts: [field]; of its rows of data, which follow those.
        cfo, fading: [field]; as `demodulate_fields` gives them.
    """

    shape: RowShape
    values: np.ndarray
    firsts: np.ndarray
    counts: np.ndarray
    cfo: np.ndarray
    fading: np.ndarray

    def take(self, fields: np.ndarray) -> "FieldRows":
        """Some of them."""
        return FieldRows(self.shape, self.values, *(part[fields] for part in self[2:]))


def margin_samples(layout: FieldLayout) -> int:
    """How far before a frame's start, and past a field's end, `demodulate` may read."""
    return MOST_SLIP_SAMPLES + layout.prefix_samples + abs(layout.late_samples) + 8


def demodulate(
    layout: FieldLayout, samples: np.ndarray, hits: np.ndarray, symbols: np.ndarray
) -> FieldRows:
    """So many `symbols` of each hit's field."""
    shape, trained, starts = row_shape(layout), len(layout.training_starts), hits["start"]
    last = max(layout.first_sample, layout.training_starts.max() + layout.fft_size)
    ends = starts + last + symbols * layout.symbol_samples
    if starts.min() < (margin := margin_samples(layout)) or ends.max() + margin > len(samples):
        raise ValueError(
            f"fields from {starts.min()} to {ends.max()} overrun {len(samples)} samples"
        )
    edges = np.zeros(len(hits) + 1, np.intp)
    np.cumsum(trained + symbols, out=edges[1:])
    values = uninitialised(np.complex64, edges[-1], samples.shape[1], padded(shape.bins))
    found = demodulate_fields(samples, hits, edges, shape.tables, values)
    if not layout.alamouti_streams:
        return FieldRows(shape, values, edges[:-1], symbols, *found)
    by_field = [*map(shape.paired, np.split(values, edges[1:-1]))]
    firsts = np.cumsum([0, *map(len, by_field[:-1])])
    return FieldRows(shape, np.vstack(by_field), firsts, symbols // 2, *found)
