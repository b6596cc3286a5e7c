"""From a grant to what it puts on the air: its allocation, its pilots and its codeword."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from argand.errors import ArgandError, check_range
from argand.fec import TransportBlock
from argand.waveform.joint import Codeword
from argand.waveform.nr.carrier import BLOCK_BINS, SYMBOLS
from argand.waveform.nr.dmrs import Dmrs, combs
from argand.waveform.nr.grants import MOST_PROCESSES, Grant
from argand.waveform.nr.low_papr import low_papr_sequence
from argand.waveform.nr.mcs import block_bits, mcs_rows, rated_mcs
from argand.waveform.nr.uci import Uci, multiplex

_RATE_OF_GRAPH = {1: 0.9, 2: 0.2}  # rates at which section 6.2.2 of TS 38.212 chooses each


@dataclass(frozen=True, eq=False)
class Pilots:
    """The symbols and ports of an allocation, whatever its resource blocks.

    Attributes:
        symbols, pilot_symbols: of the slot.
        papr_group: with transform precoding, that of its sequence; else None.
    """

    dmrs: Dmrs
    symbols: range
    pilot_symbols: tuple[int, ...]
    ports: tuple[int, ...]
    papr_group: int | None

    @cached_property
    def rows(self) -> list[int]:
        """`pilot_symbols`, counted from the first of `symbols`."""
        return [symbol - self.symbols.start for symbol in self.pilot_symbols]

    @cached_property
    def groups(self) -> frozenset[int]:
        """The CDM groups of its ports."""
        return frozenset(map(self.dmrs.group_of, self.ports))

    @cached_property
    def block_elements(self) -> int:
        """The data elements of one resource block."""
        return int(self.pattern(1)[1].sum())

    def pattern(self, resource_blocks: int) -> tuple[np.ndarray, np.ndarray]:
        """As `Dmrs.pattern`, over `symbols`."""
        bins = BLOCK_BINS * resource_blocks
        return self.dmrs.pattern(self.ports, self.rows, len(self.symbols), bins)

    @cached_property
    def covers(self) -> tuple[np.ndarray, np.ndarray]:
        """Each layer's pilots in a resource block: their subcarriers, and their signs by row.

        The shapes are [layer, pilot] and [layer, row, pilot].
        """
        known = self.pattern(1)[0][:, self.rows].real
        places = np.array([np.flatnonzero(layer[0]) for layer in known])
        return places, np.sign(np.take_along_axis(known, places[:, None], 2))

    def derotation(self, slot: int, bins: int, first_block: int) -> np.ndarray:
        """[row, subcarrier]: its sequence's conjugate on its pilots, and one on the other elements.

        That of CP-OFDM is for a whole carrier, and that of transform precoding for an allocation.
        """
        return _derotation(self, slot * (self.papr_group is None), bins, first_block)


@lru_cache(2048)
def _derotation(pilots: Pilots, slot: int, bins: int, first_block: int) -> np.ndarray:
    group, place = combs(pilots.dmrs.dmrs_type, bins)
    if pilots.papr_group is None:
        sequence = pilots.dmrs.sequence(slot, pilots.pilot_symbols, bins, first_block)
    else:
        once = low_papr_sequence(bins // 2, pilots.papr_group)[place]
        sequence = np.tile(once, (len(pilots.pilot_symbols), 1))
    return np.where(np.isin(group, [*pilots.groups]), sequence.conj(), 1).copy(order="C")


@lru_cache(1024)
def pilots_of(
    dmrs: Dmrs,
    mapping_type: str,
    symbols: range,
    ports: tuple[int, ...],
    papr_group: int | None,
) -> Pilots:
    """Equal ones are the same object, so that what is derived from them is found quickly."""
    if symbols.stop > SYMBOLS:
        raise ArgandError(f"symbol_start plus symbol_count is {symbols.stop}, past the slot's end")
    if len(set(ports)) < len(ports):
        raise ArgandError(f"dmrs_ports must differ, got {[*ports]}")
    if papr_group is not None:
        check_range("with transform precoding, the number of dmrs_ports", len(ports), 1, 1)
        dmrs = replace(dmrs, dmrs_type=1, cdm_groups_without_data=2)
    pilot_symbols = dmrs.symbols(mapping_type, symbols.start, len(symbols))
    pilots = Pilots(dmrs, symbols, pilot_symbols, ports, papr_group)
    if not pilots.block_elements:
        raise ArgandError("its pilots leave no room for data")
    known, data = pilots.pattern(1)
    if not (known[..., 0].any() or data[:, 0].any()):
        raise ArgandError("a grant whose every symbol has pilots needs a port in CDM group 0")
    return pilots


def symbols_of(all_pilots: Sequence[Pilots]) -> range:
    """From the first symbol of any of these allocations to the last of any."""
    spans = [pilots.symbols for pilots in all_pilots]
    return range(min(span.start for span in spans), max(span.stop for span in spans))


class BlockSize(NamedTuple):
    """What a block's first transmission fixes for all later ones."""

    payload_bits: int
    rate: float


