"""The LDPC codes of 802.11n, and how a field is cut into them: IEEE 802.11-2020 section 19.3.11.7.

The data bits are shared among a few words, each filled up with zeros that are not sent. To fill
whole OFDM symbols, each word then loses its last parity bits, or sends its first bits again.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from argand.errors import check_choice
from argand.fec.convolutional import RATES
from argand.fec.field_codes import FieldCode
from argand.fec.ldpc import LdpcCode

COLUMNS = 24
_WORD_BITS = 648, 1296, 1944
_ROWS = 12, 8, 6, 4  # at each of RATES


@cache
def _prototype(graph: int, z: int) -> tuple[np.ndarray, np.ndarray]:
    table = np.loadtxt(Path(__file__).with_name("wifi_ldpc.txt"), int).reshape(3, -1, COLUMNS)
    shifts = np.split(table[_WORD_BITS.index(COLUMNS * z)], np.cumsum(_ROWS))[graph]
    rows, columns = np.nonzero(shifts >= 0)
    return np.stack([columns, shifts[rows, columns]], 1), np.cumsum(np.bincount(rows))


@dataclass(frozen=True)
class WifiMatrix(LdpcCode):
    """One of the twelve. `graph` is its rate's place in RATES."""

    @property
    def info_columns(self) -> int:
        return COLUMNS - _ROWS[self.graph]

    @property
    def core_rows(self) -> int:
        return _ROWS[self.graph]

    @property
    def edges(self) -> np.ndarray:
        return _prototype(self.graph, self.z)[0]

    @property
    def row_ends(self) -> np.ndarray:
        return _prototype(self.graph, self.z)[1]


def _words(data_bits: int, room_bits: int, rate: Fraction) -> tuple[int, int]:
    """Table 19-16: how many words there are, and their length."""
    spare = (room_bits - data_bits) / (1 - rate)
    if room_bits <= 648:
        return 1, 1296 if spare >= 912 else 648
    if room_bits <= 1296:
        return 1, 1944 if spare >= 1464 else 1296
    if room_bits <= 1944:
        return 1, 1944
    if room_bits <= 2592:
        return 2, 1944 if spare >= 2916 else 1296
    return math.ceil(data_bits / (1944 * rate)), 1944


def _dealt(total: int, words: int) -> np.ndarray:
    """[word]: even shares, of which the first are one larger."""
    return total // words + (np.arange(words) < total % words)


@dataclass(frozen=True)
class WifiLdpc(FieldCode):
    """It fills whole `symbol_bits`: the coded bits of one OFDM symbol, or of two with STBC."""

    data_bits: int
    rate: str
    symbol_bits: int

    def __post_init__(self) -> None:
        check_choice("the code rate", self.rate, RATES)

    @cached_property
    def _cutting(self) -> tuple[int, int, int]:
        """The number of words, their length, and the bits on the air."""
        rate = RATES[self.rate]
        room_bits = self.symbol_bits * math.ceil(self.data_bits / (self.symbol_bits * rate))
        words, length = _words(self.data_bits, room_bits, rate)
        shortened = words * length * rate - self.data_bits
        punctured = words * length - room_bits - shortened
        share = punctured / (words * length * (1 - rate))
        is_little_shortened = 10 * shortened < 12 * punctured * rate / (1 - rate)
        is_too_thin = 10 * share > 3 or (10 * share > 1 and is_little_shortened)
        return words, length, room_bits + self.symbol_bits * is_too_thin

    @property
    def coded_bits(self) -> int:
        return self._cutting[2]

    @property
    def matrix(self) -> WifiMatrix:
        """That of all its words."""
        return WifiMatrix([*RATES].index(self.rate), self._cutting[1] // COLUMNS)

    @cached_property
    def sizes(self) -> np.ndarray:
        """[word, 2]: its data bits, and its bits on the air."""
        words, length, coded_bits = self._cutting
        info_bits = self.matrix.info_columns * self.matrix.z
        data = info_bits - _dealt(words * info_bits - self.data_bits, words)
        whole = data + length - info_bits
        extra = coded_bits - int(whole.sum())
        return np.stack([data, whole + np.sign(extra) * _dealt(abs(extra), words)], 1)

    def encode(self, bits: np.ndarray) -> np.ndarray:
        info = np.zeros(self._is_data.shape, np.uint8)
        info[self._is_data] = bits
        return self.matrix.encode(info).ravel()[self._places]

    def decode(self, llr: np.ndarray) -> np.ndarray:
        posterior = self._posterior(llr)[0][:, : self._is_data.shape[1]]
        return (posterior[self._is_data] < 0).view(np.uint8)

    def extrinsic(self, llr: np.ndarray) -> np.ndarray:
        posterior, channel = self._posterior(llr)
        return (posterior - channel).ravel()[self._places]

    @property
    def _is_data(self) -> np.ndarray:
        """[word, information bit] bool"""
        return np.arange(self.matrix.info_columns * self.matrix.z) < self.sizes[:, :1]

    @property
    def _places(self) -> np.ndarray:
        """[coded bit]: where each lies in the words, one after another."""
        length, info_bits = self._cutting[1], self._is_data.shape[1]
        by_word = [
            word * length + np.resize(np.r_[:data, info_bits:length], sent)
            for word, (data, sent) in enumerate(self.sizes)
        ]
        return np.concatenate(by_word)

    def _posterior(self, llr: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The decoder's output and its input, in nats: [word, bit]."""
        import torch  # here, so that a waveform loads without it

        from argand.fec.ldpc_decoder import CHANNEL_LIMIT, LIMIT, STEPS_PER_NAT, LdpcDecoder

        words, length, _ = self._cutting
        steps = np.rint(np.nan_to_num(llr).clip(-LIMIT, LIMIT) * STEPS_PER_NAT)
        summed = np.bincount(
            self._places, steps.clip(-CHANNEL_LIMIT, CHANNEL_LIMIT), words * length
        )
        channel = summed.clip(-CHANNEL_LIMIT, CHANNEL_LIMIT).reshape(words, length)
        channel[:, : self._is_data.shape[1]][~self._is_data] = LIMIT
        by_column = torch.from_numpy(channel.astype(np.int8)).view(words, COLUMNS, -1)
        posterior = LdpcDecoder(self.matrix)(by_column).flatten(1).numpy()
        return posterior / np.float32(STEPS_PER_NAT), channel.astype(np.float32) / STEPS_PER_NAT
