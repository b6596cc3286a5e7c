"""The `grid` kind: anybody's uncoded OFDM frame."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from argand.errors import ArgandError
from argand.fec import Decoded
from argand.waveform.base import Payload, Waveform
from argand.waveform.constellation import Constellation
from argand.waveform.layout import FrameLayout


class GridWaveform(Waveform):
    """Bits go straight onto the data elements, with no header, scrambling or CRC.

    Args:
        modulation: one for the frame, or one for each OFDM symbol that has data.
    """

    has_crc = False

    def __init__(
        self,
        *,
        layout: FrameLayout,
        modulation: str | list[str],
        sample_rate_hz: float,
        max_cfo_hz: float | None = None,
        carrier_frequency_hz: float | None = None,
    ) -> None:
        data_symbols = int(layout.data.any(1).sum())
        names = [modulation] * data_symbols if isinstance(modulation, str) else modulation
        if len(names) != data_symbols:
            raise ArgandError(
                f"modulation lists {len(names)} names, but the layout has {data_symbols} symbols "
                "with data"
            )
        by_symbol = tuple(map(Constellation.named, names))
        self.constellation = max(by_symbol, key=lambda each: each.bits)
        super().__init__(
            layout,
            [self.constellation] * layout.streams,
            sample_rate_hz,
            max_cfo_hz,
            carrier_frequency_hz,
        )
        if len({*by_symbol}) > 1:
            self.format = replace(self.format, symbol_constellations=by_symbol)
        self._shapes = [
            (run.elements.stop - run.elements.start, layout.streams, run.constellations[0].bits)
            for run in self.format.runs
        ]
        self._ends = np.prod(self._shapes, 1).cumsum()  # of each run's bits
        self.payload_bytes = int(self._ends[-1]) // 8

    def encode(self, payloads: Sequence[bytes], first_frame: int = 0) -> np.ndarray:
        self._check_sizes(payloads, self.payload_bytes)
        padded = [list(payload.ljust(self.payload_bytes + 1, b"\0")) for payload in payloads]
        bits = np.unpackbits(np.array(padded, np.uint8), 1, count=int(self._ends[-1]))
        by_run = zip(np.split(bits, self._ends[:-1], 1), self._shapes, strict=True)
        return np.hstack([Constellation(s[2]).map(some.reshape(-1, *s)) for some, s in by_run])

    def decode(self, llr: np.ndarray, decoded: Sequence[Decoded]) -> list[list[Payload]]:
        by_run = [llr[:, run.elements, :, : run.constellations[0].bits] for run in self.format.runs]
        bits = np.hstack([(some < 0).reshape(len(llr), -1) for some in by_run])
        return [[Payload(np.packbits(frame)[: self.payload_bytes].tobytes())] for frame in bits]
