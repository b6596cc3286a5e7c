"""The `wifi` kind."""

from collections.abc import Sequence

import numpy as np

from argand.errors import ArgandError, check_choice, check_range
from argand.fec.field_codes import Uncoded, to_bits
from argand.waveform.fields import CRC_BYTES, Field, OfdmSymbols, with_crc
from argand.waveform.headers import FieldDecoder, HeaderWaveform
from argand.waveform.wifi import signals, tones
from argand.waveform.wifi.psdu import MOST_MPDU_BYTES, MOST_PSDU_BYTES, DataField, aggregate
from argand.waveform.wifi.signals import HT_SIG, L_SIG, L_SIG_BYTES, SAMPLE_RATE_HZ, HtSignal

_HEADER_SYMBOLS = 3
_SHORT_TRAINING_HZ = 625e3  # the offset that the preamble shows without ambiguity


class WifiWaveform(HeaderWaveform):
    """The receiver takes every format. The keys up to `mpdus` say what the transmitter sends.

    To the transmitter, a payload is an MPDU without its FCS, or is cut into several.

    Args:
        format: `legacy` or `ht`.
        mcs: 0 to 7 for 6 to 54 Mbit/s, or HT's 0 to 31.
        stbc: how many more antennas send than there are streams.
        mpdu_bytes: the most in one MPDU, before its FCS.
        mpdus: the most in one frame. With more than one, frames are A-MPDUs.
    """

    is_scrambled = True
    default_gap_samples = 320  # SIFS
    check_bytes = CRC_BYTES

    def __init__(
        self,
        *,
        format: str = "ht",
        mcs: int = 0,
        short_guard: bool = False,
        ldpc: bool = False,
        stbc: int = 0,
        mpdu_bytes: int = 1500,
        mpdus: int = 1,
        max_cfo_hz: float = _SHORT_TRAINING_HZ,
        carrier_frequency_hz: float | None = None,
    ) -> None:
        check_choice("format", format, ("legacy", "ht"))
        self._is_ht = format == "ht"
        check_range("mcs", mcs, 0, 31 if self._is_ht else 7)
        check_range("with this mcs, stbc", stbc, 0, min(1 + mcs // 8, 3 - mcs // 8))
        check_range("mpdu_bytes", mpdu_bytes, 1, MOST_MPDU_BYTES - CRC_BYTES)
        check_range("mpdus", mpdus, 1, 64)
        if not self._is_ht and (short_guard or ldpc or stbc or mpdus > 1):
            raise ArgandError('short_guard, ldpc, stbc and mpdus need format = "ht"')
        self._mpdu_bytes = mpdu_bytes
        self._signal = HtSignal(
            mcs, 0, 0, aggregate=mpdus > 1, stbc=stbc, ldpc=ldpc, short_guard=short_guard
        )
        self._check_length(len(self._psdu(bytes(mpdus * mpdu_bytes))))
        layout = tones.both_axes_layout()
        header = Field(layout, Uncoded(_HEADER_SYMBOLS * layout.symbol_bits))
        super().__init__(
            tones.PREAMBLE,
            header,
            mpdus * mpdu_bytes,
            SAMPLE_RATE_HZ,
            max_cfo_hz,
            carrier_frequency_hz,
        )

    def header_of(self, payload_bytes: int, number: int) -> bytes:
        psdu_bytes = len(self._psdu(bytes(payload_bytes)))
        if self._is_ht:
            return signals.ht_header(self._signal._replace(psdu_bytes=psdu_bytes))
        return signals.legacy_header(self._signal.mcs, psdu_bytes)

    def body_of(self, header: bytes) -> Field | str:
        return signals.body_of(header)

    def read_headers(self, llr: np.ndarray, decode: FieldDecoder) -> Sequence[Field | str]:
        return signals.read_headers(llr.reshape(len(llr), _HEADER_SYMBOLS, 2, -1), decode)

    def frame(self, payload: bytes, number: int) -> OfdmSymbols:
        body = self._body(header := self.header_of(len(payload), number))
        assert isinstance(body, DataField)
        data = body.modulate_psdu(self._psdu(payload), number)
        if not self._is_ht:
            return OfdmSymbols.joined(signal_symbols(header), data)
        antennas = len(data.values)
        legacy = tones.shifted(signal_symbols(header), tones.LEGACY_SHIFTS[antennas])
        ht = OfdmSymbols.joined(tones.ht_training(body.layout), data)
        return OfdmSymbols.joined(
            legacy.times(tones.LEGACY_GAIN), tones.shifted(ht, tones.HT_SHIFTS[antennas])
        )

    def sample_bodies(self) -> list[Field]:
        shapes = [(mcs, 0) for mcs in (0, 8, 16, 24)] + [(0, 1), (8, 1), (16, 1)]
        return [
            signals.ht_body(HtSignal(mcs, 0, 14, stbc=stbc, ldpc=stbc > 0)) for mcs, stbc in shapes
        ]

    def _psdu(self, payload: bytes) -> bytes:
        size = self._mpdu_bytes
        mpdus = [with_crc(payload[first : first + size]) for first in range(0, len(payload), size)]
        return aggregate(mpdus) if self._signal.aggregate else mpdus[0]

    def _check_length(self, psdu_bytes: int) -> None:
        check_range("a frame's length in bytes", psdu_bytes, 1, MOST_PSDU_BYTES)
        end_sample = signals.ht_body(self._signal._replace(psdu_bytes=psdu_bytes)).end_sample
        if self._is_ht and end_sample > signals.LONGEST_SAMPLES:
            raise ArgandError(
                f"a full frame would last {1e3 * end_sample / SAMPLE_RATE_HZ:.2f} ms, and the "
                "limit is 5.484; raise mcs, or lower mpdus or mpdu_bytes"
            )


def signal_symbols(header: bytes) -> OfdmSymbols:
    """The preamble, L-SIG and any HT-SIG, on one stream."""
    layout = tones.legacy_layout(1, 0)
    l_sig = layout.map(L_SIG.encode(to_bits(header)[: L_SIG.data_bits]))
    symbols = [l_sig]
    if ht_sig := header[L_SIG_BYTES:]:
        symbols.append(1j * layout.map(HT_SIG.encode(to_bits(ht_sig)[: HT_SIG.data_bits])))
    return OfdmSymbols.joined(tones.PREAMBLE.symbols, layout.fill(np.vstack(symbols)))
