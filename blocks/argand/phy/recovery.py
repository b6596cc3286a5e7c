"""Other readings of a frame, for faults that break the turbo loop's signal model.

    fault                                sign                           reading
    users have offsets of their own      their pilots turn              with each one's turning
    an offset is an alias of the pilots  the data's fourth power turns  with that turning
    the first pilots are spoiled         they differ from later ones    without them
    the first data are spoiled           their power is off             with them erased
    what is remembered no longer holds   the frame fails                without it

A sign only says which reading to try. Of several, the one that passes the most CRCs is kept.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from argand.fec import Decoded
from argand.phy.estimation.user_offsets import UserOffsets, cover_bins
from argand.phy.hardware.facts import FrameFacts
from argand.phy.head import FrameHead
from argand.phy.iterations import RETRY_PROMISE, Allow
from argand.phy.reference import KEPT_PLANS
from argand.phy.turbo import Receiver, Reception, StreamPhases
from argand.waveform import FrameFormat, FrameLayout

_CLEARLY_BETTER_DB = 0.5


class Reading(NamedTuple):
    """What has been made of some frames of a batch.

    Attributes:
        frames: their places in the batch.
        offsets: [frame, coded user]; each one's carrier offset from the frame's, in subcarriers.
    """

    frames: np.ndarray
    reception: Reception
    offsets: np.ndarray


class _Checks(NamedTuple):
    head: FrameHead
    users: UserOffsets | None
    head_probed: Tensor  # the elements that each needs, as flat indices over the waveform's band
    users_probed: Tensor


@lru_cache(KEPT_PLANS)
def _checks(
    frame_format: FrameFormat, link: FrameLayout, rate_hz: float, device: torch.device
) -> _Checks:
    layout, head = frame_format.layout, FrameHead(frame_format, rate_hz).to(device)
    cover = cover_bins(layout) if frame_format.coded_users else None
    users = UserOffsets(layout, frame_format.coded_users, cover) if cover else None

    def in_band(probed: np.ndarray) -> Tensor:
        symbols, bins = np.divmod(probed, len(layout.subcarriers))
        places = symbols * len(link.subcarriers) + bins + layout.band.start - link.band.start
        return torch.from_numpy(places).to(device)

    return _Checks(
        head, users, in_band(head.probed), in_band(users.probed if users else head.probed[:0])
    )


class Recovery:
    """Reads one batch: grids y [frame, rx, symbol, bin] over the waveform's band."""

    def __init__(
        self,
        receiver: Receiver,
        y: Tensor,
        frame_format: FrameFormat,
        allow: Allow,
        facts: FrameFacts,
    ) -> None:
        self._receiver, self._format, self._allow = receiver, frame_format, allow
        self._y, self._facts = y, facts
        self._window = receiver.window(frame_format)
        link = receiver.waveform.layout, receiver.waveform.sample_rate_hz
        self._checks = _checks(frame_format, *link, y.device)
        self._head, self._users = self._checks.head, self._checks.users

    def first_reading(self, pilot_cfo_hz: Sequence[float] | None) -> Reading:
        """As the pilots suggest. `pilot_cfo_hz` is that of `Frames`.

        A GPU is not waited for to see the signs. It reads the frames plainly, as nearly all turn
        out to need, while their pilots come down.
        """
        every = np.arange(len(self._y))
        offsets = np.zeros((len(every), len(self._format.coded_users)))
        head, users = self._checks.head_probed, self._checks.users_probed
        for_head = _coming_down(self._head.pilot_sums(self._probe(head))) if len(head) else None
        for_users = _coming_down(self._probe(users)) if len(users) else None
        plain = self._read(every, self._format, offsets) if self._y.is_cuda else None
        if self._users and for_users is not None:
            # The prefixes, which cannot alias, are taken to show the users' mean.
            by_pilots = np.array([*(pilot_cfo_hz or [0.0] * len(every))])
            centre = -by_pilots / self._receiver.waveform.spacing_hz
            offsets = self._users.from_pilots(for_users.numpy(), centre)
        is_spoiled = np.zeros(len(every), bool)
        if for_head is not None:
            is_spoiled = self._head.has_spoiled_pilots(for_head.numpy())
        if not is_spoiled.any():
            if plain and not offsets.any():
                return plain
            return self._read(every, self._format, offsets)
        spared = self._read(every[is_spoiled], self._head.format, offsets[is_spoiled])
        passed = spared.reception.passed
        others = np.setdiff1d(every, spared.frames[passed.all(1) & passed.any(1)])
        if not len(others):
            return spared
        return best_of([self._read(others, self._format, offsets[others]), spared])

    def retry(self, first: Reading, pilot_cfo_hz: Sequence[float] | None) -> Reading:
        """The same, with other readings of the frames that failed, where those do better."""
        if self._facts.lesson:
            return best_of([first, self._afresh(first, pilot_cfo_hz)])
        by_user = [user.crc_ok for user in first.reception.decoded]
        # A spoiled head fails the first code block, and a wrong offset most of them.
        headless = np.flatnonzero(np.any([~blocks[:, 0] for blocks in by_user], 0))
        failed = np.flatnonzero(np.any([blocks.mean(1) <= 0.5 for blocks in by_user], 0))
        readings = [first, *self._erasing(headless, first.offsets)]
        if self._users and len(failed := failed[self._allow(np.full(len(failed), RETRY_PROMISE))]):
            offsets = first.offsets[failed]
            phases = self._phases(failed, offsets)
            equalised = self._receiver.equalise(self._y[failed], self._format, phases)
            change = self._users.from_data(equalised.symbols.numpy(), equalised.error_var.numpy())
            if (some := change.any(1)).any():
                readings.append(self._read(failed[some], self._format, (offsets + change)[some]))
        return best_of(readings)

    def _afresh(self, first: Reading, pilot_cfo_hz: Sequence[float] | None) -> Reading:
        """Read the failed frames as if nothing were remembered, so that memory never loses one."""
        failed = np.flatnonzero(~first.reception.passed.all(1))
        facts = replace(self._facts.take(failed), lesson=None)
        forgetful = Recovery(self._receiver, self._y[failed], self._format, self._allow, facts)
        pilot_cfo_hz = pilot_cfo_hz and [pilot_cfo_hz[frame] for frame in failed.tolist()]
        reading = forgetful.retry(forgetful.first_reading(pilot_cfo_hz), pilot_cfo_hz)
        return reading._replace(frames=failed)

    def _probe(self, places: Tensor) -> Tensor:
        return self._y.flatten(2).index_select(2, places)

    def _erasing(self, frames: np.ndarray, offsets: np.ndarray) -> list[Reading]:
        if not len(frames):
            return []
        y = self._y[frames]
        elements, y[self._window] = self._head.spoiled_data(y[self._window])
        readings = []
        for count in np.unique(elements[elements > 0]).tolist():
            some = frames[elements == count]
            phases = self._phases(some, offsets[some])
            erased = self._receiver.with_erasures(
                y[elements == count], self._head.format, count, phases
            )
            readings.append(Reading(some, erased, offsets[some]))
        return readings

    def _read(self, frames: np.ndarray, frame_format: FrameFormat, offsets: np.ndarray) -> Reading:
        y = self._y if len(frames) == len(self._y) else self._y[frames]
        phases = self._phases(frames, offsets)
        reception = self._receiver(
            y, self._allow, None, frame_format, phases, self._facts.take(frames)
        )
        return Reading(frames, reception, offsets)

    def _phases(self, frames: np.ndarray, offsets: np.ndarray) -> StreamPhases | None:
        if not (self._users and offsets.any()):
            return None
        return self._users.phases(self._y[frames][self._window], offsets)


