"""The turbo loop's steps for frames that have a model of their radios.

The backend's own steps go on fitting the channel and decoding. For a frame that has a model, each
refit is followed by a `HardwareFit` step, whose output the detector then takes. Other frames pay
nothing. Frames are modelled one at a time, so that a result never depends on the rest of a batch.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from argand.phy.backend import Backend, Effort, Steps, Workspace
from argand.phy.detection import Detection
from argand.phy.hardware.facts import FrameFacts, TakenOut
from argand.phy.hardware.fitting import Fault, Frame, HardwareFit, Lesson, Purpose
from argand.waveform import FrameFormat

SHARPNESS = 2.0
"""Of the detector's LLRs, as `DECISION_SHARPNESS` is for a plain refit.

Cautious decisions would go on counting distortion as noise. Gains are flat from 1.6 to 3.
"""
# A fault's power over the noise's: to be fitted, to be worth more iterations, and to be remembered.
# Decisions in doubt hide most of it, and certain ones none.
_NOTICEABLE, _PROMISING, _MEMORABLE = 0.002, 0.01, 0.1
_PEAKS = 1e-13, 1e16  # of the grids that can be modelled
_CHANCE_NATS = 12  # for each stream or antenna
_CERTAIN = 100  # times the priors of a block that has passed


class IdealRadios:
    """What the loop asks of `Radios`, for frames that never get a model.

    Attributes:
        is_modelled: [frame] bool.
        teachers: the frames to `learn` from, whose bits are as sure as they will be.
    """

    def __init__(self, work: Steps, facts: FrameFacts) -> None:
        self.work, self.facts = work, facts
        self.is_modelled = np.zeros(work.frames, bool)
        self.teachers = np.zeros(0, np.intp)

    def recall(self, frames: np.ndarray) -> None:
        """Nothing is remembered."""

    def examine(self, frames: np.ndarray) -> np.ndarray:
        """Returns which of them have a model."""
        return self.is_modelled[frames]

    def are_improving(self, frames: np.ndarray) -> np.ndarray:
        """Which of them have a model that is still getting better."""
        return self.is_modelled[frames]

    def refit(self, frames: np.ndarray, interference: np.ndarray) -> None:
        """As `Steps.refit`."""
        self.work.refit(frames, interference)

    def detect(self, frames: np.ndarray, effort: Effort, only_failed: bool = False) -> None:
        """As `Steps.detect`."""
        self.work.detect(frames, effort, only_failed)


class Radios(IdealRadios):
    """The models of a workspace's frames. Its `refit` and `detect` stand in for the workspace's.

    Args:
        y, out: its grids, and its outputs.
        taken_out: gives a frame's `TakenOut`. Without it, no frame gets a model. Nor does one
            whose symbols differ in their constellation.
    """

    work: Workspace

    def __init__(
        self,
        work: Workspace,
        backend: Backend,
        frame_format: FrameFormat,
        taken_out: Callable[[int], TakenOut] | None,
        y: Tensor,
        out: Detection,
        facts: FrameFacts,
    ) -> None:
        super().__init__(work, facts)
        self._backend, self._taken_out = backend, taken_out if backend.models_radios else None
        self._format, self._y, self._out = frame_format, y, out
        self._fits: dict[int, HardwareFit] = {}

    def recall(self, frames: np.ndarray) -> None:
        """Give frames the remembered model, and a first step under their fit to the pilots."""
        assert self.facts.lesson
        for frame in self._in_range(frames):
            self._start(frame, self.facts.lesson)
            self._step(frame, Purpose.RECALL)
            self.is_modelled[frame] = True

    def examine(self, frames: np.ndarray) -> np.ndarray:
        """Try every part of the model on frames that have none. Returns which of them keep one."""
        for frame in self._in_range(frames[~self.is_modelled[frames]]):
            # Distortion lies far below the signal, so it is not what has buried one in noise.
            is_buried = (1 / self._of(frame, self._out.error_var)).mean() < 1
            ruled_out = Fault.TRANSMITTER if is_buried else Fault.NONE
            fit = self._start(frame, Lesson(self._possible & ~ruled_out))
            self._step(frame, Purpose.EXAMINE)
            self.is_modelled[frame] = bool(self._faults_over(fit, _PROMISING))
            fit.faults = self._faults_over(fit, _NOTICEABLE)
        return self.is_modelled[frames]

    def are_improving(self, frames: np.ndarray) -> np.ndarray:
        fits = (self.is_modelled[n] and self._fits[n] for n in frames.tolist())
        return np.array([bool(fit) and fit.is_improving for fit in fits], bool)

    def learn(self) -> dict[int, Lesson]:
        """The teachers' lessons, by their ordinals. It changes their fits, so it comes last."""
        frames, lessons = self.teachers, {}
        if self.facts.ordinals is None or not len(frames):
            return {}
        self.work.feed_back(frames)
        self._refit_channel(frames, np.zeros(len(frames), bool))
        for frame in self._in_range(frames):
            if not self.is_modelled[frame]:
                self._start(frame, Lesson(Fault.NONE))
            fit = self._fits[frame]
            purpose = Purpose.ITERATE if Fault.ECHOES in fit.faults else Purpose.EXAMINE
            fit.forget(self._possible)
            self._step(frame, purpose, prior_weight=_CERTAIN)
            fit.faults = self._faults_over(fit, _MEMORABLE)
            lessons[self.facts.ordinals[self.facts.places[frame]]] = fit.lesson()
        return lessons

    def refit(self, frames: np.ndarray, interference: np.ndarray) -> None:
        """As `Workspace.refit`, and then a step of each model."""
        self._refit_channel(frames, interference)
        for frame in frames[self.is_modelled[frames]].tolist():
            self._step(frame)

    def detect(self, frames: np.ndarray, effort: Effort, only_failed: bool = False) -> None:
        """As `Workspace.detect`. Frames that have a model take the full detector."""
        self.work.detect(frames[~self.is_modelled[frames]], effort, only_failed)
        for frame in frames[self.is_modelled[frames]].tolist():
            seen = self._fits[frame].observe(self._of(frame, self.work.prior))
            for whole, part in zip(self._out, self._backend.detect(seen), strict=True):
                self._of(frame, whole).copy_(part)

    def warm_up(self) -> None:
        """Take the first frame through every part of a model."""
        if self._format.symbol_constellations:
            return
        frames = np.arange(1)
        self._start(0, Lesson(~Fault.NONE))
        self.is_modelled[0] = True
        self._step(0, Purpose.RECALL)
        self._fits[0].faults = ~Fault.INTERFERER
        self.refit(frames, np.zeros(1, bool))
        self.detect(frames, Effort.FULL)

    @property
    def _possible(self) -> Fault:
        """A spare antenna nulls an interferer well enough, and the backend does that."""
        has_spare = self._y.shape[1] > self._format.layout.streams
        return ~Fault.INTERFERER if has_spare else ~Fault.NONE

    def _in_range(self, frames: np.ndarray) -> list[int]:
        """Those that are not silent, nor so faint or loud that their powers leave float32."""
        if not self._taken_out or self._format.symbol_constellations:
            return []
        low, high = _PEAKS
        peaks = {n: torch.view_as_real(self._grid(n)).abs().max() for n in frames.tolist()}
        return [frame for frame, peak in peaks.items() if low < peak < high]

    def _grid(self, frame: int) -> Tensor:
        return self._y[frame].resolve_conj().to(torch.cfloat)

    def _faults_over(self, fit: HardwareFit, share: float) -> Fault:
        antennas, values = self._y.shape[1], self._y.shape[1] * self._format.layout.data_elements
        least_nats = share * values + _CHANCE_NATS * antennas
        found = Fault.NONE
        for fault, nats in fit.nats.items():
            found |= fault if nats > least_nats else Fault.NONE
        return found

    def _of(self, frame: int, values: Tensor) -> Tensor:
        """One frame's, as a batch of one and without any padding."""
        return values[frame : frame + 1, ..., : self._format.layout.data_elements]

    def _start(self, frame: int, lesson: Lesson) -> HardwareFit:
        assert self._taken_out
        rotations, cfo = self._taken_out(frame)
        factors = torch.from_numpy(np.ascontiguousarray(rotations)).to(self._y.device)
        seen = Frame(self._backend.fitter(self._format), self._grid(frame), factors, cfo)
        self._fits[frame] = self._backend.hardware(self._format.layout).fit(seen, lesson)
        return self._fits[frame]

    def _refit_channel(self, frames: np.ndarray, interference: np.ndarray) -> None:
        is_modelled = self.is_modelled[frames]
        if len(modelled := frames[is_modelled]):
            cleaned = torch.stack([self._fits[frame].cleaned for frame in modelled.tolist()])
            self.work.replace_grids(modelled, cleaned.nan_to_num(0, 0, 0))
        self.work.refit(frames, interference & ~is_modelled)

    def _step(
        self, frame: int, purpose: Purpose = Purpose.ITERATE, prior_weight: float = 1
    ) -> None:
        channel = self.work.channel(frame)
        own, prior = (self._of(frame, each) for each in (self.work.llr, self.work.prior))
        llr = SHARPNESS * own + prior_weight * prior
        error_var = self._of(frame, self._out.error_var)
        self._fits[frame].step(channel, llr[0], error_var[0], purpose)
