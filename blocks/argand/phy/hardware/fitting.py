"""Fitting one frame's radios, a step in each turbo iteration.

    y = converter(exp(j phase) H transmitter(x) + noise(f))

A step takes the channel and the soft bits as the loop has them. It improves each part of the model
in turn on the residual, and gives the detector y without what they add, whitened on each bin.
"""

import math
from enum import Enum, Flag, auto
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from argand.phy.detection import Observation
from argand.phy.estimation.beams import BeamRefiner, LinkProfile, SampleCovariance
from argand.phy.estimation.fitting import ChannelFitter, KnownChannel
from argand.phy.estimation.noise import noise_covariance, whitener
from argand.phy.hardware import converter, transmitter
from argand.phy.hardware.amplifier import AmplifierPolynomial
from argand.phy.hardware.converter import Windows, WindowTables
from argand.phy.hardware.noise import NoiseSums
from argand.phy.hardware.operations import Operations
from argand.phy.hardware.oscillator import POINTS, Oscillator
from argand.phy.hardware.regression import Belief, less_gain, newton_step, unabsorbed, weighed_sum
from argand.phy.hardware.transmitter import TransmitterShapes, less_tilt
from argand.waveform import FrameLayout

_LEAST_NOISE_FALL, _LEAST_GROWTH = 0.02, 1.3  # in a step that counts as progress


class Fault(Flag):
    """The parts of the model."""

    NONE = 0
    ECHOES = auto()
    TRANSMITTER = auto()
    CONVERTER = auto()
    PHASE_NOISE = auto()
    INTERFERER = auto()


class Purpose(Enum):
    """What a step is for."""

    EXAMINE = "only to see which faults there are"
    RECALL = "to detect under a channel that is fitted to the pilots alone"
    ITERATE = "to detect after a refit"


class HardwareNetworks(NamedTuple):
    """The models of `argand.phy.hardware.amplifier` and `argand.phy.estimation.beams`."""

    amplifier: nn.Module
    beams: nn.Module


CLASSICAL = HardwareNetworks(AmplifierPolynomial(), SampleCovariance())


class Lesson(NamedTuple):
    """What some frames have shown of a link and its radios. A part is None if it is no fault.

    It is kept on the host, so it outlasts a GPU that hands over.
    """

    faults: Fault
    transmitter: Belief | None = None
    profile: LinkProfile | None = None


class Frame(NamedTuple):
    """One frame, and what was taken out of it that its radios saw. The model puts that back.

    Attributes:
        y: [rx, symbol, bin], as it was demodulated.
        rotations: [symbol, bin]; the factors of the waveform's schedule.
        cfo: the carrier offset, in subcarriers.
    """

    fitter: ChannelFitter
    y: Tensor
    rotations: Tensor
    cfo: float


class HardwareModel(nn.Module):
    """The tables for one layout, and the form in which the `operations` are run."""

    def __init__(
        self, layout: FrameLayout, networks: HardwareNetworks, operations: Operations
    ) -> None:
        super().__init__()
        self.fft_size, self.operations = layout.fft_size, operations
        self.amplifier = networks.amplifier
        in_use = operations.amplifier(networks.amplifier)
        self.transmitter = TransmitterShapes(layout.subcarriers, layout.used_bins, in_use)
        self.beams = BeamRefiner(layout, networks.beams)
        self.windows = WindowTables(layout)
        self.oscillator = Oscillator(layout.symbols, layout.fft_size)

    def fit(self, frame: Frame, lesson: Lesson) -> "HardwareFit":
        """Start on a frame. The lesson's faults are those that are fitted."""
        return HardwareFit(self, frame, lesson)


class Step(NamedTuple):
    """What the parts of one step share, in the shapes of `Operations`. C is the noise's covariance.

    The parts change the last two in place.

    Attributes:
        precision: C^-1.
        weighted_h, gain: C^-1 h, and h^H C^-1 h for each stream.
        x, x_var: pilots and soft decisions, and their variance.
        visible_var: the part of that variance which shows in y; see `ChannelFitter.refit`.
        sent: x, with what its transmitters add.
        residual: y less all that is modelled.
    """

    h: Any
    precision: Any
    weighted_h: Any
    gain: Any
    x: Any
    x_var: Any
    visible_var: Any
    sent: Any
    residual: Any


