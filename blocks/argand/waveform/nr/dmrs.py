"""The uplink's pilots, or demodulation reference signals (DMRS), by TS 38.211 section 6.4.1.1.

A pilot is a value of a sequence, times a cover code that tells the ports of one CDM group apart.
Each group has its own subcarriers, and all groups carry the same sequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from argand.errors import ArgandError, check_choice, check_range
from argand.waveform.constellation import Constellation
from argand.waveform.nr.carrier import SYMBOLS
from argand.waveform.sequences import gold_bits

# Tables 6.4.1.1.3-3 and -4, by mapping type and pilot length. From each duration up: the pilots
# after the first, for each additional position. The last entry stands for all higher positions.
_LATER_PILOTS: dict[tuple[str, int], dict[int, list[list[int]]]] = {
    ("A", 1): {
        4: [[]],
        8: [[], [7]],
        10: [[], [9], [6, 9]],
        12: [[], [9], [6, 9], [5, 8, 11]],
        13: [[], [11], [7, 11], [5, 8, 11]],
    },
    ("B", 1): {
        1: [[]],
        5: [[], [4]],
        8: [[], [6], [3, 6]],
        10: [[], [8], [4, 8], [3, 6, 9]],
        12: [[], [10], [5, 10], [3, 6, 9]],
    },
    ("A", 2): {4: [[]], 10: [[], [8]], 13: [[], [10]]},
    ("B", 2): {5: [[]], 8: [[], [5]], 10: [[], [7]], 12: [[], [9]]},
}


@dataclass(frozen=True, kw_only=True)
class Dmrs:
    """A configuration of the pilots. Its fields are the keys of a waveform file."""

    dmrs_type: int = 1
    dmrs_length: int = 1
    dmrs_first_symbol: int = 2
    dmrs_additional_position: int = 1
    cdm_groups_without_data: int = 2
    dmrs_scrambling_id: int = 0
    dmrs_nscid: int = 0

    def __post_init__(self) -> None:
        check_range("dmrs_scrambling_id", self.dmrs_scrambling_id, 0, 65535)
        check_choice("dmrs_nscid", self.dmrs_nscid, (0, 1))
        check_choice("dmrs_type", self.dmrs_type, (1, 2))
        check_choice("dmrs_length", self.dmrs_length, (1, 2))
        check_choice("dmrs_first_symbol", self.dmrs_first_symbol, (2, 3))
        most_added = 3 if self.dmrs_length == 1 else 1
        check_range("dmrs_additional_position", self.dmrs_additional_position, 0, most_added)
        check_range("cdm_groups_without_data", self.cdm_groups_without_data, 1, 1 + self.dmrs_type)

    def symbols(
        self, mapping_type: str = "A", start: int = 0, count: int = SYMBOLS
    ) -> tuple[int, ...]:
        """Those of the slot that have pilots, for an allocation of `count` symbols from `start`."""
        origin, first = (0, self.dmrs_first_symbol) if mapping_type == "A" else (start, 0)
        if first == 3:
            check_range("dmrs_additional_position", self.dmrs_additional_position, 0, 2)
        end = start + count
        table = _LATER_PILOTS[mapping_type, self.dmrs_length]
        rows = [row for duration, row in table.items() if duration <= end - origin]
        if not rows or not start <= origin + first <= end - self.dmrs_length:
            raise ArgandError(
                f"mapping type {mapping_type} has no pilots for symbols {start} to {end - 1}"
            )
        later = rows[-1][min(self.dmrs_additional_position, len(rows[-1]) - 1)]
        return tuple(origin + n + k for n in (first, *later) for k in range(self.dmrs_length))

    def group_of(self, port: int) -> int:
        """The CDM group of a port."""
        groups = 1 + self.dmrs_type
        check_range("each of dmrs_ports", port, 0, 2 * groups * self.dmrs_length - 1)
        group = port // 2 % groups
        if group >= self.cdm_groups_without_data:
            raise ArgandError(
                f"DMRS port {port} needs cdm_groups_without_data of at least {group + 1}"
            )
        return group

    def pattern(
        self, ports: Sequence[int], rows: Sequence[int], symbols: int, bins: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Cover codes [port, symbol, subcarrier] for pilots on these `rows`, and the data mask."""
        group, place = combs(self.dmrs_type, bins)
        in_run = np.arange(len(rows))[:, None] % self.dmrs_length
        known = np.zeros((len(ports), symbols, bins), np.complex64)
        for grid, port in zip(known, ports, strict=True):
            is_in_group = group == self.group_of(port)
            time_code = port // (2 + 2 * self.dmrs_type)
            cover = (-1) ** (time_code * in_run + port * place) * is_in_group
            grid[[*rows]] = self.cdm_groups_without_data**0.5 * cover
        data = np.ones((symbols, bins), bool)
        data[[*rows]] = group >= self.cdm_groups_without_data
        return known, data

    def sequence(self, slot: int, rows: Sequence[int], bins: int, first_block: int) -> np.ndarray:
        """[row, subcarrier]: the sequence of CP-OFDM, on a band that starts at a resource block."""
        per_block = 6 if self.dmrs_type == 1 else 4
        place = combs(self.dmrs_type, bins)[1] + first_block * per_block
        twice = 2 * self.dmrs_scrambling_id
        seeds = (
            (2**17 * (SYMBOLS * slot + row + 1) * (twice + 1) + twice + self.dmrs_nscid) % 2**31
            for row in rows
        )
        bits = np.stack([gold_bits(seed, 2 * place[-1] + 2) for seed in seeds])
        return Constellation(2).map(bits.reshape(len(rows), -1, 2))[:, place]


@lru_cache(1024)
def combs(dmrs_type: int, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """Each subcarrier's CDM group, and its place in the sequence."""
    k = np.arange(bins)
    return (k % 2, k // 2) if dmrs_type == 1 else (k // 2 % 3, k // 6 * 2 + k % 2)
