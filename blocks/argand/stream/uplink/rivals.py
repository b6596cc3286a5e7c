"""Which of a log's slots the received ones are.

Pilots repeat with each radio frame, so they leave many answers open: the rivals. Each is a shift,
which turns a slot's ordinal into the log's count. A rival gains by the pilots that its grants
explain, and is confirmed by a block that decodes. Those whose grants have been alike so far are all
kept, and are weighed again where they differ.
"""

from collections.abc import Sequence

import numpy as np

from argand.phy.turbo import Receiver
from argand.stream.uplink.reading import SlotReader
from argand.stream.uplink.slots import GrantedSlot, Slot, SlotMeter

_CHANCE_NATS = 15.0
_UNUSED_NATS = 8.0  # against a rival, for each of its grants in which nothing was sent
_OUT_OF_THE_RUNNING, _BEATEN = 0.5, 0.1  # shares of the leader's nats by which a rival may trail
_MOST_TRIALS, _TRIALS_EACH = 24, 3  # slots that are decoded in one weighing
_REFUTING_FAILURES = 2


class Rivals:
    """`shifts` are in order of preference, and the first is the leader.

    Attributes:
        nats: the leader's, in the last weighing.
        is_confirmed: a block has decoded under the leader.
        failures: of the leader's blocks that should have decoded, since one did.
    """

    def __init__(self, meter: SlotMeter, receiver: Receiver, shifts: np.ndarray) -> None:
        self._meter, self._receiver, self._log = meter, receiver, meter.cell.log
        self.shifts = shifts
        self.nats, self.is_confirmed, self.failures = 0.0, False, 0

    @property
    def leader(self) -> int:
        """The likeliest shift."""
        return int(self.shifts[0])

    @property
    def is_refuted(self) -> bool:
        """Whether the leader's grants are evidently not the ones that were sent."""
        return self.failures >= _REFUTING_FAILURES

    def telling(self, ordinals: Sequence[int]) -> list[int]:
        """Those of these slots that are worth weighing."""
        if self.is_confirmed and len(self.shifts) == 1:
            return []
        contents = self._contents(ordinals)
        is_telling = (contents != contents[:, :1] * self.is_confirmed).any(1)
        return np.array(ordinals)[is_telling].tolist()

    def granted(self, slot: Slot, shift: int) -> GrantedSlot:
        """The slot as one rival has it, with no regard to earlier grants."""
        puschs = self._meter.cell.puschs(slot.ordinal + shift)
        sightings = [self._meter.sight(slot, pusch, every_block=True) for pusch in puschs]
        return GrantedSlot(slot, puschs, sightings, [])

    def weigh(self, slots: Sequence[Slot], may_decode: bool = True, least_nats: float = 0) -> None:
        """Drop the rivals that these slots tell against, and put the best first.

        No block is tried unless that has about `least_nats`.
        """
        contents = self._contents([slot.ordinal for slot in slots])
        nats, unused = totals = np.zeros((2, len(self.shifts)))
        running = np.arange(len(self.shifts))
        seen: dict[tuple[int, int], GrantedSlot] = {}  # by the slot's place and contents
        for place, (slot, row) in enumerate(zip(slots, contents, strict=True)):
            kinds, firsts, kind_of = np.unique(row[running], True, True)
            gains = np.zeros((2, len(kinds)))
            for n in np.flatnonzero(kinds).tolist():
                seen[place, kinds[n]] = self.granted(slot, int(self.shifts[running[firsts[n]]]))
                gains[:, n] = _explained(seen[place, kinds[n]])
            totals[:, running] += gains[:, kind_of]
            running = running[nats[running] >= _bar(nats, _OUT_OF_THE_RUNNING)]
        merit = (nats - _UNUSED_NATS * unused).round()
        running = running[np.argsort(-merit[running], kind="stable")]
        if may_decode and len(slots) and nats.max() >= (1 - _BEATEN) * least_nats:
            running = self._confirm(running, contents, seen)
            running = running[nats[running] >= _bar(nats[running], _BEATEN)]
            # A lead that chance could give is no reason to change.
            is_level = merit[running] >= merit[running[0]] - _CHANCE_NATS
            running = np.r_[np.sort(running[is_level]), running[~is_level]]
        self.shifts, self.nats = self.shifts[running], float(nats[running[0]])

    def _confirm(
        self, running: np.ndarray, contents: np.ndarray, seen: dict[tuple[int, int], GrantedSlot]
    ) -> np.ndarray:
        """Decode the best rivals' clearest slots. If one passes, only its likes stay."""
        failures: dict[tuple[int, int], int] = {}
        _, firsts = np.unique(contents[:, running], True, axis=1)
        for rank, rival in enumerate(running[np.sort(firsts)][:_MOST_TRIALS].tolist()):
            keys = [key for key in enumerate(contents[:, rival].tolist()) if key[1]]
            margins = {key: _margin(seen[key]) for key in keys}
            clearest = sorted(keys, key=margins.__getitem__, reverse=True)[:_TRIALS_EACH]
            for key in clearest:
                if margins[key] < 1 or key in failures or len(failures) >= _MOST_TRIALS:
                    continue
                granted = seen[key]
                reader = SlotReader(self._receiver, self._meter, granted, [None] * len(granted[1]))
                if any(heard.reading.crc_ok for heard in reader.read().values()):
                    self.is_confirmed, self.failures = True, 0
                    return running[contents[key[0], running] == key[1]]
                pairs = zip(granted.sightings, granted.puschs, strict=True)
                failures[key] = any(each.is_ample_for(pusch) for each, pusch in pairs)
            if not (rank or self.is_confirmed):
                self.failures += sum(failures.values())
        return running

    def _contents(self, ordinals: Sequence[int]) -> np.ndarray:
        """[slot, rival]"""
        return self._log.index().contents_at(np.add.outer(np.array(ordinals, int), self.shifts))


def _explained(granted: GrantedSlot) -> tuple[float, int]:
    """The nats of the grants that were used, and how many were not."""
    used = [max(seen.nats, 0) for seen in granted.sightings if not seen.is_silent]
    return sum(used), len(granted.sightings) - len(used)


def _bar(nats: np.ndarray, share: float) -> float:
    return (1 - share) * float(nats.max()) - _CHANCE_NATS


def _margin(granted: GrantedSlot) -> float:
    """The SNR of a slot's easiest block, over the least with which it could decode."""
    antennas = len(granted.slot.grid)
    pairs = zip(granted.puschs, granted.sightings, strict=True)
    return max(
        (antennas * seen.snr / pusch.shannon_snr for pusch, seen in pairs
         if pusch.stands_alone and not seen.is_silent),
        default=0.0,
    )  # fmt: skip
