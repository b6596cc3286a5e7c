"""The polar code of uplink control information: TS 38.212 sections 5.2.1, 5.3.1 and 5.4.1.

It is decoded by successive cancellation with a list, and the CRC picks from that list; see Tal and
Vardy, "List decoding of polar codes", IEEE Trans. Inf. Theory, 2015.
"""

import math
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from argand.errors import ArgandError

LIST_SIZE = 8
_CRC_GENERATORS = {6: 0b110_0001, 11: 0b1110_0010_0001}
_SUB_BLOCKS = np.r_[0, 1, 2, 4, 3, 5, 6, 7, np.c_[8:16, 16:24].ravel(), 24, 25, 26, 28, 27, 29:32]
_REGISTER = 5  # a parity bit is the sum of the message bits that lie a multiple of this before it
_KNOWN_ZERO = 1e4  # the LLR of a bit that shortening leaves out


def crc_bits(message_bits: int) -> int:
    """The length of the CRC on a field of control information."""
    return 0 if message_bits < 12 else 6 if message_bits < 20 else 11


@cache
def _reliability_order() -> np.ndarray:
    return np.loadtxt(Path(__file__).with_name("polar_order.txt"), int).ravel()


def _crc_matrix(bits: int, width: int) -> np.ndarray:
    """[message bit, check bit]. A CRC is linear, so each row is that of a lone one."""
    generator, remainders = _CRC_GENERATORS[width], [1 << width - 1]
    for _ in range(bits):
        doubled = 2 * remainders[-1]
        remainders.append(doubled ^ generator * (doubled >> width))
    return np.array(remainders[:0:-1])[:, None] >> np.arange(width)[::-1] & 1


def _transform(bits: np.ndarray) -> np.ndarray:
    """The Kronecker power of [[1, 0], [1, 1]], along the last axis."""
    result, half = bits.copy(), 1
    while half < bits.shape[-1]:
        pairs = result.reshape(-1, 2, half)
        pairs[:, 0] ^= pairs[:, 1]
        half *= 2
    return result


def _triangle_order(count: int) -> np.ndarray:
    """Section 5.4.1.3: bits are written to a triangle by rows, and read by columns."""
    side = math.ceil((math.sqrt(8 * count + 1) - 1) / 2)
    row, column = np.triu_indices(side)
    return np.argsort((column - row)[:count], kind="stable")


