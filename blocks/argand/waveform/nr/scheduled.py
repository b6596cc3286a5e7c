"""The `nr-pusch` kind with `grants`: a cell whose scheduler decides each slot anew."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from operator import attrgetter, sub
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from argand.errors import ArgandError, check_range
from argand.fec import Decoded
from argand.waveform.base import PEAK_LEVEL, Payload, Waveform
from argand.waveform.constellation import Constellation
from argand.waveform.layout import MAX_ANTENNAS
from argand.waveform.nr.carrier import BLOCK_BINS, PRECODING_KEYS, SYMBOLS, UNSUPPORTED, Carrier
from argand.waveform.nr.dmrs import Dmrs
from argand.waveform.nr.fixed import scrambling_seed
from argand.waveform.nr.grant_logs import GrantFeed, GrantFile, GrantLog
from argand.waveform.nr.grants import FRAME_NUMBERS, Grant
from argand.waveform.nr.low_papr import GROUPS
from argand.waveform.nr.pusch import (
    BlockSizes,
    Pilots,
    Pusch,
    block_size,
    codeword_of,
    pilots_of,
)
from argand.waveform.sequences import gold_bits

_DMRS_KEYS = tuple(Dmrs.__dataclass_fields__)
_OTHER_KEYS = "mapping_type", "symbol_start", "symbol_count", "dmrs_ports", "transform_precoding"
_pilot_keys = attrgetter(*_OTHER_KEYS, "dmrs_identity", *_DMRS_KEYS)


class Sending(NamedTuple):
    """A grant, and which of the log's transport blocks it carries, counted as they first appear."""

    pusch: Pusch
    block: int