class HardwareFit:
    """One frame's model, from step to step. A compiled twin replaces its parts.

    Attributes:
        nats: what each part explained in the last step.
        is_improving: whether that step has lowered the noise, or explained more, than any before.
        cleaned: y less what the radios add.
    """

    def __init__(self, model: HardwareModel, frame: Frame, lesson: Lesson) -> None:
        self._model, self._ops = model, model.operations
        self._fitter, y, self._rotations, self._cfo = frame
        self._y, self.cleaned = (y * self._rotations).contiguous(), y
        self._level = torch.view_as_real(y).square().sum((1, 2, 3)) / y[0].numel()
        self.faults = lesson.faults
        self.nats: dict[Fault, float] = {}
        self.is_improving, self._best_log_gain, self._most_nats = True, -math.inf, 0.0
        self._vague_transmitter = Belief.vague(len(self._fitter.known), transmitter.TERMS)
        self._prior = self._transmitter = lesson.transmitter or self._vague_transmitter
        self._converter = self._vague_converter = Belief.vague(len(y), converter.TERMS)
        self._profile = lesson.profile and lesson.profile.to(y.device)
        self._phase = self._level.new_zeros(y.shape[1], POINTS)
        self._whiten = y.new_empty(0)

    def step(self, channel: KnownChannel, llr: Tensor, error_var: Tensor, purpose: Purpose) -> None:
        """Improve the model.

        Args:
            channel: of a batch of one frame.
            llr: [stream, bit, element]; all that is known of the bits.
            error_var: [stream, element]; the detector's last.
        """
        assert channel.noise_cov is not None and channel.error_var is not None
        faults, noise_cov = self.faults, channel.noise_cov[0]
        self._h, self._channel_var = channel.h[0], channel.error_var[0]
        if not len(self._whiten):
            self._whiten = self._on_all_bins(self._whitener(noise_cov))
        now = self._decide(llr, error_var)
        if Fault.TRANSMITTER in faults:
            shapes = self._transmit(now, is_fitted_to_pilots=purpose is Purpose.RECALL)
        if faults & (Fault.CONVERTER | Fault.PHASE_NOISE):
            self._fit_receiver(now)
        if Fault.TRANSMITTER in faults:
            self._fit_transmitter(now, shapes)
        self.cleaned = self._clean(now)
        if Fault.ECHOES in faults:
            whiten = self._whitener(noise_cov)
            steps = self._look_for_echoes(now, whiten)
            if purpose is not Purpose.EXAMINE:
                now = self._add_echoes(now, self._beams(steps, whiten))
        is_distorted = Fault.TRANSMITTER in faults and purpose is not Purpose.EXAMINE
        self._whiten, log_gain = self._fit_noise(now, is_distorted)
        self._note_progress(log_gain)

    def observe(self, prior: Tensor) -> Observation:
        """The data elements as the last step has left them, as a batch of one frame."""
        data = self._fitter.data
        y, h = (data(self._ops.mix(self._whiten, grid)) for grid in (self.cleaned, self._h))
        noise_var = data(1 + self._channel_var.sum(0))
        return Observation(y[None], h[None], noise_var[None], self._fitter.constellations, prior)

    def forget(self, faults: Fault) -> None:
        """Fit these from now on, and owe nothing to earlier frames but a starting point."""
        self.faults, self._prior, self._profile = faults, self._vague_transmitter, None

    def lesson(self) -> Lesson:
        """What the last step has shown."""
        belief = profile = None
        if Fault.TRANSMITTER in self.faults:
            belief = self._transmitter
        if Fault.ECHOES in self.faults:
            profile = self._model.beams.profile(self._h.mean(2).transpose(0, 1)).to("cpu")
        return Lesson(self.faults, belief, profile)

    @cached_property
    def _windows(self) -> Windows:
        return Windows(self._model.windows, self._cfo)

    def _note_progress(self, log_gain: float) -> None:
        """Decisions give a fault up slowly, so its fit can grow for a while with no less noise."""
        nats = sum(self.nats[fault] for fault in self.faults & ~Fault.INTERFERER)
        is_quieter = 2 * (log_gain - self._best_log_gain) > _LEAST_NOISE_FALL
        self.is_improving = is_quieter or nats > _LEAST_GROWTH * self._most_nats
        self._best_log_gain = max(log_gain, self._best_log_gain)
        self._most_nats = max(nats, self._most_nats)

    def _whitener(self, noise_cov: Tensor) -> Tensor:
        return whitener(noise_cov)

    def _on_all_bins(self, matrix: Tensor) -> Tensor:
        return matrix[..., None].expand(-1, -1, self._y.shape[-1]).contiguous()

    def _decide(self, llr: Tensor, error_var: Tensor) -> Step:
        """As if the radios were perfect."""
        ops, fitter, h = self._ops, self._fitter, self._h
        precision, weighted_h, gain = ops.weigh(self._whiten, h)
        coupling = fitter.data(gain) * error_var
        mean, variances = ops.soft_symbols(llr, coupling, fitter.constellations)
        x = fitter.fill(fitter.known, mean[None])[0] * self._rotations
        x_var, visible_var = fitter.fill(None, variances)
        residual = ops.subtract(self._y, h, x)
        return Step(h, precision, weighted_h, gain, x, x_var, visible_var, x.clone(), residual)

    def _transmit(self, now: Step, is_fitted_to_pilots: bool) -> Any:
        """Add what the transmitters are known to add. Returns their shapes."""
        fitted = self._fitter.known * self._rotations if is_fitted_to_pilots else now.x
        shapes = self._model.transmitter(now.x, now.x_var, self._transmitter.mean, fitted)
        shapes = less_tilt(shapes, now.x, self._transmitter.mean, fitted)
        self._send(now, weighed_sum(shapes, self._transmitter.mean))
        return shapes

    def _send(self, now: Step, added: Tensor) -> None:
        now.sent.add_(added)
        now.residual.copy_(self._ops.subtract(now.residual, now.h, added))

    def _fit_transmitter(self, now: Step, shapes: Any) -> None:
        ops, old = self._ops, self._transmitter.mean
        equations = ops.normal_equations(shapes, ops.match(now.weighted_h, now.residual), now.gain)
        share = unabsorbed(now.gain.sum((1, 2)), (now.gain.square() * now.visible_var).sum((1, 2)))
        self._transmitter = new = newton_step(equations, share, old, self._prior)
        self.nats[Fault.TRANSMITTER] = new.nats_over_zero()
        self._send(now, weighed_sum(shapes, new.mean - old))

    def _fit_receiver(self, now: Step) -> None:
        """The converter and the oscillator act on the same samples."""
        ops, windows, oscillator = self._ops, self._windows, self._model.oscillator
        signal = self._y - now.residual
        samples = windows.samples(signal)
        # What a unit value on each antenna weighs, and how much of that the decisions take up.
        gain = now.precision.diagonal().real.T[:, None].expand(signal.shape)
        absorbed = ops.spread(now.weighted_h, now.visible_var)
        if Fault.PHASE_NOISE in self.faults:
            turned = windows.grid(oscillator.added(samples, self._phase))
            now.residual.sub_(turned)
        if Fault.CONVERTER in self.faults:
            share = unabsorbed(gain.sum((1, 2)), absorbed.sum((1, 2)))
            self._fit_converter(now, signal, samples, gain, share)
        if Fault.PHASE_NOISE in self.faults:
            share = unabsorbed(gain.sum((0, 2)), absorbed.sum((0, 2)))
            information = (signal.conj() * ops.mix(now.precision, signal)).real.sum((0, 2)) * share
            matched = windows.samples(ops.mix(now.precision, now.residual))
            self._phase = phase = oscillator.fit(samples, matched, information, self._phase)
            self.nats[Fault.PHASE_NOISE] = float(information @ phase.square().mean(1))
            now.residual.add_(turned - windows.grid(oscillator.added(samples, phase)))

    def _fit_converter(
        self, now: Step, signal: Tensor, samples: Tensor, gain: Tensor, share: Tensor
    ) -> None:
        ops, size, old = self._ops, self._model.fft_size, self._converter.mean
        doubt = ops.spread(now.h, now.visible_var).sum(-1) / size + 0.5 / gain[:, :1].mean(-1)
        in_time = ops.converter_shapes(samples, self._level * (signal.shape[-1] / size), doubt)
        shapes = less_gain(self._windows.grid(in_time), signal, signal)
        matched = ops.mix(now.precision, now.residual - weighed_sum(shapes, old))
        equations = ops.normal_equations(shapes, matched, gain)
        self._converter = new = newton_step(equations, share, old, self._vague_converter)
        self.nats[Fault.CONVERTER] = new.nats_over_zero()
        now.residual.sub_(weighed_sum(shapes, new.mean))

    def _clean(self, now: Step) -> Tensor:
        return self._ops.subtract(now.residual, now.h, -now.x) * self._rotations.conj()

    def _look_for_echoes(self, now: Step, whiten: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns `least_squares_step`, whitened."""
        h, left, energy = self._ops.least_squares_step(
            now.h, now.residual, now.sent, now.visible_var
        )
        self.nats[Fault.ECHOES] = float(self._model.beams.missed_nats(whiten @ left, energy))
        return whiten @ h, whiten @ left, energy

    def _beams(self, steps: tuple[Tensor, Tensor, Tensor], whiten: Tensor) -> Tensor:
        """Correct the channel. Returns what that has added to it."""
        added = self._model.beams(*steps, torch.linalg.inv_ex(whiten).inverse, self._profile)
        added = added.transpose(0, 1)[:, :, None].expand_as(self._h).contiguous()
        self._h = self._h + added
        return added

    def _add_echoes(self, now: Step, added: Tensor) -> Step:
        return now._replace(h=self._h, residual=self._ops.subtract(now.residual, added, now.sent))

    def _fit_noise(self, now: Step, is_distorted: bool) -> tuple[Tensor, float]:
        """Each bin's whitener, and the mean log of its diagonal, which rises as the noise falls."""
        ops, is_data = self._ops, self._fitter.is_data
        scatter, signal = ops.scatter(now.residual, now.h, now.visible_var, is_data)
        mean = noise_covariance(scatter.sum(-1), len(self._fitter.data_index), self._level)
        sums = NoiseSums(scatter, signal, is_data.sum(0), mean, whitener(mean))
        covariance = None
        if Fault.INTERFERER in self.faults:
            covariance = sums.around_hump()
            self.nats[Fault.INTERFERER] = 0 if covariance is None else math.inf
        if covariance is None and is_distorted:
            covariance = sums.through_channel(ops)
        whiten = self._on_all_bins(sums.whiten)
        if covariance is not None:
            whiten = ops.whiten(covariance[None], scatter, sums.counts)[0][0]
        return whiten, float(whiten.diagonal().real.log().mean())
