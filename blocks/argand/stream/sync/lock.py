"""What a slot finder knows of its signal's timing, offset and level, and how it learns more."""

import cmath
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from argand.phy.sync.slot_meter import PLAIN_EVIDENCE
from argand.phy.sync.slots import SlotSearch, Timing
from argand.stream.sync.clock import DRIFT_GROUPS, GROUP_SLOTS, SlotClock

_PLAIN_SIGMAS = 5.0
_LEAKY_SUBCARRIERS = 0.008  # an offset that leaks -37 dB between bins
_FULL_EVIDENCE = 12.0  # the log-odds that prefixes make up, where pilots are too few to give them


class Sighting(NamedTuple):
    """One slot's row of a `Measurement`."""

    evidence: float
    prefix: complex
    delay: float
    profile: np.ndarray


def _rician_log_odds(measured: float, expected: float) -> float:
    """That a magnitude is Rician rather than Rayleigh. Both are in standard deviations."""
    return math.log(special.i0e(expected * measured)) + expected * (measured - expected / 2)


class Lock(SlotClock):
    """Tracks the timing, carrier offset and clock drift of a signal that has been acquired.

    Attributes:
        cfo: the carrier offset, in subcarriers.
        evidence, likeness, delay: running means, over slots with signal, of the pilots' evidence,
            the magnitude of the prefix correlation, and the pilots' mean delay.
    """

    def __init__(self, search: SlotSearch, timing: Timing, antennas: int) -> None:
        super().__init__(search.schedule, timing.origin)
        self._search = search
        self.cfo = timing.cfo
        self.evidence = self.likeness = self.delay = 0.0
        self._evidence_spread = 0.0
        self._chance = (2 * search.prefix_samples * antennas) ** -0.5  # of a prefix correlation
        self._diversity = min(antennas, 2)
        self._prefix = 0j
        self._profile = np.zeros(1)
        self._seen: deque[np.ndarray] = deque(maxlen=DRIFT_GROUPS)

    def log_odds(self, slot: Sighting) -> float:
        """That the slot has signal. It is expected to be weaker than of late."""
        expected = min(max(0.7 * self.evidence, 1), 7)
        by_pilots = _rician_log_odds(slot.evidence, expected)
        likeness = min(max(self.likeness, self._chance), 0.999)
        expected_sigmas = min(0.5 * likeness / self._chance, 7)
        by_prefix = _rician_log_odds(abs(slot.prefix) / self._chance, expected_sigmas)
        # Prefixes vanish in a deep fade too, and anybody's OFDM has them.
        fade = min(1, 2 * self._chance * (1 - likeness) / likeness)
        least, most = self._diversity * math.log(fade), max(0, _FULL_EVIDENCE - expected**2)
        return by_pilots + min(max(by_prefix, least), most)

    def is_timed(self, slot: Sighting) -> bool:
        """Whether the slot's prefixes are where the lock expects them."""
        return abs(slot.prefix) > 0.4 * self.likeness

    def own_cfo(self, slot: Sighting) -> float:
        """The offset that the slot's prefixes show, if that is plainly not the lock's."""
        likeness = min(abs(slot.prefix), 1)
        if likeness < _PLAIN_SIGMAS * self._chance:
            return self.cfo
        moved = (cmath.phase(slot.prefix) / (2 * math.pi) - self.cfo + 0.5) % 1 - 0.5
        error = self._chance * math.sqrt(1 - likeness**2) / (2 * math.pi * likeness)
        return self.cfo + moved * (abs(moved) > max(_PLAIN_SIGMAS * error, _LEAKY_SUBCARRIERS))

    def lacks_pilots(self, slot: Sighting) -> bool:
        """Whether the slot is as strong as ever, but its pilots agree less than they did."""
        by_noise = 0.08 * self.evidence + 1.5 * math.sqrt(1 - min(self.likeness, 1) ** 2)
        allowed = max(by_noise, min(0.3 * self.evidence, 3 * self._evidence_spread))
        is_strong = abs(slot.prefix) > max(0.8 * self.likeness, _PLAIN_SIGMAS * self._chance)
        return is_strong and slot.evidence < self.evidence - allowed

    def own_delay(self, slot: Sighting) -> int:
        """How many samples later than usual the pilots come, if that is plain and matters."""
        if slot.evidence < PLAIN_EVIDENCE / 2:
            return 0
        cycle = self._search.layout.fft_size / self._search.step
        moved = (slot.delay - self.delay + cycle / 2) % cycle - cycle / 2
        error = cycle / (2 * math.pi * slot.evidence)
        return round(moved) * (abs(moved) > max(self._search.layout.guard_samples / 4, 3 * error))

    def jump(self, samples: int, cfo: float) -> None:
        """Move at once, and forget what led to the old timing and offset."""
        if samples:
            self._origin += samples
            self._profile = np.zeros(1)
            self._seen.clear()
        if cfo != self.cfo:
            self.cfo, self._prefix = cfo, 0j

    def learn(self, group: Sequence[Sighting]) -> None:
        """Move towards what the slots just before `next_slot` show, where they have signal."""
        evidence, prefix, delay, profiles = map(np.array, zip(*group, strict=True))
        if is_new := not self.evidence:
            best = evidence > evidence.max() - 3
            best &= abs(prefix) > abs(prefix[best]).max() - 4 * self._chance
            self.evidence, self.likeness = evidence[best].mean(), abs(prefix[best]).mean()
        present = np.flatnonzero([self.log_odds(slot) > 0 for slot in group])
        if not len(present):
            self.evidence *= not is_new
            return
        # Slowly, so that a jump is still plain when the search for it starts.
        rate = 1.0 if is_new else 0.3 * len(present) / GROUP_SLOTS
        self.evidence += rate * float(evidence[present].mean() - self.evidence)
        spread = math.sqrt(np.mean((evidence[present] - self.evidence) ** 2))
        self._evidence_spread += min(1, 2 * rate) * (spread - self._evidence_spread)
        likeness = float(abs(prefix[present]).mean())
        self.likeness += (1 if is_new else rate / 4) * (likeness - self.likeness)
        self._prefix = 0.7 * self._prefix + complex(prefix[present].sum())
        fraction = cmath.phase(self._prefix) / (2 * math.pi)
        self.cfo = fraction + round(self.cfo - fraction)

        slots = self.next_slot - len(evidence) + present
        origins = [round(self.origin(slot)) for slot in slots.tolist()]
        self._seen.append(np.array([slots, origins + delay[present]]))
        profile = 0.5 * self._profile + (evidence[:, None] * profiles)[present].sum(0)
        steps = self._search.timing_error(profile)
        middle = float(slots.mean())
        self._profile = profile.take(np.arange(len(profile)) + steps, mode="clip")
        moved = int(self._search.lags[len(profile) // 2 + steps])
        self.move(middle, moved)
        self.delay = float(delay[present].mean()) - moved
        self.fit_drift([np.concatenate(self._seen, 1)])
