"""Channel estimation by kernel regression, with the kernel predicted by a complex network."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from argand.field import posterior
from argand.nn import ComplexConv1d, ModReLU, power
from argand.phy.estimation.basis import TIME_ORDERS
from argand.phy.estimation.design import pilot_design
from argand.phy.estimation.noise import whitener
from argand.phy.estimation.regression import PilotRegression
from argand.phy.tables import Tables
from argand.waveform import FrameLayout


class ChannelEstimate(NamedTuple):
    """What an estimator makes of grids y [frame, rx, symbol, bin].

    Attributes:
        h: [frame, rx, stream, symbol, bin] complex.
        error_var: [frame, stream, symbol, bin]; the error of a stream's channel vector has
            covariance error_var * noise_cov.
        noise_cov: [frame, rx, rx] complex.
        noise_samples: the degrees of freedom behind noise_cov.
        spectra: the kernel, from estimators that have one; see `argand.phy.estimation.basis`.
    """

    h: Tensor
    error_var: Tensor
    noise_cov: Tensor
    noise_samples: float
    spectra: Tensor | None = None


class SpectrumNetwork(nn.Module):
    """Reads noisy impulse responses and predicts the delay-Doppler spectrum behind them.

    Complex convolutions along delay separate echoes from their sidelobes, and mix the time orders
    into Doppler filters. Only the power of their output, averaged over antennas, goes on. So the
    spectra depend neither on any antenna's phase nor on the antennas' order or number.
    """

    def __init__(self, channels: int = 12, width: int = 32) -> None:
        super().__init__()
        self.filters = nn.Sequential(
            ComplexConv1d(TIME_ORDERS, channels, 7),
            ModReLU(channels),
            ComplexConv1d(channels, channels, 3),
        )
        self.local = nn.Conv1d(2 * channels, width, 3, padding="same")
        self.context = nn.Sequential(
            nn.Linear(2 * channels + TIME_ORDERS + 3, width),
            nn.SiLU(),
            nn.Linear(width, width + TIME_ORDERS),
        )
        self.wide = nn.Conv1d(width, width, 5, padding="same", dilation=2)
        self.spectra = nn.Conv1d(width + channels, TIME_ORDERS, 3, padding="same")

    def forward(self, taps: Tensor, snr: Tensor, order_energy: Tensor) -> Tensor:
        """
        Args:
            taps: [frame, tile, stream, rx, order, delay] complex, with noise near unit power.
            snr: [frame, tile]; channel power over noise power.
            order_energy: [tile, stream, order]; the pilot energy that bears on each time order.
        Returns:
            Spectra [frame, tile, stream, order, delay], in units of the noise.
        """
        frames, tiles, streams, antennas, _, delays = taps.shape
        filtered = self.filters(taps.flatten(0, 3))
        energy = power(filtered).view(-1, streams, antennas, *filtered.shape[1:]).mean(2)
        # Streams of one transmitter have the same echoes, so each also sees the mean of all.
        energy = torch.cat([energy, energy.mean(1, keepdim=True).expand_as(energy)], 2).flatten(
            0, 1
        )
        level = _compress(energy)
        facts = [
            _compress(energy.mean(-1)),
            _compress(order_energy.expand(frames, -1, -1, -1).flatten(0, 2)),
            _compress(snr.repeat_interleave(streams).view(-1, 1)),
            level.new_full((len(level), 1), antennas**-0.5),
            level.new_full((len(level), 1), delays / 50),
        ]
        context = self.context(torch.cat(facts, 1))[..., None]
        hidden = nn.functional.silu(self.local(level) + context[:, TIME_ORDERS:])
        hidden = hidden + nn.functional.silu(self.wide(hidden))
        stream_level = level[:, : filtered.shape[1]]
        # Start from the measured level, falling with the order, and learn the rest.
        start = (
            stream_level.mean(1, keepdim=True)
            - torch.arange(TIME_ORDERS, device=taps.device)[:, None]
        )
        log_power = 4 * (
            start + self.spectra(torch.cat([hidden, stream_level], 1)) + context[:, :TIME_ORDERS]
        )
        spectra = log_power.clamp(-16, 22).exp().view(frames, tiles, streams, TIME_ORDERS, delays)
        return spectra / order_energy[..., :1, None]


def _compress(energy: Tensor) -> Tensor:
    return (energy + 0.05).log() / 4


class KernelEstimator(Tables):
    """Kernel regression whose spectra come from `network`.

    Without one, they start broad and are fitted to the pilots in `iterations` steps.
    """

    in_time: Tensor
    order_mix: Tensor
    frame_energy: Tensor

    def __init__(self, layout: FrameLayout, network: nn.Module | None, iterations: int = 4) -> None:
        super().__init__()
        self.regression, self.network = PilotRegression(layout), network
        self.iterations = iterations
        design = pilot_design(layout)
        self.keep(
            in_time=design.even_in_time.astype(np.float32),
            order_mix=design.to_even**2,
            frame_energy=design.frame_energy.astype(np.float32)[:, None],
        )

    def forward(self, y: Tensor) -> ChannelEstimate:
        regression = self.regression
        matched = regression.match(y)
        noise_cov = regression.noise(y, matched)
        whiten = whitener(noise_cov)
        matched = _mix(whiten, matched)
        taps, snr = regression.broad_fit(matched)
        if self.network is None:
            spectra = snr[..., None, None, None] * regression.broad.expand(taps.shape[2], -1, -1)
            for _ in range(self.iterations):
                spectra = regression.improve(matched, spectra)
        else:
            spectra = self.network(taps, snr.float(), regression.order_energy.float())
        coefficients, error_var = regression.fit(matched, spectra)
        coefficients = _mix(torch.linalg.inv_ex(whiten).inverse, coefficients)
        h = regression.basis.response(coefficients, regression.in_time[..., : regression.orders])
        return ChannelEstimate(
            h, error_var, noise_cov.to(torch.cfloat), regression.noise_samples, spectra
        )

    def refine(
        self, estimate: ChannelEstimate, residual: Tensor, x: Tensor, x_var: Tensor
    ) -> ChannelEstimate:
        """Fit again with soft decisions as pilots: one step of expectation maximisation.

        Random data hardly couples streams or time orders, and lights all bins about equally. So
        each function of frequency takes a gradient step on each bin, scaled by the energy e that
        was sent there, and is then smoothed as if that step had errors of variance 1 / e:

            target = h + sum over symbols of polynomial (residual conj(x) - h x_var) / e

        Args:
            residual: [frame, rx, symbol, bin]; y less the estimate's h times x.
            x, x_var: [frame, stream, symbol, bin]; mean and variance of all that was sent.
        """
        assert estimate.spectra is not None
        basis = self.regression.basis
        to_orders = self.in_time.T.to(torch.cfloat)
        old = to_orders @ estimate.h / len(self.in_time)
        # The noise may have been measured again since the spectra were scaled to it.
        white = _mix(whitener(estimate.noise_cov), old[:, :, :, 0].movedim(1, -1))
        snr = power(white).mean(-1)[..., basis.tile_bins].mean(-1).mT
        spectra = self.order_mix @ estimate.spectra.double()
        spectra = spectra * (snr / spectra[..., 0, :].sum(-1))[..., None, None]

        energy = (power(x) + x_var).sum(2).maximum(self.frame_energy)
        step = residual[:, :, None] * x.conj()[:, None] - estimate.h * x_var[:, None]
        target = old + to_orders @ step / energy[:, None, :, None]
        width, shapes = basis.shapes.shape
        weight = self.frame_energy[..., None, None].to(torch.cdouble)
        gram = weight * width * torch.eye(shapes, device=weight.device)
        right = weight * basis.analyse(target)
        coefficients, covariance = posterior(basis.prior(spectra), gram, right)
        h = basis.response(coefficients, self.in_time)
        return estimate._replace(h=h, error_var=self.in_time.square() @ basis.variance(covariance))


def _mix(matrix: Tensor, values: Tensor) -> Tensor:
    """Apply [frame, rx, rx] to the last axis of [frame, ..., rx]."""
    return (values.flatten(1, -2) @ matrix.mT.to(values.dtype)).view(values.shape)
