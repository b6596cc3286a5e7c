"""Channel estimation by kernel regression, with the kernel predicted by a complex network."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from argand.nn import ComplexConv1d, ModReLU, power
from argand.phy.basis import DOPPLER_CYCLES, TIME_ORDERS, ChannelBasis, Spectra, posterior
from argand.phy.noise import mix_antennas, whitener
from argand.phy.regression import PilotRegression
from argand.waveform import FrameLayout


class ChannelEstimate(NamedTuple):
    """What an estimator makes of grids y [frame, rx, symbol, bin].

    Attributes:
        h: [frame, rx, stream, symbol, bin] complex.
        error_var: [frame, stream, symbol, bin]; the error of a stream's channel vector has
            covariance error_var * noise_cov.
        noise_cov: [frame, rx, rx] complex.
        noise_samples: the degrees of freedom behind noise_cov.
        spectra: the kernel, from estimators that have one.
    """

    h: Tensor
    error_var: Tensor
    noise_cov: Tensor
    noise_samples: float
    spectra: Spectra | None = None


class SpectrumNetwork(nn.Module):
    """Reads noisy impulse responses and predicts the delay and Doppler spectra behind them.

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
        self.context = nn.Linear(2 * channels + TIME_ORDERS + 3, width)
        self.wide = nn.Conv1d(width, width, 5, padding="same", dilation=2)
        self.delay = nn.Conv1d(width + channels, 1, 3, padding="same")
        self.doppler = nn.Sequential(
            nn.Linear(2 * width, width), nn.SiLU(), nn.Linear(width, DOPPLER_CYCLES.size)
        )

    def forward(self, taps: Tensor, snr: Tensor, order_energy: Tensor) -> tuple[Tensor, Tensor]:
        """
        Args:
            taps: [..., stream, rx, order, delay] complex, with noise near unit power.
            snr: [..., stream]; channel power over noise power.
            order_energy: [..., stream, order]; the pilot energy that bears on each time order.
        Returns:
            The power of `taps` that is channel [..., stream, delay], and the Doppler spectrum
            [..., stream, shift], which adds up to one.
        """
        *batch, antennas, _, delays = taps.shape
        filtered = self.filters(taps.flatten(0, -3))
        energy = power(filtered).view(-1, batch[-1], antennas, *filtered.shape[1:]).mean(2)
        # Streams of one transmitter have the same echoes, so each also sees the mean of all.
        energy = torch.cat([energy, energy.mean(1, keepdim=True).expand_as(energy)], 2).flatten(
            0, 1
        )
        level = _compress(energy)
        facts = [
            _compress(energy.mean(-1)),
            _compress(order_energy.expand(*batch, -1).flatten(0, -2)),
            _compress(snr.reshape(-1, 1)),
            level.new_full((len(level), 1), antennas**-0.5),
            level.new_full((len(level), 1), delays / 50),
        ]
        context = self.context(torch.cat(facts, 1))
        hidden = nn.functional.silu(self.local(level) + context[..., None])
        hidden = hidden + nn.functional.silu(self.wide(hidden))
        own_level = level[:, : filtered.shape[1]]
        log_delay = 4 * (self.delay(torch.cat([hidden, own_level], 1))[:, 0] + own_level.mean(1))
        summary = (hidden * log_delay.softmax(-1)[:, None]).sum(-1)
        doppler = (4 * self.doppler(torch.cat([summary, context], 1))).softmax(-1)
        return log_delay.clamp(-12, 22).exp().view(*batch, -1), doppler.view(*batch, -1)


def _compress(energy: Tensor) -> Tensor:
    return (energy + 0.05).log() / 4


class KernelEstimator(nn.Module):
    """Kernel regression whose spectra come from `network`, or stay broad without one."""

    def __init__(self, layout: FrameLayout, network: nn.Module | None) -> None:
        super().__init__()
        self.regression, self.basis = PilotRegression(layout), ChannelBasis(layout)
        self.network = network

    def forward(self, y: Tensor) -> ChannelEstimate:
        regression, basis = self.regression, self.regression.basis
        pilots = regression.gather(y)
        noise_cov = regression.noise(pilots)
        whiten = whitener(noise_cov)
        pilots = mix_antennas(whiten, pilots)
        coefficients, snr = regression.broad_fit(pilots)
        if self.network is None:
            spectra = Spectra(snr[..., None] * basis.broad_delay, basis.broad_doppler)
        else:
            taps = regression.taps(coefficients)
            delay, doppler = self.network(taps, snr.float(), regression.order_energy.float())
            spectra = Spectra(delay / regression.pilot_energy[..., None], doppler)
        coefficients, covariance = regression.fit(pilots, spectra)
        coloured = coefficients @ torch.linalg.inv_ex(whiten).inverse.mT[:, None, None]
        h, error_var = basis.response(coloured), basis.variance(covariance)
        return ChannelEstimate(h, error_var, noise_cov.cfloat(), regression.noise_samples, spectra)

    def refine(
        self, estimate: ChannelEstimate, residual: Tensor, x: Tensor, x_var: Tensor
    ) -> ChannelEstimate:
        """Fit again with soft decisions as pilots: one step of expectation maximisation.

        Random data hardly couples the streams, so each is fitted with the others subtracted.

        Args:
            residual: [frame, rx, symbol, bin]; y less the estimate's h times x.
            x, x_var: [frame, stream, symbol, bin]; mean and variance of all that was sent.
        """
        assert estimate.spectra is not None
        delay, doppler = estimate.spectra
        # The noise may have been measured again since the spectra were scaled to it.
        white = mix_antennas(whitener(estimate.noise_cov), estimate.h[..., ::4, :])
        snr = power(white).mean((1, 3))[..., self.basis.tile_bins].mean(-1).mT
        delay = delay * (snr / delay.sum(-1))[..., None]
        # Data shows movement that the pilots did not.
        unseen = 0.02 if self.regression.basis.orders > 1 else 1.0
        doppler = (1 - unseen) * doppler + unseen * self.basis.broad_doppler

        energy = power(x)
        matched = residual[:, :, None] * x.conj()[:, None] + estimate.h * energy[:, None]
        gram, right = self.basis.normal_equations(matched, energy + x_var)
        coefficients, covariance = posterior(self.basis.prior(Spectra(delay, doppler)), gram, right)
        return estimate._replace(
            h=self.basis.response(coefficients), error_var=self.basis.variance(covariance)
        )