class Pusch(NamedTuple):
    """A grant, with all that follows from it. `seed` is its scrambling's."""

    grant: Grant
    pilots: Pilots
    codeword: Codeword
    seed: int

    @property
    def bins(self) -> slice:
        """Its subcarriers among the carrier's."""
        first = BLOCK_BINS * self.grant.rb_start
        return slice(first, first + BLOCK_BINS * self.grant.rb_count)

    @property
    def stands_alone(self) -> bool:
        """Whether it could deliver its block with no other transmission, given the SNR."""
        block = self.codeword.block
        return block.rv == 0 and block.blocks * block.block_bits < 0.96 * block.coded_bits

    @property
    def shannon_snr(self) -> float:
        """The least SNR at which each layer could deliver its share of the block alone."""
        block = self.codeword.block
        bits = block.payload_bits / (block.symbols * block.layers)
        return 2.0 ** min(bits, block.bits_per_symbol) - 1


def block_size(grant: Grant, pilots: Pilots, first: BlockSize | None) -> BlockSize:
    """That of a grant's block. `first` is that of its HARQ process's last one, if any is known."""
    if not grant.new_data and first and grant.tbs_bits in (None, first.payload_bits):
        size = first
    elif grant.new_data or grant.tbs_bits is None:
        choice = grant.mcs_table, grant.mcs, grant.transform_precoding
        size = _new_size(pilots, grant.rb_count, *choice, grant.new_data)
    else:  # only the base graph depends on the rate, so this transmission's will nearly always do
        bits, rate = mcs_rows(grant.mcs_table, grant.transform_precoding)[grant.mcs]
        coded_bits = pilots.block_elements * grant.rb_count * len(pilots.ports) * bits
        size = BlockSize(grant.tbs_bits, rate or grant.tbs_bits / coded_bits)
    if grant.tbs_bits or grant.base_graph:
        rate = _RATE_OF_GRAPH[grant.base_graph] if grant.base_graph else size.rate
        size = BlockSize(grant.tbs_bits or size.payload_bits, rate)
    return size


@lru_cache(8192)
def _new_size(
    pilots: Pilots, resource_blocks: int, table: int, mcs: int, is_spread: bool, is_new: bool
) -> BlockSize:
    if not is_new and mcs_rows(table, is_spread)[mcs].rate is None:
        raise ArgandError(f"mcs {mcs} needs tbs_bits, as the block's first grant is not known")
    bits, rate = rated_mcs(table, mcs, is_spread)
    elements = pilots.block_elements * resource_blocks
    return BlockSize(block_bits(bits, rate, len(pilots.ports), resource_blocks, elements), rate)


def codeword_of(grant: Grant, pilots: Pilots, size: BlockSize, limit_bits: int | None) -> Codeword:
    """`limit_bits` is TBS_LBRM, if the buffer is limited."""
    bits = mcs_rows(grant.mcs_table, grant.transform_precoding)[grant.mcs].bits
    plain = _plain_codeword(pilots, grant.rb_count, bits, size, grant.rv, limit_bits)
    if not (grant.ack_bits or grant.csi1_bits or grant.csi2_bits):
        return plain
    sizes = grant.ack_bits, grant.csi1_bits, grant.csi2_bits
    betas = grant.beta_ack, grant.beta_csi1, grant.beta_csi2
    return _with_control(plain, pilots, grant.rb_count, Uci(sizes, betas, grant.uci_alpha))


@lru_cache(8192)
def _plain_codeword(
    pilots: Pilots, resource_blocks: int, bits: int, size: BlockSize, rv: int, limit: int | None
) -> Codeword:
    elements = pilots.block_elements * resource_blocks
    block = TransportBlock(*size, elements, len(pilots.ports), bits, rv, limit)
    _check_block(block)
    return Codeword(block, elements, BLOCK_BINS * resource_blocks * (pilots.papr_group is not None))


@lru_cache(256)
def _with_control(plain: Codeword, pilots: Pilots, resource_blocks: int, uci: Uci) -> Codeword:
    block = plain.block
    shape = block.layers, block.bits_per_symbol, block.blocks * block.filler.stop
    placed = multiplex(uci, pilots.pattern(resource_blocks)[1], pilots.rows, *shape)
    block = replace(block, symbols=len(placed.block_elements))
    _check_block(block)
    return Codeword(block, plain.elements, plain.spread_bins, *placed)


def _check_block(block: TransportBlock) -> None:
    if block.blocks > 1 and (block.payload_bits + 24) % (8 * block.blocks):
        raise ArgandError(f"{block.payload_bits} bits are not the size of any transport block")
    if block.limit_bits and block.limit_bits < block.payload_bits:
        raise ArgandError(f"tbs_lbrm_bits is less than the block's own {block.payload_bits}")
    if block.symbols < block.blocks:
        raise ArgandError("it leaves no elements for its block")


class BlockSizes:
    """The size of each HARQ process's latest block, for the processes that were used last."""

    def __init__(self) -> None:
        self._latest: dict[tuple[int, int], BlockSize] = {}

    def follow(self, grant: Grant, pilots: Pilots) -> BlockSize:
        """That of the next grant in time."""
        size = block_size(grant, pilots, self._latest.pop(grant.process, None))
        self._latest[grant.process] = size
        if len(self._latest) > MOST_PROCESSES:
            del self._latest[next(iter(self._latest))]
        return size
