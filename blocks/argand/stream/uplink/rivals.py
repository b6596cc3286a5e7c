"""Which of a log's slots the received ones are.

Pilots repeat with each radio frame, so they leave many answers open: the rivals. Each is a shift,
which turns a slot's ordinal into the log's count. A rival gains by the pilots that its grants
explain, and is confirmed by blocks that decode. Those whose grants have been alike so far are all
kept, and are weighed again where they differ.
"""

from collections.abc import Sequence

import numpy as np

from argand.phy.iterations import allow_all
from argand.phy.turbo import Receiver
from argand.stream.uplink.reading import SlotReader
from argand.stream.uplink.slots import GrantedSlot, Slot, SlotMeter

_CHANCE_NATS = 15.0
_UNUSED_MERIT = 8.0  # against a rival, for each of its grants in which nothing was sent
_OUT_OF_THE_RUNNING, _BEATEN = 0.5, 0.1  # shares of the leader's nats by which a rival may trail
_HOPELESS_MERIT = 300.0  # or this, in merit
_MOST_TRIALS, _MOST_TRIAL_SLOTS = 300, 8  # in one weighing
_CONFIRMING_SLOTS = _REFUTING_SLOTS = 2

_Seen = dict[int, GrantedSlot]
"""One slot as the rivals have it, by its contents."""


