"""Modulation and coding schemes (MCS), and the size of a transport block, by TS 38.214."""

from functools import cache
from typing import NamedTuple

from argand.errors import check_choice, check_range
from argand.fec import transport_block_bits

MCS_TABLES = (1, 2, 3)
_QPSK = [120, 157, 193, 251, 308, 379, 449, 526, 602, 679]
_LOW_QPSK = [30, 40, 50, 64, 78, 99]
_QAM16 = [340, 378, 434, 490, 553, 616, 658]
_QAM64 = [438, 466, 517, 567, 616, 666, 719, 772, 822, 873, 910, 948]
_QAM256 = [682.5, 711, 754, 797, 841, 885, 916.5, 948]
# For each number of bits per symbol, code rates times 1024. Tables 5.1.3.1-1 to -3:
_RATES: dict[int, dict[int, list]] = {
    1: {2: _QPSK, 4: _QAM16, 6: _QAM64},
    2: {2: _QPSK[::2], 4: _QAM16[1:], 6: _QAM64[1:-2], 8: _QAM256},
    3: {2: _LOW_QPSK + _QPSK[:-1], 4: _QAM16[:-1], 6: _QAM64[:-4]},
}
# Transform precoding has tables 6.1.4.1-1 and -2, here with q = 2, in place of the first and third.
_PRECODED_RATES: dict[int, dict[int, list]] = _RATES | {
    1: {2: _QPSK, 4: _QAM16, 6: _QAM64[1:]},
    3: {2: _LOW_QPSK + _QPSK, 4: [*_QAM16[1:], 699, 772], 6: [567, 616, 666, 772]},
}
_INDICES = 32
_MOST_COUNTED = 156  # data elements of a resource block


class Mcs(NamedTuple):
    """A row of a table. The last rows have no rate, and serve only to send a block again."""

    bits: int
    rate: float | None


@cache
def mcs_rows(table: int, transform_precoding: bool = False) -> tuple[Mcs, ...]:
    """All 32 rows of a table."""
    check_choice("mcs_table", table, MCS_TABLES)
    rates = (_PRECODED_RATES if transform_precoding else _RATES)[table]
    rows = [Mcs(bits, rate / 1024) for bits in rates for rate in rates[bits]]
    spare = _INDICES - len(rows) - len(rates)  # the row of pi/2-BPSK, which is QPSK for q = 2
    return (*rows, *(Mcs(bits, None) for bits in [2] * spare + [*rates]))


def rated_mcs(table: int, index: int, transform_precoding: bool = False) -> tuple[int, float]:
    """The bits per symbol and the code rate of a row that may start a new block."""
    rows = mcs_rows(table, transform_precoding)
    check_range(f"mcs in table {table}", index, 0, sum(bool(row.rate) for row in rows) - 1)
    return rows[index].bits, rows[index].rate or 0.0


def block_bits(bits: int, rate: float, layers: int, resource_blocks: int, elements: int) -> int:
    """The payload of a new block on so many data `elements` (section 6.1.4.2)."""
    counted = min(_MOST_COUNTED * resource_blocks, elements)
    return transport_block_bits(counted * rate * bits * layers, rate)
