"""Finding out whether a transmitter leaves out its waveform's symbol phases, as simulators do.

Without them, a frame seems to have another carrier offset, and its pilots may look perfect. Only a
CRC can tell. So frames are read both ways until some have passed, and again when many fail.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from argand.phy.ofdm.demodulator import Demodulator, spin
from argand.phy.recovery import Reading
from argand.runtime.items import Frames
from argand.waveform import Waveform

_PROOF_FRAMES = 8  # that pass, to settle it; or that fail in a row, to unsettle it


class SymbolPhaseTrial:
    """For a waveform that has `symbol_phases`. Threads may share one."""

    def __init__(self, waveform: Waveform, device: torch.device) -> None:
        assert waveform.symbol_phases is not None
        self._spacing_hz = waveform.spacing_hz
        self._phases = torch.from_numpy(waveform.symbol_phases).to(device)
        self._layout = waveform.layout
        self._are_left_out = False
        self._passed_frames = self._failed_frames = 0

    @cached_property
    def _demodulator(self) -> Demodulator:
        """Only a stream that fails needs one."""
        return Demodulator(self._layout).to(self._phases.device)

    def read(
        self, item: Frames, read: Callable[[Frames, bool], Reading]
    ) -> tuple[Frames, bool, Reading]:
        """The frames as they seem to be sent, whether they lack the phases, and their reading.

        `read` takes the first two.
        """
        left_out = self._are_left_out
        frames = self._without_phases(item) if left_out else item
        reading = read(frames, left_out)
        passed = np.asarray(reading.reception.passed.any(1))
        in_a_row = int(np.r_[passed[::-1], True].argmax())
        self._failed_frames = in_a_row + self._failed_frames * (not passed.any())
        if self._failed_frames >= _PROOF_FRAMES:
            self._passed_frames = 0
        if self._passed_frames < _PROOF_FRAMES and _merit(reading) < 2 * reading.offsets.size:
            other = item if left_out else self._without_phases(item)
            second = read(other, not left_out)
            # Where the phases hardly matter, the two differ only by chance.
            if _merit(second) > 1.25 * _merit(reading):
                frames, left_out, reading = other, not left_out, second
                self._are_left_out, self._failed_frames = left_out, 0
        self._passed_frames += int(reading.reception.passed.any(1).sum())
        return frames, left_out, reading

    def _without_phases(self, item: Frames) -> Frames:
        """Put back the phases that were taken out, and let the pilots mend the offset afresh."""
        demodulator = self._demodulator
        times = demodulator.opens / demodulator.fft_size
        mended_hz = times.new_tensor([*(item.pilot_cfo_hz or [0.0] * len(item.grid))])
        factor = self._phases[item.number] * spin(mended_hz[:, None] / self._spacing_hz * times)
        grid = item.grid * factor[:, None, :, None]
        left, _ = demodulator.offsets(grid, 0.0)
        grid *= spin(-left[:, None] * times)[:, None, :, None]
        left_hz = left * self._spacing_hz
        cfo_hz = np.add([*item.cfo_hz], (left_hz - mended_hz).tolist()).tolist()
        return replace(item, grid=grid, cfo_hz=cfo_hz, pilot_cfo_hz=left_hz.tolist())


def _merit(reading: Reading) -> int:
    """A point for each payload that has passed, and another if that took no turbo iteration."""
    reception = reading.reception
    return int(reception.passed.sum(1) @ (1 + (reception.rounds.numpy() == 0)))
