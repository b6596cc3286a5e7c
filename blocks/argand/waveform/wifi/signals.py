"""The SIGNAL fields, and the data field that they announce: sections 17.3.4 and 19.3.9.4.3.

A header here is the bytes of L-SIG, and then those of any HT-SIG, without their tails.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from argand.fec.convolutional import RATES, Convolutional
from argand.fec.field_codes import FieldCode
from argand.fec.wifi_ldpc import WifiLdpc
from argand.waveform.fields import CRC_BYTES, FieldLayout
from argand.waveform.headers import DAMAGED, FieldDecoder
from argand.waveform.wifi.psdu import SERVICE_BYTES, DataField, crc8
from argand.waveform.wifi.tones import PREAMBLE, SYMBOL_SAMPLES, ht_layout, legacy_layout

SAMPLE_RATE_HZ = 20e6
L_SIG, HT_SIG = Convolutional(18), Convolutional(42)
L_SIG_BYTES = 3
_HT_SIG_BYTES, _CHECKED_BITS = 6, 34
_L_SIG_END = len(PREAMBLE.samples) + SYMBOL_SAMPLES
LONGEST_SAMPLES = _L_SIG_END + 1366 * SYMBOL_SAMPLES
"""What L-SIG can announce: 4095 bytes at 6 Mbit/s, which take 5.484 ms."""

# By MCS: the bits on a tone, and the code rate.
_LEGACY = [
    (1, "1/2"),
    (1, "3/4"),
    (2, "1/2"),
    (2, "3/4"),
    (4, "1/2"),
    (4, "3/4"),
    (6, "2/3"),
    (6, "3/4"),
]
_HT = [
    (1, "1/2"),
    (2, "1/2"),
    (2, "3/4"),
    (4, "1/2"),
    (4, "3/4"),
    (6, "2/3"),
    (6, "3/4"),
    (6, "5/6"),
]
_RATE_BITS = [int(text[::-1], 2) for text in "1101 1111 0101 0111 1001 1011 0001 0011".split()]  # noqa: SIM905
_ALIKE = 0.5  # the correlation of an L-SIG with its repeat, at the lowest SNR that decodes


class HtSignal(NamedTuple):
    """The contents of HT-SIG, in their order."""

    mcs: int
    is_40_mhz: int
    psdu_bytes: int
    smoothing: int = 1
    not_sounding: int = 1
    reserved: int = 1
    aggregate: int = 0
    stbc: int = 0
    ldpc: int = 0
    short_guard: int = 0
    extension_streams: int = 0


_WIDTHS = 7, 1, 16, 1, 1, 1, 1, 2, 1, 1, 2
_SHIFTS = np.cumsum([0, *_WIDTHS[:-1]]).tolist()


def legacy_header(mcs: int, psdu_bytes: int) -> bytes:
    """L-SIG."""
    value = _RATE_BITS[mcs] | psdu_bytes << 5
    return (value | value.bit_count() % 2 << 17).to_bytes(L_SIG_BYTES, "little")


def ht_header(signal: HtSignal) -> bytes:
    """HT-SIG, behind an L-SIG that makes legacy stations wait for as long as the frame lasts."""
    value = sum(part << shift for part, shift in zip(signal, _SHIFTS, strict=True))
    value |= crc8(value, _CHECKED_BITS) << _CHECKED_BITS
    symbols = -(-(ht_body(signal).end_sample - _L_SIG_END) // SYMBOL_SAMPLES)
    return legacy_header(0, 3 * symbols - 3) + value.to_bytes(_HT_SIG_BYTES, "little")


def ht_body(signal: HtSignal) -> DataField:
    """For an MCS up to 31."""
    (bits, rate), streams = _HT[signal.mcs % 8], 1 + signal.mcs // 8
    layout = ht_layout(bits, streams, signal.stbc, bool(signal.short_guard), bool(signal.ldpc))
    data_bits = 8 * (SERVICE_BYTES + signal.psdu_bytes)
    code: FieldCode = Convolutional(data_bits, rate)
    if signal.ldpc:
        code = WifiLdpc(data_bits, rate, layout.joint_symbols * layout.symbol_bits)
    return DataField(layout, code, facts=_facts("ht", signal, layout, rate))


def _facts(
    name: str, signal: HtSignal, layout: FieldLayout, rate: str
) -> dict[str, str | int | float]:
    bits_per_s = layout.symbol_bits * RATES[rate] * SAMPLE_RATE_HZ / layout.symbol_samples
    return {
        "format": name,
        "mcs": signal.mcs,
        "streams": layout.streams,
        "rate_mbps": round(bits_per_s / 1e6, 1),
        "short_guard": bool(signal.short_guard),
        "ldpc": bool(signal.ldpc),
        "stbc": signal.stbc,
        "aggregate": bool(signal.aggregate),
    }


@lru_cache(4096)
def _legacy_signal(l_sig: bytes) -> tuple[int, int] | None:
    """Its MCS and length, unless it is damaged. A receiver must ignore the reserved bit."""
    value = int.from_bytes(l_sig, "little")
    if value.bit_count() % 2 or value & 0xF not in _RATE_BITS:
        return None
    return _RATE_BITS.index(value & 0xF), value >> 5 & 0xFFF


def _passes(sig: bytes) -> bool:
    """The CRC of HT-SIG, which VHT-SIG-A shares."""
    value = int.from_bytes(sig, "little")
    return crc8(value, _CHECKED_BITS) == value >> _CHECKED_BITS


@lru_cache(4096)
def body_of(header: bytes) -> DataField | str:
    """As `HeaderWaveform.body_of`. A good HT-SIG has no need of its L-SIG."""
    if ht_sig := header[L_SIG_BYTES:]:
        return _checked_ht_body(ht_sig)
    if not (legacy := _legacy_signal(header)) or legacy[1] <= CRC_BYTES:
        return DAMAGED
    mcs, psdu_bytes = legacy
    bits, rate = _LEGACY[mcs]
    layout, code = legacy_layout(bits), Convolutional(8 * (SERVICE_BYTES + psdu_bytes), rate)
    return DataField(
        layout, code, facts=_facts("legacy", HtSignal(mcs, 0, psdu_bytes), layout, rate)
    )


def _checked_ht_body(ht_sig: bytes) -> DataField | str:
    value = int.from_bytes(ht_sig, "little")
    signal = HtSignal(
        *(value >> shift & 2**width - 1 for shift, width in zip(_SHIFTS, _WIDTHS, strict=True))
    )
    if not _passes(ht_sig):
        return DAMAGED
    if signal.is_40_mhz:
        return "unsupported 40 MHz frames"
    if signal.mcs > 31:
        return "unsupported frames of unequal modulation"
    if signal.extension_streams or not signal.psdu_bytes:
        return "unsupported sounding frames"
    streams = 1 + signal.mcs // 8
    if signal.stbc > min(streams, 4 - streams) or signal.psdu_bytes <= CRC_BYTES:
        return DAMAGED
    body = ht_body(signal)
    return body if body.end_sample <= LONGEST_SAMPLES else DAMAGED


def read_headers(llr: np.ndarray, decode: FieldDecoder) -> list[DataField | str]:
    """From the three symbols after the preamble: LLRs [frame, symbol, (I, Q), coded bit].

    Formats differ in which of those symbols have their BPSK on Q, and HE repeats L-SIG.
    """
    sizes = abs(llr).sum(3)
    is_on_q = sizes[..., 1] > sizes[..., 0]
    first, second = np.sign(llr[:, :2, 0]).swapaxes(0, 1)
    l_sigs = decode(L_SIG, llr[:, 0, 0])
    legacy = [*map(_legacy_signal, l_sigs)]
    bodies = [*map(body_of, l_sigs)]
    # All later formats announce 6 Mbit/s.
    may_be_later = np.array([not (signal and signal[0]) for signal in legacy])

    def read(
        is_chosen: np.ndarray, code: FieldCode, *places: tuple[int, int]
    ) -> Iterator[tuple[int, bytes]]:
        """The chosen frames, each with a field on these symbols and axes."""
        if len(frames := np.flatnonzero(is_chosen)):
            soft = np.hstack([llr[frames, symbol, axis] for symbol, axis in places])
            yield from zip(frames.tolist(), decode(code, soft), strict=True)

    for n, again in read(may_be_later & ((first * second).mean(1) > _ALIKE), L_SIG, (1, 0)):
        if again == l_sigs[n] and (signal := legacy[n]):
            bodies[n] = f"unsupported {'HE' if signal[1] % 3 else 'EHT'} frames"
    for n, sig in read(may_be_later & ~is_on_q[:, 1] & is_on_q[:, 2], HT_SIG, (1, 0), (2, 1)):
        bodies[n] = "unsupported VHT frames" if _passes(sig) else bodies[n]
    for n, sig in read(may_be_later & is_on_q[:, 1] & is_on_q[:, 2], HT_SIG, (1, 1), (2, 1)):
        bodies[n] = body_of(bytes(L_SIG_BYTES) + sig)
    for n, sig in read(is_on_q[:, 0] & is_on_q[:, 1], HT_SIG, (0, 1), (1, 1)):
        bodies[n] = "unsupported greenfield frames" if _passes(sig) else bodies[n]
    return bodies
