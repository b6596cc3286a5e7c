"""The `grid` kind: anybody's uncoded OFDM frame."""

from collections.abc import Sequence

import numpy as np

from argand.fec import Decoded
from argand.waveform.base import Payload, Waveform
from argand.waveform.constellation import Constellation
from argand.waveform.layout import FrameLayout


class GridWaveform(Waveform):
    """Bits go straight onto the data elements, with no header, scrambling or CRC."""

    has_crc = False

    def __init__(
        self,
        *,
        layout: FrameLayout,
        modulation: str,
        sample_rate_hz: float,
        max_cfo_hz: float | None = None,
        carrier_frequency_hz: float | None = None,
    ) -> None:
        self.constellation = Constellation.named(modulation)
        super().__init__(
            layout,
            [self.constellation] * layout.streams,
            sample_rate_hz,
            max_cfo_hz,
            carrier_frequency_hz,
        )
        self._shape = (layout.data_elements, layout.streams, self.constellation.bits)
        self.payload_bytes = int(np.prod(self._shape)) // 8

    def encode(self, payloads: Sequence[bytes], first_frame: int = 0) -> np.ndarray:
        self._check_sizes(payloads, self.payload_bytes)
        padded = [list(payload.ljust(self.payload_bytes + 1, b"\0")) for payload in payloads]
        bits = np.unpackbits(np.array(padded, np.uint8), 1, count=int(np.prod(self._shape)))
        return self.constellation.map(bits.reshape(-1, *self._shape))

    def decode(self, llr: np.ndarray, decoded: Sequence[Decoded]) -> list[list[Payload]]:
        return [[Payload(np.packbits(frame < 0)[: self.payload_bytes].tobytes())] for frame in llr]
