"""`HardwareFit` with each part as a kernel, and NumPy arrays in its `Step`."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from argand.kernels.cpu import fft
from argand.kernels.cpu.hardware import decisions, echoes, grids, noise, receiver, transmitter
from argand.kernels.tracing import SHORTEST_ROW
from argand.phy.detection import Observation
from argand.phy.estimation.beams import chance_power
from argand.phy.hardware.fitting import (
    Fault,
    Frame,
    HardwareFit,
    HardwareModel,
    HardwareNetworks,
    Lesson,
    Step,
)
from argand.phy.hardware.noise import NoiseSums
from argand.phy.hardware.operations import Operations
from argand.waveform import FrameLayout


def _array(values: Tensor) -> np.ndarray:
    return values.contiguous().numpy()


class CompiledModel(HardwareModel):
    """It copies the amplifier network's weights."""

    def __init__(self, layout: FrameLayout, networks: HardwareNetworks) -> None:
        super().__init__(layout, networks, Operations())
        self.transmitter_tables = transmitter.transmitter_tables(self.transmitter)
        self.receiver_tables = receiver.receiver_tables(self)
        self.echo_tables = echoes.echo_tables(self.beams)
        self.is_data = np.ascontiguousarray(layout.data[:, layout.band], np.float32)
        self.counts, self.places = self.is_data.sum(0), np.flatnonzero(self.is_data)
        # Only an interferer calls this kernel from Python, so a warm-up would not load it.
        ones = np.ones((1, 1, 1, len(self.counts)), np.complex64)
        noise.whiten_bins(ones, ones[0], self.counts)

    @staticmethod
    def takes(layout: FrameLayout) -> bool:
        """Whether the kernels have its FFT, and its rows are long enough."""
        narrowest = min(len(layout.subcarriers), layout.data_elements)
        return fft.fits(layout.fft_size) and narrowest >= SHORTEST_ROW

    def fit(self, frame: Frame, lesson: Lesson) -> HardwareFit:
        return _CompiledFit(self, frame, lesson)


class _CompiledFit(HardwareFit):
    _model: CompiledModel

    def observe(self, prior: Tensor) -> Observation:
        parts = map(_array, (self.cleaned, self._h, self._channel_var, self._whiten))
        y, h, noise_var = map(torch.from_numpy, decisions.observe(*parts, self._model.places))
        return Observation(y, h, noise_var, self._fitter.constellations, prior)

    @cached_property
    def _back(self) -> np.ndarray:
        return receiver.demodulating_factors(float(self._cfo), self._model.receiver_tables)

    def _whitener(self, noise_cov: Tensor) -> Tensor:
        return torch.from_numpy(noise.whitener_of(_array(noise_cov)))

    def _decide(self, llr: Tensor, error_var: Tensor) -> Step:
        bits = np.array([each.bits for each in self._fitter.constellations])
        parts = map(_array, (self._y, self._h, self._whiten, llr, error_var))
        known, rotations = _array(self._fitter.known), self._rotations.numpy()
        return decisions.decide(*parts, bits, known, self._model.places, rotations)

    def _transmit(self, now: Step, is_fitted_to_pilots: bool) -> Any:
        fitted = _array(self._fitter.known * self._rotations) if is_fitted_to_pilots else now.x
        tables = self._model.transmitter_tables
        return transmitter.transmit(now, self._transmitter.mean, fitted, tables)

    def _fit_transmitter(self, now: Step, shapes: Any) -> None:
        fitted = transmitter.fit_transmitter(now, shapes, self._transmitter.mean, self._prior)
        self._transmitter, self.nats[Fault.TRANSMITTER] = fitted

    def _fit_receiver(self, now: Step) -> None:
        tables, phase = self._model.receiver_tables, self._phase.numpy()
        signal = receiver.arriving(now, self._y.numpy(), self._back, tables)
        turned = 0
        if Fault.PHASE_NOISE in self.faults and phase.any():
            turned = receiver.turn(now, signal, phase, tables)
        if Fault.CONVERTER in self.faults:
            start = self._level.numpy(), self._converter.mean, self._vague_converter
            fitted = receiver.fit_converter(now, signal, *start, tables)
            self._converter, self.nats[Fault.CONVERTER] = fitted
        if Fault.PHASE_NOISE in self.faults:
            self.nats[Fault.PHASE_NOISE] = receiver.fit_phase(now, signal, phase, tables)
            np.add(now.residual, turned, out=now.residual)
            receiver.turn(now, signal, phase, tables)

    def _clean(self, now: Step) -> Tensor:
        return torch.from_numpy(decisions.clean(now, self._rotations.numpy()))

    def _look_for_echoes(self, now: Step, whiten: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fitted, left, energy = echoes.least_squares_step(now, whiten.numpy())
        chance, tables = chance_power(len(whiten)), self._model.echo_tables
        self.nats[Fault.ECHOES] = echoes.missed_nats(left, energy, chance, tables)
        return torch.from_numpy(fitted), torch.from_numpy(left), torch.from_numpy(energy)

    def _add_echoes(self, now: Step, added: Tensor) -> Step:
        residual = grids.subtract(now.residual, added.numpy(), now.sent)
        return now._replace(h=_array(self._h), residual=residual)

    def _fit_noise(self, now: Step, is_distorted: bool) -> tuple[Tensor, float]:
        sums = noise.noise_sums(now, self._model.is_data, self._model.counts, self._level.numpy())
        hump = None
        if Fault.INTERFERER in self.faults:
            if noise.may_have_hump(sums):
                hump = NoiseSums._make(map(torch.from_numpy, sums)).around_hump()
            self.nats[Fault.INTERFERER] = 0 if hump is None else math.inf
        if hump is not None:
            whiten = noise.whiten_bins(_array(hump)[None], sums.scatter, sums.counts)[0][0]
        elif is_distorted:
            whiten = noise.through_channel(sums)
        else:
            whiten = sums.whiten[..., None].repeat(len(sums.counts), 2)
        return torch.from_numpy(whiten), noise.mean_log_gain(whiten)