class PolarCode:
    """One block: `message_bits` and their CRC, in `coded_bits`. Get one from `polar_code`.

    Attributes:
        size: of the transform.
        position: [coded bit]; which of the transform's outputs each is.
    """

    def __init__(self, message_bits: int, coded_bits: int) -> None:
        self._crc = _crc_matrix(message_bits, crc_bits(message_bits))
        checked = sum(self._crc.shape)
        parity_bits = 3 * (checked <= 25)
        if checked + parity_bits > coded_bits:
            raise ArgandError(f"{message_bits} bits and their checks do not fit in {coded_bits}")
        exponent = (coded_bits - 1).bit_length()
        exponent -= 16 * coded_bits <= 9 << exponent and 16 * checked < 9 * coded_bits
        self.size = size = 1 << max(5, min(exponent, (8 * checked - 1).bit_length(), 10))

        interleaved = np.arange(size).reshape(32, -1)[_SUB_BLOCKS].ravel()
        sent, unusable = np.resize(interleaved, coded_bits), interleaved[:0]
        self._shortened = interleaved[:0]
        if coded_bits < size and 16 * checked <= 7 * coded_bits:  # the first are punctured
            left_out, sent = np.split(interleaved, [size - coded_bits])
            is_mild = 4 * coded_bits >= 3 * size
            weakened = (
                (3 * size - 2 * coded_bits) / 4 if is_mild else (9 * size / 4 - coded_bits) / 4
            )
            unusable = np.r_[left_out, : math.ceil(weakened)]
        elif coded_bits < size:
            unusable = self._shortened = interleaved[coded_bits:]
        self.position = sent[_triangle_order(coded_bits)]

        order = _reliability_order()
        best = order[(order < size) & ~np.isin(order, unusable)][-checked - parity_bits :]
        self._parity = best[:parity_bits].copy()
        if parity_bits and coded_bits - checked + 3 > 192:  # one takes the lightest row instead
            candidates = best[: parity_bits - 1 : -1]
            self._parity[-1] = candidates[np.bitwise_count(candidates).argmin()]
        self._carriers = np.setdiff1d(best, self._parity)
        self._used_before = np.r_[0, np.isin(np.arange(size), best).cumsum()].tolist()

    def encode(self, message: np.ndarray) -> np.ndarray:
        """Bits [message bit] -> [coded bit] uint8."""
        inputs = np.zeros((1, self.size), np.uint8)
        inputs[0, self._carriers] = np.r_[message, message @ self._crc % 2]
        for place in self._parity.tolist():
            inputs[:, place] = self._parity_at(place, inputs)
        return _transform(inputs[0])[self.position]

    def decode(self, llr: np.ndarray) -> np.ndarray | None:
        """The likeliest message in the list that passes its CRC, if any does."""
        folded = np.bincount(self.position, llr, self.size)
        folded[self._shortened] = _KNOWN_ZERO
        paths = _Paths(np.zeros((1, self.size), np.uint8), np.zeros(1))
        self._decode_node(folded[None], 0, paths)
        words = paths.inputs[paths.cost.argsort()][:, self._carriers]
        messages, checks = np.split(words, [len(self._crc)], 1)
        passing = messages[(messages @ self._crc % 2 == checks).all(1)]
        return passing[0] if len(passing) else None

    def _parity_at(self, place: int, inputs: np.ndarray) -> np.ndarray:
        earlier = self._carriers[self._carriers < place]
        return inputs[:, earlier[(place - earlier) % _REGISTER == 0]].sum(1) % 2

    def _decode_node(
        self, llr: np.ndarray, first: int, paths: "_Paths"
    ) -> tuple[np.ndarray, np.ndarray]:
        """Decide the inputs from `first` on that have LLRs [path, bit] at their outputs.

        Returns the signs of those outputs on the paths that survive, and each one's parent.
        """
        count, width = llr.shape
        if self._used_before[first + width] == self._used_before[first]:
            paths.cost = paths.cost + np.maximum(-llr, 0).sum(1)
            return np.ones(llr.shape), np.arange(count)
        if width == 1:
            return self._decide(llr[:, 0], first, paths)
        half = width // 2
        upper, lower = llr[:, :half], llr[:, half:]
        of_sum = np.copysign(np.minimum(abs(upper), abs(lower)), upper * lower)
        left, parents = self._decode_node(of_sum, first, paths)
        right, kept = self._decode_node(left * upper[parents] + lower[parents], first + half, paths)
        return np.hstack([left[kept] * right, right]), parents[kept]

    def _decide(
        self, llr: np.ndarray, place: int, paths: "_Paths"
    ) -> tuple[np.ndarray, np.ndarray]:
        costs = paths.cost + np.maximum([-llr, llr], 0)  # [bit, path]
        if place in self._parity:
            bits, parents = self._parity_at(place, paths.inputs), np.arange(len(llr))
        else:
            bits, parents = np.divmod(costs.argsort(None)[:LIST_SIZE], len(llr))
        paths.cost, paths.inputs = costs[bits, parents], paths.inputs[parents]
        paths.inputs[:, place] = bits
        return 1.0 - 2.0 * bits[:, None], parents


class _Paths:
    """A decoder's list: the inputs [path, bit] so far, and how far each goes against the LLRs."""

    def __init__(self, inputs: np.ndarray, cost: np.ndarray) -> None:
        self.inputs, self.cost = inputs, cost


polar_code = lru_cache(256)(PolarCode)
