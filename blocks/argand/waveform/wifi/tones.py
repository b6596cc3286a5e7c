"""What 802.11 sends on each tone, and where each bit goes: sections 17.3.5 and 19.3.9 to 11."""

from functools import cache

import numpy as np

from argand.waveform.constellation import Constellation
from argand.waveform.fields import FieldLayout, OfdmSymbols
from argand.waveform.headers import Preamble

FFT_SIZE, PREFIX, SHORT_PREFIX = 64, 16, 8
SYMBOL_SAMPLES = PREFIX + FFT_SIZE
TONES = np.arange(FFT_SIZE) - FFT_SIZE // 2
PILOT_TONES = -21, -7, 7, 21
LEGACY_DATA, HT_DATA = (
    tuple(k for k in range(-edge, edge + 1) if k not in (0, *PILOT_TONES)) for edge in (26, 28)
)
LEGACY_GAIN = (56 / 52) ** 0.5
"""In an HT frame, this gives the legacy fields the power of the others."""


def _signs(text: str) -> np.ndarray:
    return np.array([{"+": 1, "-": -1, "0": 0}[mark] for mark in text])


def _on_tones(tones: np.ndarray | tuple[int, ...], values: np.ndarray) -> np.ndarray:
    """[..., tone] -> [..., bin]"""
    bins = np.zeros((*values.shape[:-1], FFT_SIZE), complex)
    bins[..., np.add(tones, FFT_SIZE // 2)] = values
    return bins


def _scrambler_cycle() -> np.ndarray:
    bits = [1] * 7
    for n in range(127):
        bits.append(bits[n] ^ bits[n + 3])
    return np.array(bits[7:], np.uint8)


SCRAMBLER = _scrambler_cycle()
"""One period of x^7 + x^4 + 1, from the state of all ones."""
POLARITY = 1 - 2 * SCRAMBLER.astype(int)

_LONG = "++--++-+-++++++--++-+-++++0+--++-+-+-----++--+-+-++++"
_LTF = _on_tones(np.arange(-26, 27), _signs(_LONG))
_HT_LTF = _on_tones(np.arange(-28, 29), _signs(f"++{_LONG}--"))
_STF = _on_tones(np.arange(-24, 25, 4), _signs("+-+--+0--++++") * (1 + 1j) * (52 / 24) ** 0.5)
PREAMBLE = Preamble(np.array([_STF, _STF, _LTF, _LTF]), [2 * PREFIX, 0] * 2)
_COVERS = np.array([_signs(row) for row in ("+-++", "++-+", "+++-", "-+++")])
_HT_STF_END = len(PREAMBLE.samples) + 4 * SYMBOL_SAMPLES

# By the number of space-time streams.
_LTF_COUNTS = {1: 1, 2: 2, 3: 4, 4: 4}
_PILOT_PATTERNS = {1: "+++-", 2: "++-- +--+", 3: "++-- +-+- -++-", 4: "+++- ++-+ +-++ -+++"}
LEGACY_SHIFTS = {1: [0], 2: [0, -4], 3: [0, -2, -4], 4: [0, -1, -2, -3]}
HT_SHIFTS = {1: [0], 2: [0, -8], 3: [0, -8, -4], 4: [0, -8, -4, -12]}
"""Each antenna's cyclic shift in samples, up to HT-SIG and after it."""
_ROTATIONS = 0, 2, 1, 3  # of each stream's interleaver, in steps of 11 tones


def shifted(symbols: OfdmSymbols, shifts: list[int]) -> OfdmSymbols:
    """With each antenna's cyclic shift. Symbols of one stream go to all antennas."""
    return symbols.times(np.exp(-2j * np.pi / FFT_SIZE * np.outer(shifts, TONES))[:, None])


def _bit_order(tones: int, bits: int, streams: int, interleaves: bool) -> np.ndarray:
    """As `FieldLayout.order`: the stream parser, the interleaver, and I's bits before Q's."""
    axis_bits, count = max(1, bits // 2), tones * bits
    group, within = np.divmod(np.arange(count * streams), axis_bits)
    turn, stream = np.divmod(group, streams)
    place = turn * axis_bits + within
    if interleaves:
        columns = 16 if tones == len(LEGACY_DATA) else 13
        i = count // columns * (place % columns) + place // columns
        j = axis_bits * (i // axis_bits) + (i + count - columns * i // count) % axis_bits
        place = (j - 11 * bits * np.take(_ROTATIONS, stream)) % count
    element, bit = np.divmod(place, bits)
    axis, depth = np.divmod(bit, axis_bits)
    return (element * streams + stream) * bits + 2 * depth + axis


def _legacy_layout(bits: int, first_symbol: int, order: np.ndarray) -> FieldLayout:
    """`first_symbol` counts from L-SIG."""
    pilots = np.outer(np.roll(POLARITY, -first_symbol), _signs("+++-"))
    return FieldLayout(
        training=PREAMBLE.known[None, -2:],
        training_starts=PREAMBLE.body_starts[-2:],
        first_sample=len(PREAMBLE.samples) + first_symbol * SYMBOL_SAMPLES,
        prefix_samples=PREFIX,
        data=np.isin(TONES, LEGACY_DATA),
        pilots=_on_tones(PILOT_TONES, pilots[:, None]),
        constellation=Constellation(bits),
        order=order,
        inverted=True,
    )


@cache
def legacy_layout(bits: int, first_symbol: int = 1) -> FieldLayout:
    """Of legacy data with so many bits on a tone; or, from symbol 0, of the SIGNAL fields."""
    return _legacy_layout(bits, first_symbol, _bit_order(len(LEGACY_DATA), bits, 1, True))


def both_axes_layout() -> FieldLayout:
    """The SIGNAL fields as QPSK. A symbol's bits are those of BPSK on I, and then on Q."""
    elements = legacy_layout(1, 0).places
    return _legacy_layout(2, 0, np.r_[2 * elements, 2 * elements + 1])


@cache
def ht_layout(bits: int, streams: int, stbc: int, short_guard: bool, ldpc: bool) -> FieldLayout:
    """Of HT data. `stbc` is how many more space-time streams there are than `streams`."""
    sent = streams + stbc
    rows = np.arange(_LTF_COUNTS[sent])
    patterns = np.array([_signs(each) for each in _PILOT_PATTERNS[sent].split()])
    n = np.arange(4 * len(POLARITY))
    pilots = (
        patterns[:, (n[:, None] + np.arange(4)) % 4] * POLARITY.take(n + 3, mode="wrap")[:, None]
    )
    # A cyclic shift moves the impulse response, but not the boundaries between symbols.
    late_samples = -np.mean(LEGACY_SHIFTS[sent])
    return FieldLayout(
        training=_COVERS[:sent, rows, None] * _HT_LTF,
        training_starts=_HT_STF_END + PREFIX + SYMBOL_SAMPLES * rows,
        first_sample=_HT_STF_END + SYMBOL_SAMPLES * len(rows),
        prefix_samples=SHORT_PREFIX if short_guard else PREFIX,
        data=np.isin(TONES, HT_DATA),
        pilots=_on_tones(PILOT_TONES, pilots.swapaxes(0, 1)),
        constellation=Constellation(bits),
        order=_bit_order(len(HT_DATA), bits, streams, interleaves=not ldpc),
        inverted=True,
        alamouti_streams=stbc,
        late_samples=round(late_samples),
        mean_delay_samples=float(late_samples + np.mean(HT_SHIFTS[sent])),
        echo_samples=PREFIX + 4 * (sent > 1),
    )


def ht_training(layout: FieldLayout) -> OfdmSymbols:
    """HT-STF and the HT-LTFs, before their cyclic shifts."""
    short = np.tile(LEGACY_GAIN * _STF, (len(layout.training), 1, 1))
    values = np.hstack([short, layout.training])
    return OfdmSymbols.known(values, [PREFIX] * values.shape[1])