class Rivals:
    """`shifts` are in order of preference, and the first is the leader.

    Attributes:
        nats, merit: the leader's in the last weighing; see `Sighting`.
        used_share: of its grants there, those whose pilots were seen.
        is_confirmed: blocks have decoded under the leader.
        is_followed: unused grants then count for nothing, as the timing may have been lost.
    """

    def __init__(self, meter: SlotMeter, receiver: Receiver, shifts: np.ndarray) -> None:
        self._meter, self._receiver, self._log = meter, receiver, meter.cell.log
        self.shifts = shifts
        self.nats = self.merit = self.used_share = 0.0
        self.is_confirmed = self.is_followed = False
        self._trials = 0  # that are left to a weighing
        self._agreed = 0  # slots that have decoded, on which all rivals were alike
        self._failures = 0  # slots that should have decoded, since one did

    @property
    def leader(self) -> int:
        """The likeliest shift."""
        return int(self.shifts[0])

    @property
    def is_refuted(self) -> bool:
        """Whether the leader's grants are evidently not the ones that were sent."""
        return self._failures >= _REFUTING_SLOTS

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

    def weigh(self, slots: Sequence[Slot], least_merit: float = -np.inf) -> None:
        """Drop the rivals that these slots tell against, and put the best first.

        No block is tried unless that has about `least_merit`.
        """
        contents = self._contents([slot.ordinal for slot in slots])
        nats, merit = totals = np.zeros((2, len(self.shifts)))
        running, seen = np.arange(len(self.shifts)), list[_Seen]()
        for slot, row in zip(slots, contents, strict=True):
            kinds, firsts, kind_of = np.unique(row[running], True, True)
            pairs = zip(kinds.tolist(), self.shifts[running[firsts]].tolist(), strict=True)
            seen.append({kind: self.granted(slot, shift) for kind, shift in pairs})
            totals[:, running] += np.array([*map(self._explained, seen[-1].values())]).T[:, kind_of]
            running = running[nats[running] >= _bar(nats[running], _OUT_OF_THE_RUNNING)]
            running = running[merit[running] >= merit[running].max() - _HOPELESS_MERIT]
        running = running[np.argsort(-merit[running].round(), kind="stable")]
        if merit[running[0]] >= least_merit - 2 * _CHANCE_NATS:
            running = self._decode(running, contents, seen)
            running = running[nats[running] >= _bar(nats[running], _BEATEN)]
            # A lead that chance could give is no reason to change.
            is_level = merit[running] >= merit[running[0]] - _CHANCE_NATS
            running = np.r_[np.sort(running[is_level]), running[~is_level]]
        self.shifts = self.shifts[running]
        self.nats, self.merit = totals[:, running[0]].tolist()
        its = (each[row[running[0]]] for each, row in zip(seen, contents, strict=True))
        is_used = [not sighting.is_silent for granted in its for sighting in granted.sightings]
        self.used_share = sum(is_used) / max(len(is_used), 1)

    def _explained(self, granted: GrantedSlot) -> tuple[float, float]:
        """A slot's nats and merit."""
        used = [seen for seen in granted.sightings if not seen.is_silent]
        unused = 0 if self.is_followed else len(granted.sightings) - len(used)
        merit = sum(seen.merit for seen in used) - _UNUSED_MERIT * unused
        return sum(max(seen.nats, 0) for seen in used), merit

    def _decode(self, running: np.ndarray, contents: np.ndarray, seen: list[_Seen]) -> np.ndarray:
        """Slot by slot, keep the rivals under which most blocks decode."""
        margins = [_margin(each[row[running[0]]]) for each, row in zip(seen, contents, strict=True)]
        self._trials = _MOST_TRIALS
        self._agreed *= self.is_confirmed
        for place in np.argsort(margins)[::-1][:_MOST_TRIAL_SLOTS].tolist():
            row = contents[place, running]
            kinds = [*dict.fromkeys(row.tolist())]
            if len(kinds) == 1 and self._agreed >= _CONFIRMING_SLOTS:
                continue
            passes = self._passes([seen[place][kind] for kind in kinds])
            if most := max(passes, default=0):
                beaten = [kind for kind, count in zip(kinds, passes, strict=False) if count < most]
                is_best = row == kinds[passes.index(most)]
                running = np.r_[running[is_best], running[~is_best & ~np.isin(row, beaten)]]
                self.is_confirmed, self._failures = True, 0
                self._agreed += len(kinds) == 1
            elif len(passes) == len(kinds):
                self._failures += _is_ample(seen[place][kinds[0]])
            if self.is_refuted:
                self.is_confirmed = False
                break
        return running

    def _passes(self, versions: list[GrantedSlot]) -> list[int]:
        """How many blocks decode in each version of a slot. It is shorter if the trials run out.

        Once all of one version's decode, no later one is tried. Only the first may iterate.
        """
        counts: list[int] = []
        for granted in versions:
            if _margin(granted) < 1:
                counts.append(0)
                continue
            if not self._trials:
                return counts
            self._trials -= 1
            link = self._receiver, self._meter, granted, [None] * len(granted.puschs)
            heard = SlotReader(*link, _allow_none if counts else allow_all, False).read()
            counts.append(sum(each.reading.crc_ok for each in heard.values()))
            if counts[-1] == len(granted.puschs):
                break
        return counts + [0] * (len(versions) - len(counts))

    def _contents(self, ordinals: Sequence[int]) -> np.ndarray:
        """[slot, rival]"""
        return self._log.index().contents_at(np.add.outer(np.array(ordinals, int), self.shifts))


def _allow_none(promise: np.ndarray) -> np.ndarray:
    return np.zeros(len(promise), bool)


def _bar(nats: np.ndarray, share: float) -> float:
    return (1 - share) * float(nats.max()) - _CHANCE_NATS


def _is_ample(granted: GrantedSlot) -> bool:
    pairs = zip(granted.puschs, granted.sightings, strict=True)
    return any(seen.is_ample_for(pusch) for pusch, seen in pairs)


def _margin(granted: GrantedSlot) -> float:
    """The SNR of a slot's easiest block, over the least with which it could decode."""
    pairs = zip(granted.puschs, granted.sightings, strict=True)
    snrs = [
        s.snr / pusch.shannon_snr for pusch, s in pairs if pusch.stands_alone and not s.is_silent
    ]
    return len(granted.slot.grid) * max(snrs, default=0.0)
