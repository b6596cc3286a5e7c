"""What training draws its batches from."""

from collections.abc import Callable, Mapping

import torch
from torch import Generator, Tensor

from argand.models.networks import Networks
from argand.phy.detection import LinearDetector, Observation
from argand.phy.estimation.beams import BeamRefiner
from argand.phy.estimation.fitting import ChannelFitter
from argand.phy.estimation.noise import mix_antennas, whitener
from argand.phy.hardware.transmitter import TransmitterShapes
from argand.waveform import Waveform
from argand_sim.examples import Examples, Picked
from argand_sim.training.arrays import correction, error_loss, fit_to_decisions
from argand_sim.training.losses import channel_loss, detector_loss, prediction_loss
from argand_sim.training.transmitters import (
    fit_loss,
    fitted_distortion,
    random_amplifiers_loss,
    soften,
)

Draw = Callable[[int, Generator, bool], Picked]
"""Picks so many frames at random: from those held out for validation, or from the rest."""

_BATCH_ELEMENTS = 2**15
DETECTOR_SYMBOLS = 2048


class Material:
    """A source of training batches.

    For each network that it can train, it has a method such as `detector_loss(rng, held_out)`. That
    returns a scalar loss on one batch, from the validation data if `held_out`. A batch depends on
    the generator alone, which makes resuming exact. The losses are called within `simulating_on`
    the networks' device.

    Attributes:
        about: what weights files and checkpoints should say of the data.
        limit: why it has no loss for another network.
    """

    about: Mapping[str, object] = {}
    limit = "an end-to-end network is trained alone, on a recipe, a data set or recordings"


class FrameMaterial(Material):
    """Frames of one waveform. The detector trains on the estimator's imperfect channels.

    Args:
        may_be_distorted: by their transmitters. The receiver takes that out, so the other networks
            must learn from frames without it.
    """

    def __init__(
        self,
        networks: Networks,
        device: torch.device,
        waveform: Waveform,
        draw: Draw,
        about: Mapping[str, object],
        may_be_distorted: bool,
    ) -> None:
        self.may_be_distorted = may_be_distorted
        self.networks = networks
        self.device = device
        self.draw = draw
        self.about = about
        self.waveform, layout = waveform, waveform.layout
        self.fitter = ChannelFitter(waveform.format, networks.estimator_for(layout)).to(device)
        self.shapes = TransmitterShapes(layout.subcarriers, layout.used_bins, networks.amplifier)
        self.shapes.to(device)
        self.refiner = BeamRefiner(layout, networks.beams).to(device)
        self.frames = min(16, max(2, _BATCH_ELEMENTS // waveform.layout.data_elements))

    def estimator_loss(self, rng: Generator, held_out: bool) -> Tensor:
        y, x, h, noise_power = self._examples(self.frames, rng, held_out)
        if h is None or noise_power is None:
            return prediction_loss(self.fitter(y), x, self.fitter.data_index)
        return channel_loss(self.fitter.estimator(y), h, noise_power)

    def detector_loss(self, rng: Generator, held_out: bool) -> Tensor:
        examples = self._examples(self.frames, rng, held_out)
        with torch.no_grad():
            y, h, noise_var, constellations, _ = self.fitter.observe(self.fitter(examples.y))
        count = DETECTOR_SYMBOLS // (len(y) * len(constellations))
        some = torch.randperm(y.shape[-1], generator=rng)[:count]
        seen = Observation(y[..., some], h[..., some], noise_var[..., some], constellations)
        x = self.fitter.data(examples.x)[..., some]
        return detector_loss(self.networks.detector, seen, x, rng)

    def amplifier_loss(self, rng: Generator, held_out: bool) -> Tensor:
        """On what a frame's residual shows of its transmitters.

        Random amplifiers join in, or one site's would be all that the network still knew.
        """
        examples, numbers = self.draw(1, rng, held_out)
        y, x, *_ = examples.to(self.device)
        rotations = self._rotations(numbers)
        _, (added,), (weight,) = self._seen_distortion(y, x, rotations)
        x, x_var = self._softened(x, rng)
        loss = fit_loss(self.shapes, (x * rotations)[0], x_var[0], added, added, weight)
        return loss + random_amplifiers_loss(self.networks.amplifier, rng)

    def beams_loss(self, rng: Generator, held_out: bool) -> Tensor:
        """On the data of the odd symbols, which the fit has not been told."""
        y, x, *_ = self._examples(1, rng, held_out)
        hidden = self.fitter.is_data.clone()
        hidden[::2] = 0
        prior, prior_var = (part * (1 - hidden) for part in self._softened(x, rng))
        told = y * (1 - hidden)
        fit, (soft,), (soft_var,) = fit_to_decisions(self.fitter.estimator, told, prior, prior_var)
        added = correction(self.refiner, told[0], fit.h[0], soft, soft_var, fit.noise_cov[0])
        h = fit.h[0] + added
        error = (y - (h * x[0]).sum(1)) * hidden / hidden.mean().clamp(min=1e-9).sqrt()
        return error_loss(mix_antennas(whitener(fit.noise_cov), error).transpose(0, 1))

    def _examples(self, count: int, rng: Generator, held_out: bool) -> Examples:
        """As linear transmitters would have sent them."""
        examples, numbers = self.draw(count, rng, held_out)
        y, x, *_ = examples = examples.to(self.device)
        if not self.may_be_distorted:
            return examples
        rotations = self._rotations(numbers)
        h, *seen = self._seen_distortion(y, x, rotations)
        by_stream = (each.flatten(0, 1) for each in (x * rotations, *seen))
        added = fitted_distortion(self.shapes, *by_stream).view_as(x) * rotations.conj()
        return examples._replace(y=y - (h * added[:, None]).sum(2))

    @torch.no_grad()
    def _seen_distortion(self, y: Tensor, x: Tensor, rotations: Tensor) -> tuple[Tensor, ...]:
        """The channel, what the transmitters seem to have added to x, and its inverse variance."""
        fit, *_ = fit_to_decisions(self.fitter.estimator, y, x, 0 * x.real)
        whiten, residual = whitener(fit.noise_cov), y - (fit.h * x[:, None]).sum(2)
        h, residual = (mix_antennas(whiten, each) for each in (fit.h, residual))
        ones = torch.ones_like(residual[:, 0].real).flatten(1)
        seen = Observation(residual.flatten(2), h.flatten(3), ones, self.fitter.constellations)
        added, error_var, _ = LinearDetector()(seen)
        return fit.h, added.view_as(x) * rotations, 1 / error_var.view_as(x)

    def _rotations(self, numbers: list[int]) -> Tensor:
        """[frame, 1, symbol, bin]: the schedule's factors, which the amplifiers saw."""
        return torch.as_tensor(self.waveform.rotations(numbers), device=self.device)[:, None]

    def _softened(self, x: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
        """Soft decisions on the data of x, and their variance."""
        x_var = (0.3 * torch.rand((), generator=rng) ** 3 * self.fitter.is_data).expand(x.shape)
        return soften(x, x_var, rng), x_var
