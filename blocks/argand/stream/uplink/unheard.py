"""Grants of a file whose pilots were not seen, though they may yet be sent.

A grant's `sfn` wraps after 10.24 s, so a log hides how many such cycles a pause has lasted. What
looks like unused grants may lie whole cycles ahead. They are therefore reported only once a later
grant has been heard, or the stream has ended.
"""

from collections.abc import Sequence

import numpy as np

from argand.stream.uplink.slots import GrantedSlot


class Unheard:
    """Keeps them without their samples. The finder lets go of its lock within a cycle."""

    def __init__(self) -> None:
        self._slots: dict[int, GrantedSlot] = {}  # by their place in the log

    def keep(self, slots: Sequence[GrantedSlot], shift: int) -> bool:
        """Take these slots, if there is surely nothing in any. `shift` is their lock's leader."""
        for slot, puschs, sightings, _ in slots:
            pairs = zip(puschs, sightings, strict=True)
            if not all(seen.rules_out(pusch, len(slot.grid)) for pusch, seen in pairs):
                return False
        for granted in slots:
            nothing = np.zeros((len(granted.slot.grid), 0), np.complex64)
            bare = granted.slot._replace(samples=nothing, grid=nothing)
            self._slots.setdefault(bare.ordinal + shift, granted._replace(slot=bare))
        return True

    def release(self, before: float) -> list[GrantedSlot]:
        """Those that lie before this slot of the log. The rest are dropped, to come again."""
        slots, self._slots = self._slots, {}
        return [granted for place, granted in slots.items() if place < before]