def _coming_down(values: Tensor) -> Tensor:
    """A copy on the host. From a GPU, it may be read only after the next wait for that."""
    return values.to("cpu", non_blocking=True)


def best_of(readings: Sequence[Reading]) -> Reading:
    """Each frame's first reading, unless a later one passes more CRCs, or else has more SNR."""
    if len(readings) == 1:
        return readings[0]
    frames = np.concatenate([each.frames for each in readings])
    receptions = [each.reception for each in readings]
    merits = [
        each.passed.sum(1) if each.decoded else each.snr_db.numpy() - place * _CLEARLY_BETTER_DB
        for place, each in enumerate(receptions)
    ]
    merit = np.concatenate(merits)

    def choose(has_passed: np.ndarray) -> np.ndarray:
        order = np.lexsort([-merit, ~has_passed, frames])
        return order[np.r_[True, np.diff(frames[order]) > 0]]

    symbols, error_var, llr, by_reading, snr_db, rounds, lessons, h = zip(*receptions, strict=True)
    decoded = []
    # A payload that has passed in any reading is kept.
    for user in map(Decoded.joined, zip(*by_reading, strict=True)):
        its_best = choose(np.asarray(user.crc_ok.all(1)))
        decoded.append(Decoded([user.payloads[n] for n in its_best], user.crc_ok[its_best]))
    chosen = choose(np.ones(len(frames), bool))
    symbols, error_var, llr, snr_db, rounds = (
        torch.cat(parts)[chosen] for parts in (symbols, error_var, llr, snr_db, rounds)
    )
    channel = None if h[0] is None else torch.cat(h)[chosen]
    all_lessons = sum(lessons, ())
    reception = Reception(symbols, error_var, llr, decoded, snr_db, rounds, all_lessons, channel)
    offsets = np.concatenate([each.offsets for each in readings])[chosen]
    return Reading(frames[chosen], reception, offsets)
