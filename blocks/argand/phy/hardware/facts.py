"""What a stream knows of its frames that their grids do not show."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from argand.phy.hardware.fitting import Lesson
from argand.waveform import Waveform


class TakenOut(NamedTuple):
    """What a frame's radios saw, and its grid no longer has; as in `hardware.fitting.Frame`."""

    rotations: np.ndarray
    cfo: float


@dataclass(frozen=True)
class FrameFacts:
    """What a receiver may be told of a batch, beside its grids.

    Attributes:
        places: [frame]; where each stands in the three sequences.
        numbers: in the waveform's schedule. Without them, frames are taken to be its first.
        cfo_hz: what the demodulator took out.
        ordinals: counted through the stream. Without them, nothing is learnt for later frames.
        phases_left_out: the transmitter lacks the waveform's `symbol_phases`.
        lesson: what is remembered of earlier frames.
    """

    places: np.ndarray
    numbers: Sequence[int | None] | None = None
    cfo_hz: Sequence[float] | None = None
    ordinals: Sequence[int] | None = None
    phases_left_out: bool = False
    lesson: Lesson | None = None

    def take(self, frames: np.ndarray | slice) -> "FrameFacts":
        """Those of some frames."""
        return replace(self, places=self.places[frames])

    def taken_out(self, waveform: Waveform, window: Any, frame: int) -> TakenOut:
        """Of a frame whose symbols and bins `window` indexes among the waveform's."""
        place = self.places[frame]
        number = (self.numbers[place] if self.numbers else None) or 0
        rotations = waveform.rotations([number])[0]
        if self.phases_left_out and waveform.symbol_phases is not None:
            rotations = rotations * waveform.symbol_phases[number, :, None].conj()
        cfo = self.cfo_hz[place] / waveform.spacing_hz if self.cfo_hz else 0.0
        return TakenOut(rotations[window], cfo)

    def every(self, count: int, at_first: int = 0) -> np.ndarray:
        """[frame] bool: one in `count` of a stream, and its first few. With no stream, all."""
        if self.ordinals is None:
            return np.ones(len(self.places), bool)
        ordinals = np.asarray(self.ordinals)[self.places]
        return (ordinals % count == 0) | (ordinals < at_first)
