"""The `nr-pusch` kind with `[[user]]` tables: one allocation fills every slot."""

from collections.abc import Sequence
from typing import ClassVar

import msgspec
import numpy as np

from argand.errors import ArgandError, check_range
from argand.fec import Decoded, TransportBlock
from argand.waveform.base import Payload, Waveform
from argand.waveform.constellation import Constellation
from argand.waveform.format import FrameFormat, UserFormat
from argand.waveform.layout import MAX_STREAMS, FrameLayout
from argand.waveform.nr.carrier import BLOCK_BINS, PRECODING_KEYS, SYMBOLS, UNSUPPORTED, Carrier
from argand.waveform.nr.dmrs import Dmrs
from argand.waveform.nr.mcs import block_bits, rated_mcs


class NrUser(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    """One `[[user]]` table. Each pilot port is a layer, sent from an antenna of its own."""

    rnti: int
    dmrs_ports: list[int]
    mcs: int
    mcs_table: int = 1
    data_scrambling_id: int | None = None


def scrambling_seed(rnti: int, data_scrambling_id: int) -> int:
    """That of a user's coded bits, by TS 38.211 section 6.3.1.1."""
    check_range("rnti", rnti, 0, 65535)
    check_range("data_scrambling_id", data_scrambling_id, 0, 1023)
    return rnti << 15 | data_scrambling_id


def nr_format(layout: FrameLayout, users: Sequence[NrUser], cell_id: int) -> FrameFormat:
    """The format in which these users share an allocation, each with one transport block."""
    formats, first_stream = [], 0
    resource_blocks = len(layout.subcarriers) // BLOCK_BINS
    for user in users:
        bits, rate = rated_mcs(user.mcs_table, user.mcs)
        data_id = cell_id if user.data_scrambling_id is None else user.data_scrambling_id
        layers = len(user.dmrs_ports)
        check_range("a user's number of dmrs_ports", layers, 1, 4)
        payload_bits = block_bits(bits, rate, layers, resource_blocks, layout.data_elements)
        code = TransportBlock(payload_bits, rate, layout.data_elements, layers, bits)
        code.check_fit()
        streams = range(first_stream, first_stream + layers)
        seed = scrambling_seed(user.rnti, data_id)
        formats.append(UserFormat(streams, Constellation(bits), code, seed))
        first_stream += layers
    return FrameFormat(layout, tuple(formats))


def _payload_sizes(slot: FrameFormat) -> list[int]:
    return [user.code.payload_bytes for user in slot.users if user.code]


class NrWaveform(Waveform):
    """Slots follow each other. A slot's payload is every user's transport block, one after another.

    The layout holds only the pilots' cover codes. Their sequence and the symbol phases change from
    slot to slot, so they are in the schedule, which the synchroniser takes out.

    Attributes:
        rntis: each user's.
    """

    adopts_rate = True
    default_gap_samples = 0
    ignored = PRECODING_KEYS
    unsupported: ClassVar = UNSUPPORTED | {
        "transform|dft": "without grants, transform precoding",
        "uci|control|csi": "without grants, uplink control information",
        "harq|redundancy|^rv$": "without grants, HARQ",
    }

    def __init__(
        self,
        *,
        carrier_frequency_hz: float,
        subcarrier_spacing_hz: float,
        resource_blocks: int,
        cell_id: int,
        user: list[NrUser],
        dmrs_type: int = 1,
        dmrs_additional_position: int = 1,
        cdm_groups_without_data: int = 2,
        dmrs_length: int = 1,
        dmrs_first_symbol: int = 2,
        dmrs_scrambling_id: int | None = None,
        dmrs_nscid: int = 0,
        first_resource_block: int = 0,
        sample_rate_hz: float | None = None,
        max_cfo_hz: float | None = None,
    ) -> None:
        check_range("first_resource_block", first_resource_block, 0, 2473)
        check_range("cell_id", cell_id, 0, 1007)
        self._carrier = carrier = Carrier(
            carrier_frequency_hz, subcarrier_spacing_hz, resource_blocks, sample_rate_hz
        )
        dmrs = Dmrs(
            dmrs_type=dmrs_type,
            dmrs_length=dmrs_length,
            dmrs_first_symbol=dmrs_first_symbol,
            dmrs_additional_position=dmrs_additional_position,
            cdm_groups_without_data=cdm_groups_without_data,
            dmrs_scrambling_id=cell_id if dmrs_scrambling_id is None else dmrs_scrambling_id,
            dmrs_nscid=dmrs_nscid,
        )
        ports = [port for each in user for port in each.dmrs_ports]
        check_range("the number of layers of all users", len(ports), 1, MAX_STREAMS)
        if len(set(ports)) < len(ports):
            raise ArgandError(f"dmrs_ports must differ between layers and users, got {ports}")

        rows = [*dmrs.symbols()]
        known, data = dmrs.pattern(ports, rows, SYMBOLS, carrier.bins)
        slot = nr_format(carrier.slot_layout(known, data), user, cell_id)
        rate_hz = carrier.sample_rate_hz
        super().__init__(
            slot.layout, slot.constellations, rate_hz, max_cfo_hz, carrier_frequency_hz
        )
        self.format = slot
        self.user_streams = [len(each.streams) for each in slot.users]
        self.rntis = [each.rnti for each in user]
        self.payload_bytes = sum(_payload_sizes(slot))

        self.symbol_phases = carrier.symbol_phases
        rotations = np.repeat(carrier.symbol_phases[..., None], carrier.bins, -1)
        is_pilot = known[:, rows[0]].any(0)
        for number, factors in enumerate(rotations):
            sequence = dmrs.sequence(number, rows, carrier.bins, first_resource_block)
            factors[rows] *= np.where(is_pilot, sequence, 1)
        self.schedule = carrier.schedule(rotations)

    def encode(self, payloads: Sequence[bytes], first_frame: int = 0) -> np.ndarray:
        ((slot, _),) = self.runs([first_frame])
        sizes = _payload_sizes(slot)
        self._check_sizes(payloads, sum(sizes))
        padded = [payload.ljust(sum(sizes), b"\0") for payload in payloads]
        symbols = []
        for user, size, end in zip(slot.users, sizes, np.cumsum(sizes), strict=True):
            sent = user.encode([payload[end - size : end] for payload in padded])
            symbols.append(sent.reshape(len(sent), -1, len(user.streams)))
        return np.concatenate(symbols, -1)

    def decode(self, llr: np.ndarray, decoded: Sequence[Decoded]) -> list[list[Payload]]:
        users = [map(Payload, user.payloads, np.all(user.crc_ok, 1).tolist()) for user in decoded]
        return [list(slot) for slot in zip(*users, strict=True)]

    def soft_elements(self, frame_format: FrameFormat) -> int:
        return 0

    def modulate(self, grids: np.ndarray, first_frame: int) -> list[np.ndarray]:
        numbers = range(first_frame, first_frame + len(grids))
        grids = grids.copy()
        grids[..., self.layout.band] *= self.rotations(numbers)[:, None]
        return [*map(self._carrier.modulate, [self.layout] * len(grids), grids, numbers)]
