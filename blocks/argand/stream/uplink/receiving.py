"""The blocks of a cell's receiver. They run on the CPU."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from argand.kernels.cpu.evm import error_power, evm_db
from argand.phy.turbo import Receiver
from argand.runtime.block import Block
from argand.runtime.items import Sounding
from argand.runtime.load import LoadShedder
from argand.runtime.losses import Cause, Loss
from argand.stream.decoded import DecodedSymbols
from argand.stream.sync.synchroniser import FrontEnd
from argand.stream.uplink.finder import GrantFinder
from argand.stream.uplink.harq import Harq, Turn
from argand.stream.uplink.packets import GrantPacket, Outcome
from argand.stream.uplink.reading import Heard, SlotReader
from argand.stream.uplink.slots import GrantedSlot, GrantedSlots, SlotMeter
from argand.waveform.nr.carrier import BLOCK_BINS
from argand.waveform.nr.scheduled import NrCell

_CRC_OK = {Outcome.ok: True, Outcome.failed: False}


class CellSynchroniser(FrontEnd):
    """`Samples` -> `GrantedSlots`. The `receiver` is that of `GrantFinder`."""

    def __init__(
        self,
        cell: NrCell,
        receiver: Receiver,
        load: LoadShedder | None = None,
        offset_hz: float | None = None,
    ) -> None:
        load = load or LoadShedder()
        self.finder = GrantFinder(cell, receiver, can_wait=math.isinf(load.max_delay_s))
        super().__init__(cell, self.finder, load, offset_hz)

    def interrupt(self) -> None:
        self.finder.interrupt()

    def _finished(self, found: Iterable[GrantedSlots]) -> Iterator[GrantedSlots]:
        for item in found:
            yield replace(item, sample=[*map(self._resampler.source_sample, item.sample)])


class GrantEqualiser(Block):
    """`GrantedSlots` -> `DecodedSymbols`, by the turbo loop and HARQ. Threads may share one."""

    backlog = 2

    def __init__(self, cell: NrCell, receiver: Receiver, load: LoadShedder | None = None) -> None:
        self.receiver, self.load = receiver, load or LoadShedder()
        self.max_delay_s = self.load.max_delay_s
        self._meter, self._harq = SlotMeter(cell), Harq()

    def process(self, item: GrantedSlots) -> Iterator[DecodedSymbols]:
        yield from self.in_turn(item)()

    def in_turn(self, item: GrantedSlots) -> Callable[[], list[DecodedSymbols]]:
        return partial(self._process, item, [*map(self._harq.turns, item.slots)])

    def close(self, failed: bool = False) -> None:
        self._harq = Harq()

    def _process(self, item: GrantedSlots, turns: list[list[Turn]]) -> list[DecodedSymbols]:
        try:
            if not self.load.allows_frames(item.arrived_s):
                grants = sum(map(len, turns))
                self.load.tell(Loss(Cause.dropped, grants, item.sample[0], item.sample[-1]))
                return []
            with torch.inference_mode():
                results = [
                    result
                    for place, its_turns in enumerate(turns)
                    for result in self._receive(item, place, its_turns)
                ]
        finally:
            for turn in (turn for its_turns in turns for turn in its_turns):
                turn.skip()
        if self.receiver.packets_only:
            return [DecodedSymbols.of([packet for packet, _ in results])]
        return [self._symbols(packet, heard) for packet, heard in results]

    def _receive(
        self, item: GrantedSlots, place: int, turns: list[Turn]
    ) -> Iterator[tuple[GrantPacket, Heard | None]]:
        granted = item.slots[place]
        allow = partial(self.load.allows_round, item.arrived_s[-1] if item.arrived_s else None)
        earlier = [turn.soft_buffer() for turn in turns]
        by_user = SlotReader(self.receiver, self._meter, granted, earlier, allow).read()
        latency_ms = 1e3 * (time.monotonic() - item.read_s[place]) if item.read_s else None
        for user, turn in enumerate(turns):
            heard = by_user.get(user)
            outcome = turn.conclude(heard and heard.reading, granted.sightings[user].is_silent)
            heard = None if outcome is Outcome.dtx else heard
            yield self._packet(granted, user, heard, outcome, item.sample[place], latency_ms), heard

    def _packet(
        self,
        granted: GrantedSlot,
        user: int,
        heard: Heard | None,
        outcome: Outcome,
        sample: int,
        latency_ms: float | None,
    ) -> GrantPacket:
        grant, snr_db = granted.puschs[user].grant, 10 * math.log10(granted.sightings[user].snr)
        payload, control, rounds, offset, power = b"", {}, 0, 0.0, math.nan
        if heard:
            reading, offset = heard
            payload, rounds = reading.payload * (outcome in _CRC_OK), reading.rounds
            snr_db = snr_db if reading.snr_db is None else reading.snr_db
            symbols, error_var = reading.symbols
            constellations = [granted.puschs[user].codeword.constellation] * len(symbols)
            power = float(error_power(symbols[None], error_var[None], constellations).mean())
            fields = ((name, bits) for name, bits in reading.control.items() if bits is not None)
            control = {name: "".join(map(str, bits.tolist())) for name, bits in fields}
        return GrantPacket(
            payload=payload,
            crc_ok=_CRC_OK.get(outcome),
            sample=sample,
            user=user,
            frame=grant.slot,
            snr_db=snr_db,
            evm_db=evm_db(power),
            cfo_hz=float(granted.slot.cfo + offset) * self._meter.cell.spacing_hz,
            rounds=rounds,
            latency_ms=latency_ms,
            outcome=outcome.value,
            sfn=grant.sfn,
            slot=grant.slot,
            rnti=grant.rnti,
            harq_id=grant.harq_id,
            new_data=grant.new_data,
            rv=grant.rv,
            rb_start=grant.rb_start,
            rb_count=grant.rb_count,
            **control,
        )

    def _symbols(self, packet: GrantPacket, heard: Heard | None) -> DecodedSymbols:
        """The user's layers take turns."""
        if not heard or heard.reading.llr is None:
            return DecodedSymbols.of([packet])
        symbols, error_var = (part.T.ravel() for part in heard.reading.symbols)
        llr = np.moveaxis(heard.reading.llr, -1, 0).reshape(symbols.size, -1)
        first_subcarrier = int(self._meter.cell.layout.subcarriers[BLOCK_BINS * packet.rb_start])
        h = heard.reading.channel
        channel = None if h is None else Sounding(h[None], first_subcarrier)
        return DecodedSymbols.of([packet], (symbols, error_var, llr), channel)
