"""From a slot's grid and grants to what each user has sent."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from argand.kernels.cpu.sync.allocations import cut_allocation
from argand.phy.codewords import Sender
from argand.phy.hardware.facts import TakenOut
from argand.phy.iterations import RETRY_PROMISE, Allow, allow_all
from argand.phy.joint import JointFrame, UserReading
from argand.phy.turbo import Receiver
from argand.stream.uplink.slots import GrantedSlot, SlotMeter, pilot_tables
from argand.waveform.nr.overlaps import cluster_format, clusters, collide
from argand.waveform.nr.pusch import Pusch

_PLAIN_ERRORS = 2.5  # standard errors, by which a user's carrier offset must stand out
_HARMLESS_RADIANS = 0.15  # that a user may turn over its allocation, against its cluster
_HARMLESS_LEAKAGE = 0.05  # between subcarriers, over the noise
_DISTORTED_SNR = 8.0  # with less, it is not a radio's distortion that fails a block


class Heard(NamedTuple):
    """A user's reading, and the carrier offset that it was made with: from the slot's."""

    reading: UserReading
    offset: float


class SlotReader(NamedTuple):
    """For one slot.

    Attributes:
        earlier: for each grant, as `Sender.earlier`.
        models_radios: a block that is stuck may get a model of its radios.
    """

    receiver: Receiver
    meter: SlotMeter
    granted: GrantedSlot
    earlier: Sequence[np.ndarray | None]
    allow: Allow = allow_all
    models_radios: bool = True

    def read(self) -> dict[int, Heard]:
        """By the grant's place in the slot. Those that surely cannot decode are left out."""
        slot, puschs, _, _ = self.granted
        antennas = len(slot.grid)
        users = [*filter(self._may_decode, range(len(puschs)))]
        # Prefixes cannot alias as pilots do, but they show only the strongest user.
        centre = slot.prefixes.offset_from(slot.cfo) if len(users) == 1 else 0.0
        heard: dict[int, Heard] = {}
        for cluster in clusters(puschs, users, antennas):
            offsets = [self._offset(user, centre) for user in cluster]
            heard |= zip(cluster, self._read_cluster(cluster, offsets), strict=True)
        return heard

    def _may_decode(self, user: int) -> bool:
        slot, puschs, sightings, _ = self.granted
        pusch, seen, antennas = puschs[user], sightings[user], len(slot.grid)
        if len(pusch.pilots.ports) > antennas:
            return False
        if not seen.rules_out(pusch, antennas):
            return True
        # A stronger user on the same elements may have hidden its pilots.
        others = zip(puschs, sightings, strict=True)
        return any(collide(pusch, other) and its.is_plain for other, its in others)

    def _offset(self, user: int, centre: float) -> float:
        offset, error = self.granted.sightings[user].offset_near(centre)
        return offset if abs(offset - centre) > _PLAIN_ERRORS * error else centre

    def _read_cluster(self, cluster: list[int], offsets: list[float]) -> list[Heard]:
        """If a block fails that should not have, its offset or its soft buffer may be wrong."""
        _, puschs, sightings, _ = self.granted
        earlier = [self.earlier[user] for user in cluster]
        frame, first = self._attempt(cluster, offsets, earlier)
        failed = [
            user for user, each in zip(cluster, first, strict=True) if not each.reading.crc_ok
        ]
        is_hopeful = any(sightings[user].snr > puschs[user].shannon_snr for user in failed)
        if not (is_hopeful and self.receiver.rounds and self.allow(np.array([RETRY_PROMISE]))[0]):
            return first
        changes = frame.blind_offsets(self.receiver.backend).tolist()
        is_new = any(changes)
        for place, user in enumerate(cluster):
            seen = sightings[user]
            if user not in failed or changes[place] or not seen.is_ample_for(puschs[user]):
                continue
            if earlier[place] is not None:  # the grant that began a new block may have been lost
                earlier[place], is_new = None, True
            elif seen.gaps:
                changes[place], is_new = -math.copysign(1 / max(seen.gaps), offsets[place]), True
        if not is_new:
            return first
        _, second = self._attempt(cluster, np.add(offsets, changes).tolist(), earlier)
        return [two if two.reading.crc_ok else one for one, two in zip(first, second, strict=True)]

    def _attempt(
        self, cluster: list[int], offsets: list[float], earlier: list[np.ndarray | None]
    ) -> tuple[JointFrame, list[Heard]]:
        cell = self.meter.cell
        puschs = [self.granted.puschs[user] for user in cluster]
        snr = max(self.granted.sightings[user].snr for user in cluster)
        joint_format, first_bin = cluster_format(cell.carrier, puschs)
        common = (min(offsets) + max(offsets)) / 2
        grid, left = self._tuned(cluster, common, snr)
        radians = 2 * math.pi * left * self.meter.symbol_times
        derotation = self._derotation(puschs, first_bin)
        pilot_symbols, grids = pilot_tables(puschs[0].pilots).symbols, []
        for _, symbols, bins, *_ in joint_format.patches:
            shape = 1, len(grid), symbols.stop - symbols.start, bins.stop - bins.start
            y, its = np.empty(shape, np.complex64), np.ascontiguousarray(derotation[:, bins])
            corner = symbols.start, first_bin + bins.start
            cut_allocation(grid, *corner, radians, pilot_symbols, its, y[0])
            grids.append(torch.from_numpy(y))
        senders = [
            Sender(pusch.codeword, pusch.seed, _notable(offset - common, pusch), buffer)
            for pusch, offset, buffer in zip(puschs, offsets, earlier, strict=True)
        ]
        frame = JointFrame(joint_format, grids, senders)
        is_strong = snr > _DISTORTED_SNR and all(pusch.stands_alone for pusch in puschs)
        may_be_distorted = self.models_radios and is_strong
        taken_out = partial(self._taken_out, puschs[0], derotation, common)
        readings = frame.receive(self.receiver, self.allow, taken_out if may_be_distorted else None)
        return frame, [*map(Heard, readings, offsets)]

    def _tuned(self, cluster: list[int], offset: float, snr: float) -> tuple[np.ndarray, float]:
        """A grid for these users, and how much of their offset is still in it."""
        slot, _, sightings, _ = self.granted
        delays = [sightings[user].delay for user in cluster if sightings[user].is_plain] or [0]
        delay = round((min(delays) + max(delays)) / 2)
        is_leaky = snr * (math.pi * offset) ** 2 / 3 > _HARMLESS_LEAKAGE
        if is_leaky or abs(delay) > self.meter.cell.layout.guard_samples / 4:
            return self.meter.retuned(slot, delay, offset), 0.0
        return slot.grid, offset

    def _derotation(self, puschs: list[Pusch], first_bin: int) -> np.ndarray:
        """As `Pilots.derotation`, over a whole cluster."""
        cell = self.meter.cell
        if len(puschs) == 1:
            return cell.derotation(puschs[0])
        bins = max(pusch.bins.stop for pusch in puschs)
        whole = np.ones((len(puschs[0].pilots.rows), bins), np.complex64)
        for pusch in puschs:
            own = cell.derotation(pusch)
            np.copyto(whole[:, pusch.bins], own, where=own != 1)
        return whole[:, first_bin:]

    def _taken_out(self, pusch: Pusch, derotation: np.ndarray, offset: float, _: int) -> TakenOut:
        cell, symbols = self.meter.cell, pusch.pilots.symbols
        phases = cell.carrier.symbol_phases[pusch.grant.slot, symbols.start : symbols.stop]
        rotations = np.repeat(phases[:, None], derotation.shape[1], 1)
        rotations[pusch.pilots.rows] *= derotation.conj()
        return TakenOut(rotations, self.granted.slot.cfo + offset)


def _notable(offset: float, pusch: Pusch) -> float:
    return offset * (2 * math.pi * abs(offset) * len(pusch.pilots.symbols) > _HARMLESS_RADIANS)
