"""Which frames of a workspace take which steps of the turbo loop, and when they stop.

Effort follows need. A block that passes its CRC is done, and a frame gets the costly detector only
if the cheap one stalls. One that is still stuck is examined for faults of its radios, and goes on
if it has any.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from argand.phy.backend import Effort
from argand.phy.hardware.radios import IdealRadios, Radios

Allow = Callable[[np.ndarray], np.ndarray]
"""Takes frames' promise, and says which of them there is time to take through another pass.

Promise, from 0 to 1, is how sure the decoder is of a frame's bits, divided by _GROWTH for each pass
after the first. Frames that will decode keep about that pace, and nearly always stay above 0.005.
"""
RETRY_PROMISE = 0.003
"""That of a failed frame which is to be read again from the start."""
_GROWTH = 3.0
_UNCODED_PROMISE = 0.01
_SURPRISE, _SETTLED = 0.5, 0.01  # changes in the noise covariance, relative to itself
_MISLED = 3.0  # such a change shows pilots that have misled, from which the loop is slow to recover
_STUCK = 0.04  # a full iteration that changes the decoder's doubt by less than this is the last
_SLOW = 0.1  # a cheap one that lowers it by less is followed by full ones
_COUPLED_DB = 2.0  # streams that cost each other more than this need the full detector at once
_ALIKE = 1.5  # a refit diverges on streams that send the same, as unscrambled padding does
_LAST_UNEXAMINED = 8  # iteration, so that a frame which creeps along has some left for a model
_UNCODED_REFITS = 12  # at most, for the same reason
_TROUBLED_ROUNDS = 2  # a frame that took so many may have faults that are worth remembering
_TEACHING_EVERY, _SURVEY_EVERY = 16, 64  # frames, with and without a known fault
_UNCODED_ERRORS = 1e-3  # the expected share of wrong bits at which a frame is worth examining


def allow_all(promise: np.ndarray) -> np.ndarray:
    """The `Allow` of a source that can wait."""
    return np.ones(len(promise), bool)


class Policy(NamedTuple):
    """Its two loops take a workspace's `Radios`, and count each frame's iterations in `rounds`.

    Attributes:
        most_rounds: for one frame.
        saves_effort: coded frames try cheaper detectors first.
        cancels: as `Backend.cancels`.
        packets_only, surveys: as a `Receiver` has them.
    """

    most_rounds: int
    allow: Allow
    saves_effort: bool
    cancels: bool
    packets_only: bool
    surveys: bool

    def iterate_coded(self, radios: IdealRadios, rounds: np.ndarray) -> None:
        """Until each frame decodes or is stuck."""
        work = radios.work
        frames, full = self._first_pass(radios)
        if self.most_rounds and len(frames):
            self._iterate(radios, frames, full, rounds)
        if self.surveys or rounds.any() or radios.is_modelled.any():
            passed = np.all([decoder.crc_ok.all(1) for decoder in work.decoders], 0)
            self._choose_teachers(radios, passed, is_troubled=rounds >= _TROUBLED_ROUNDS)

    def iterate_uncoded(self, radios: Radios, rounds: np.ndarray, elements: int) -> None:
        """One iteration is all that helps, unless it finds other noise than the pilots had."""
        work, frames = radios.work, np.arange(len(rounds))
        work.detect(frames, Effort.FULL)
        if not self.most_rounds:
            return
        frames = frames[_stream_likeness(work.llr[:, :, 0, :elements]) < _ALIKE]
        for number in range(min(self.most_rounds, _UNCODED_REFITS)):
            if not len(frames := self._allowed_uncoded(frames)):
                break
            before = work.noise_cov(frames)
            work.refit(frames, interference=np.ones(len(frames), bool))
            work.detect(frames, Effort.FULL)
            rounds[frames] += 1
            change = _relative_change(before, work.noise_cov(frames))
            frames = frames[change > (_SETTLED if number else _SURPRISE)]
        self._model_uncoded(radios, rounds, elements)
        self._choose_teachers(radios, rounds > 0, is_troubled=False)

    def _first_pass(self, radios: IdealRadios) -> tuple[np.ndarray, np.ndarray]:
        """Detect and decode under the pilots' fit.

        Returns the frames that may go on, and for every frame whether it needs the full detector.
        """
        work = radios.work
        frames, full = np.arange(work.frames), np.ones(work.frames, bool)
        cheap, remembers = self.saves_effort, radios.facts.lesson is not None
        work.detect(frames, Effort.LINEAR if cheap else Effort.FULL)
        frames = frames[~work.decode(frames, patient=full & (not cheap))]
        if not (cheap or remembers) or not len(frames):
            return frames, full
        if not len(frames := frames[self.allow(1 - work.feed_back(frames))]):
            return frames, full
        # A second look with a better detector costs far less than a refit, and often is enough.
        if remembers:
            radios.recall(frames)
        elif self.cancels:
            full[frames] = work.coupling_db(frames) > _COUPLED_DB
        patient = np.full(len(frames), remembers)
        return self._detect_and_decode(radios, frames, full[frames], patient), full

    def _iterate(
        self, radios: IdealRadios, frames: np.ndarray, full: np.ndarray, rounds: np.ndarray
    ) -> None:
        work, doubt = radios.work, np.full(len(rounds), np.inf)
        pilots_noise = work.noise_cov(np.arange(len(rounds)))
        for number in range(1, self.most_rounds + 1):
            left = work.feed_back(frames)
            progress = (doubt[frames] - left) / (left + 1e-9)
            doubt[frames] = left
            # A rise is movement too: it follows when an iteration has cured false confidence.
            hopeful = ~full[frames] | (abs(progress) > _STUCK) | radios.are_improving(frames)
            full[frames] |= (progress < _SLOW) | (number == self.most_rounds)
            suspect = ~radios.is_modelled[frames] & (~hopeful | (number == _LAST_UNEXAMINED))
            going = hopeful | suspect
            going[going] = self.allow((1 - left[going]) / _GROWTH**number)
            if len(stuck := frames[suspect := suspect & going]):
                is_misled = _relative_change(pilots_noise[stuck], work.noise_cov(stuck)) > _MISLED
                hopeful[suspect] |= is_misled & (number < _LAST_UNEXAMINED)
                going[suspect] = radios.examine(stuck) | hopeful[suspect]
            if not len(frames := frames[going]):
                return
            radios.refit(frames, interference=full[frames])
            rounds[frames] += 1
            full |= radios.is_modelled
            frames = self._detect_and_decode(radios, frames, full[frames], full[frames])
            if not len(frames):
                return

    def _model_uncoded(self, radios: Radios, rounds: np.ndarray, elements: int) -> None:
        """No CRC says which frames are stuck, so few are examined until one has shown a fault."""
        facts, errors = radios.facts, np.full(len(rounds), np.inf)
        is_due = facts.every(1 if facts.lesson else _SURVEY_EVERY, at_first=_TEACHING_EVERY)
        frames = np.flatnonzero(is_due & (rounds > 0))
        while len(frames := frames[rounds[frames] < self.most_rounds]):
            left = _expected_errors(radios.work.llr[frames][..., :elements])
            is_modelled = radios.is_modelled[frames]
            going = (left > _UNCODED_ERRORS) & (left < (1 - _STUCK) * errors[frames])
            going |= is_modelled & np.isinf(errors[frames])
            errors[frames[is_modelled]] = left[is_modelled]
            frames = self._allowed_uncoded(frames[going])
            if len(frames := frames[radios.examine(frames)]):
                radios.refit(frames, interference=np.ones(len(frames), bool))
                radios.detect(frames, Effort.FULL)
                rounds[frames] += 1

    def _allowed_uncoded(self, frames: np.ndarray) -> np.ndarray:
        return frames[self.allow(np.full(len(frames), _UNCODED_PROMISE))]

    def _choose_teachers(
        self, radios: IdealRadios, is_sure: np.ndarray, is_troubled: np.ndarray | bool
    ) -> None:
        """A few of the frames whose bits are sure, and more while nothing is known."""
        facts = radios.facts
        is_news = radios.is_modelled & facts.every(_TEACHING_EVERY if facts.lesson else 1)
        is_surveyed = facts.every(_SURVEY_EVERY) & (is_troubled | self.surveys)
        radios.teachers = np.flatnonzero(is_sure & (is_news | is_surveyed))

    def _detect_and_decode(
        self, radios: IdealRadios, frames: np.ndarray, full: np.ndarray, patient: np.ndarray
    ) -> np.ndarray:
        """Returns the frames that still have a failed block."""
        radios.detect(frames[~full], Effort.CANCELLING, only_failed=self.packets_only)
        radios.detect(frames[full], Effort.FULL, only_failed=self.packets_only)
        return frames[~radios.work.decode(frames, patient)]


def _expected_errors(llr: Tensor) -> np.ndarray:
    """The share of each frame's bits that its LLRs [frame, stream, bit, element] expect wrong."""
    sizes = np.minimum(abs(llr.flatten(1).numpy(force=True)), 30)
    return ((sizes > 0) / (1 + np.exp(sizes))).mean(1)


def _stream_likeness(llr: Tensor) -> np.ndarray:
    """How many streams' worth of LLRs [frame, stream, element] agree in sign, beyond chance."""
    signs = llr[..., :: 1 + llr.shape[2] // 512].sign().numpy(force=True)
    _, streams, count = signs.shape
    strongest = np.linalg.eigvalsh(np.nan_to_num(signs @ signs.mT))[:, -1] / count
    return strongest - 3 * (streams / count) ** 0.5


def _relative_change(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The Frobenius norm of the change in covariances [frame, rx, rx], once it is whitened."""
    change = np.linalg.solve(before.astype(complex), after - before)
    return np.sqrt(abs((change * change.mT).sum((1, 2))))