class NrCell(Waveform):
    """Its `layout` is the whole carrier, and stands for no grant. Each grant has its own format.

    To the transmitter, a payload is a new transport block, and a frame is a slot, counted from the
    log's first. Each user has an antenna for each layer that it ever sends.

    Attributes:
        grants: the name of their file, or their URL.
        shift: how far the signal lies above the carrier frequency, in subcarriers.
    """

    varies_by = "grants"
    default_gap_samples = 0
    ignored = PRECODING_KEYS
    unsupported: ClassVar = UNSUPPORTED

    def __init__(
        self,
        *,
        carrier_frequency_hz: float,
        subcarrier_spacing_hz: float,
        resource_blocks: int,
        cell_id: int,
        grants: str,
        dmrs_type: int = 1,
        dmrs_additional_position: int = 1,
        cdm_groups_without_data: int = 2,
        dmrs_length: int = 1,
        dmrs_first_symbol: int = 2,
        dmrs_scrambling_id: int | None = None,
        dmrs_nscid: int = 0,
        dmrs_identity: int | None = None,
        data_scrambling_id: int | None = None,
        tbs_lbrm_bits: int | None = None,
        frequency_shift_7p5khz: bool = False,
        first_resource_block: int = 0,
        grants_delay_ms: float = 250.0,
        sample_rate_hz: float | None = None,
        max_cfo_hz: float | None = None,
    ) -> None:
        check_range("cell_id", cell_id, 0, 1007)
        check_range("dmrs_identity", dmrs_identity or 0, 0, 1007)
        check_range("data_scrambling_id", data_scrambling_id or 0, 0, 1023)
        check_range("tbs_lbrm_bits", tbs_lbrm_bits or 24, 24, 2**21)
        check_range("first_resource_block", first_resource_block, 0, 2473)
        check_range("grants_delay_ms", grants_delay_ms, 1, 4000)
        check_range("carrier_frequency_hz", carrier_frequency_hz, 0, 1e12)
        shift_hz = 7500.0 * frequency_shift_7p5khz
        self.carrier = carrier = Carrier(
            carrier_frequency_hz + shift_hz, subcarrier_spacing_hz, resource_blocks, sample_rate_hz
        )
        self.dmrs = Dmrs(
            dmrs_type=dmrs_type,
            dmrs_length=dmrs_length,
            dmrs_first_symbol=dmrs_first_symbol,
            dmrs_additional_position=dmrs_additional_position,
            cdm_groups_without_data=cdm_groups_without_data,
            dmrs_scrambling_id=cell_id if dmrs_scrambling_id is None else dmrs_scrambling_id,
            dmrs_nscid=dmrs_nscid,
        )
        self.grants, self.shift = grants, shift_hz / subcarrier_spacing_hz
        self._identity = cell_id if dmrs_identity is None else dmrs_identity
        self._data_id = cell_id if data_scrambling_id is None else data_scrambling_id
        self._limit_bits, self._first_block = tbs_lbrm_bits, first_resource_block
        self._wait_s = grants_delay_ms / 1e3

        # With one symbol of pilots, a demodulator leaves the carrier offset as it is told.
        layout = carrier.slot_layout(*Dmrs().pattern([0], [2], SYMBOLS, carrier.bins))
        rate_hz = carrier.sample_rate_hz
        super().__init__(layout, [Constellation(2)], rate_hz, max_cfo_hz, carrier_frequency_hz)
        del self.user_streams  # the log tells them, when they are asked for
        phases = carrier.symbol_phases[..., None]
        self.schedule = carrier.schedule(np.broadcast_to(phases, (*phases.shape[:2], carrier.bins)))
        self.payload_bytes = 4 * SYMBOLS * carrier.bins  # a bound: four layers of 256-QAM
        self.files = () if self.has_live_grants else (Path(grants),)

    def __getstate__(self) -> dict[str, Any]:
        """A cluster's worker opens the log for itself."""
        return {name: value for name, value in vars(self).items() if name != "log"}

    @property
    def has_live_grants(self) -> bool:
        """Whether they come from a socket."""
        return "://" in self.grants

    @cached_property
    def log(self) -> GrantLog:
        """A file is read when this is first asked for. A feed waits for something to fill it."""
        if self.has_live_grants:
            return GrantFeed(self.grants, self.carrier.slots, self.check, self._wait_s)
        return GrantFile(Path(self.grants), self.carrier.slots, self.check)

    def check(self, grant: Grant) -> None:
        """Refuse a grant that does not fit the carrier, or whose keys contradict each other."""
        check_range("slot", grant.slot, 0, self.carrier.slots - 1)
        end, most = grant.rb_start + grant.rb_count, self.carrier.bins // BLOCK_BINS
        if end > most:
            raise ArgandError(f"rb_start plus rb_count is {end}, but the carrier has {most}")
        pilots = self.pilots(grant)
        if grant.new_data:
            block_size(grant, pilots, None)

    def pilots(self, grant: Grant) -> Pilots:
        """A grant's."""
        return _pilots(self.dmrs, self._identity, _pilot_keys(grant))

    def pusch(self, grant: Grant, sizes: BlockSizes | None = None) -> Pusch:
        """`sizes` must be shown every grant in turn. Without it, earlier ones are unknown."""
        pilots = self.pilots(grant)
        size = sizes.follow(grant, pilots) if sizes else block_size(grant, pilots, None)
        codeword = codeword_of(grant, pilots, size, grant.tbs_lbrm_bits or self._limit_bits)
        data_id = self._data_id if grant.data_scrambling_id is None else grant.data_scrambling_id
        return Pusch(grant, pilots, codeword, scrambling_seed(grant.rnti, data_id))

    def puschs(self, slot: int, sizes: BlockSizes | None = None) -> list[Pusch]:
        """Those of one slot of the log. Given `sizes`, a grant that cannot be used is named."""
        found = []
        for line, grant in self.log.entries(slot):
            try:
                found.append(self.pusch(grant, sizes))
            except ArgandError as error:
                if sizes:
                    self.log.complain(line, error)
        return found

    def derotation(self, pusch: Pusch) -> np.ndarray:
        """As `Pilots.derotation`, on the grant's own subcarriers."""
        pilots, slot = pusch.pilots, pusch.grant.slot
        if pilots.papr_group is None:
            return pilots.derotation(slot, self.carrier.bins, self._first_block)[:, pusch.bins]
        return pilots.derotation(slot, BLOCK_BINS * pusch.grant.rb_count, 0)

    def sent_grid(self, pusch: Pusch, payload: bytes, control: Mapping[str, Any]) -> np.ndarray:
        """[layer, symbol, subcarrier] over a grant's own. A short payload is padded with zeros."""
        size = pusch.codeword.block.payload_bytes
        check_range("a payload's length in bytes", len(payload), 0, size)
        grid, data = pusch.pilots.pattern(pusch.grant.rb_count)
        grid[:, pusch.pilots.rows] *= self.derotation(pusch).conj()
        grid[:, data] = pusch.codeword.encode(payload.ljust(size, b"\0"), control, pusch.seed).T
        return grid

    def sendings(self) -> Iterator[tuple[int, list[Sending]]]:
        """Each slot of the log that has grants, counted from its first."""
        if self.has_live_grants:
            raise ArgandError("a transmitter needs its grants in a file, and not at a URL")
        sizes, blocks = BlockSizes(), 0
        latest: dict[tuple[int, int], Sending] = {}
        for slot in self.log.index().slots.tolist():
            sendings = []
            for pusch in self.puschs(slot, sizes):
                last = None if pusch.grant.new_data else latest.get(pusch.grant.process)
                is_again = last and _payload_bytes(last.pusch) == _payload_bytes(pusch)
                sendings.append(Sending(pusch, last.block if last and is_again else blocks))
                latest[pusch.grant.process] = sendings[-1]
                blocks += not is_again
            yield slot - self._first_slot, sendings

    def payload_sizes(self) -> Iterator[int]:
        blocks = 0
        for pusch, block in (each for _, sendings in self.sendings() for each in sendings):
            if block == blocks:
                blocks += 1
                yield _payload_bytes(pusch)

    @cached_property
    def user_streams(self) -> list[int]:  # type: ignore[override]
        return [*self._layers.values()]

    def slot_grid(self, puschs: Sequence[Pusch], payloads: Sequence[bytes]) -> np.ndarray:
        """[stream, symbol, subcarrier] of one slot, with `simulated_control` on it."""
        firsts = dict(zip(self._layers, np.cumsum([0, *self.user_streams]), strict=False))
        grid = np.zeros((self.streams, SYMBOLS, self.carrier.bins), np.complex64)
        for pusch, payload in zip(puschs, payloads, strict=True):
            sent = self.sent_grid(pusch, payload, simulated_control(pusch))
            first, symbols = firsts[pusch.grant.rnti], pusch.pilots.symbols
            grid[first : first + len(sent), symbols.start : symbols.stop, pusch.bins] += sent
        return grid

    def slot_start(self, number: int) -> int:
        """The first sample of a slot, with all of its first prefix."""
        assert self.schedule
        ends = (self.schedule.start(self._first_slot + n - 1) for n in (number, 0))
        return sub(*ends)

    def transmit_slot(self, grid: np.ndarray, number: int) -> np.ndarray:
        """A `slot_grid` -> its samples [time, stream]. A peaky stream is turned down whole."""
        whole = np.zeros((1, len(grid), SYMBOLS, self.carrier.fft_size), np.complex64)
        whole[..., self.layout.band] = grid
        (samples,) = self.modulate(whole, number)
        gain = PEAK_LEVEL / np.maximum(abs(samples).max(0), PEAK_LEVEL / self.gain)
        return (samples * gain).astype(np.complex64)

    def rotations(self, numbers: Sequence[int] | np.ndarray) -> np.ndarray:
        return super().rotations(np.add(numbers, self._first_slot))

    def modulate(self, grids: np.ndarray, first_frame: int) -> list[np.ndarray]:
        slots = []
        for number, grid in enumerate(grids, first_frame):
            slot = (self._first_slot + number) % self.carrier.slots
            rotated = grid * self.carrier.symbol_phases[slot, :, None]
            samples = self.carrier.modulate(self.layout, rotated, slot)
            slots.append(samples * self.shift_tone(len(samples))[:, None])
        return slots

    def shift_tone(self, samples: int) -> np.ndarray:
        """What `shift` multiplies the last samples of a slot by."""
        cycles = self.shift / self.carrier.fft_size * np.arange(-samples, 0)
        return np.exp(2j * np.pi * cycles).astype(np.complex64)

    def encode(self, payloads: Sequence[bytes], first_frame: int = 0) -> np.ndarray:
        raise ArgandError("a cell with grants is sent by argand.stream.uplink.transmitting")

    def decode(self, llr: np.ndarray, decoded: Sequence[Decoded]) -> list[list[Payload]]:
        raise ArgandError("a cell with grants is received by argand.stream.uplink.receiving")

    @cached_property
    def _first_slot(self) -> int:
        return 0 if self.has_live_grants else self.log.likeliest_slot()

    @cached_property
    def _layers(self) -> dict[int, int]:
        """The most that each RNTI sends, in the order in which they appear."""
        layers: dict[int, int] = {}
        for (grant, *_), _ in (each for _, sendings in self.sendings() for each in sendings):
            layers[grant.rnti] = max(layers.get(grant.rnti, 0), len(grant.dmrs_ports))
        check_range("the number of layers of all users", sum(layers.values()), 1, MAX_ANTENNAS)
        return layers


@lru_cache(1024)
def _pilots(dmrs: Dmrs, usual_identity: int, keys: tuple) -> Pilots:
    mapping_type, start, count, ports, is_spread, identity, *overrides = keys
    given = {key: n for key, n in zip(_DMRS_KEYS, overrides, strict=True) if n is not None}
    group = (usual_identity if identity is None else identity) % GROUPS if is_spread else None
    symbols = range(start, start + count)
    return pilots_of(replace(dmrs, **given), mapping_type, symbols, ports, group)


def _payload_bytes(pusch: Pusch) -> int:
    return pusch.codeword.block.payload_bytes


def simulated_control(pusch: Pusch) -> dict[str, np.ndarray]:
    """The bits that our transmitter puts in each field. They follow from the slot and the RNTI."""
    grant, fields = pusch.grant, pusch.codeword.control
    seed = ((grant.slot * FRAME_NUMBERS + grant.sfn) << 16 | grant.rnti) % 2**31
    return {name: gold_bits(seed + n, code.bits) for n, (name, code, _) in enumerate(fields)}
