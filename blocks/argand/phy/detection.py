"""MIMO detectors for y = H x + n, with unit-power symbols and noise that is white across antennas.

Every detector is called with
    y: [frame, rx, element] complex,
    h: [frame, rx, stream, element] complex,
    noise_var: [frame, element], positive; E|n|^2 on one antenna,
and one constellation for each stream.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from argand.nn import ComplexLinear, power
from argand.phy.soft_bits import max_log_llr
from argand.waveform import Constellation

MIN_INFORMATION = 1e-4
"""The least SINR that a stream is given, so that a dead one has finite outputs."""
MIN_SITE = 0.05
"""An EP site is never less precise than this share of the constellation's own precision."""
MIN_SHARPNESS = 1e-3
"""Nor may it make a belief narrower than this share of the cavity: float32 would cancel."""


class Detection(NamedTuple):
    """
    Attributes:
        symbols: [frame, stream, element] complex, unbiased; 0 for a stream whose channel is zero.
        error_var: [frame, stream, element]; E|symbols - x|^2, at most 1 / MIN_INFORMATION.
        llr: [frame, stream, bit, element]; zero past the number of bits that a stream has.
    """

    symbols: Tensor
    error_var: Tensor
    llr: Tensor


def _normal_equations(y: Tensor, h: Tensor, noise_var: Tensor) -> tuple[Tensor, Tensor]:
    """H^H H [frame, element, stream, stream] and H^H y [frame, element, stream], over the noise."""
    h = h.movedim(-1, 1)
    adjoint = h.mH / noise_var[..., None, None]
    return adjoint @ h, (adjoint @ y.mT[..., None])[..., 0]


def units(constellations: Sequence[Constellation], like: Tensor) -> Tensor:
    """[stream, 1]: the amplitude of which each stream's I and Q are odd multiples."""
    return like.real.new_tensor([[own.unit] for own in constellations])


def real_normal_equations(
    y: Tensor, h: Tensor, noise_var: Tensor, constellations: Sequence[Constellation]
) -> tuple[Tensor, Tensor]:
    """G and b, such that odd integers a have log-likelihood b . a - a . G a / 2.

    Stream s has amplitudes 2s and 2s + 1. The shapes are [frame, element, amplitude, amplitude]
    and [frame, element, amplitude].
    """
    gram, matched = _normal_equations(y, h, noise_var)
    unit = units(constellations, y)
    gram = (2 * unit * unit.T * gram).conj().resolve_conj()
    rows = [torch.view_as_real(gram * turn).flatten(-2) for turn in (1, 1j)]
    return torch.stack(rows, -2).flatten(-3, -2), (2 * unit * torch.view_as_real(matched)).flatten(
        -2
    )


def _detection(
    amplitude: Tensor, precision: Tensor, constellations: Sequence[Constellation]
) -> Detection:
    """Package Gaussian beliefs [frame, element, stream, axis] about the odd integers sent."""
    unit = units(constellations, amplitude)
    return Detection(
        torch.complex(*(unit * amplitude).unbind(-1)).mT,
        (unit**2 / precision).sum(-1).mT,
        max_log_llr(amplitude.movedim(1, -1), precision.movedim(1, -1), constellations),
    )


class LinearDetector(nn.Module):
    """Unbiased LMMSE, or zero forcing."""

    def __init__(self, zero_forcing: bool = False) -> None:
        super().__init__()
        self.zero_forcing = zero_forcing
        self.prior = 1e-6 if zero_forcing else 1.0  # a trace keeps a dead channel finite

    def forward(
        self, y: Tensor, h: Tensor, noise_var: Tensor, constellations: Sequence[Constellation]
    ) -> Detection:
        gram, matched = _normal_equations(y, h, noise_var)
        eye = torch.eye(gram.shape[-1], device=gram.device)
        covariance = torch.linalg.inv_ex(gram + self.prior * eye).inverse
        information = 1 / covariance.diagonal(dim1=-2, dim2=-1).real
        sinr = (information - self.prior).clamp(min=MIN_INFORMATION)
        symbols = (covariance @ matched[..., None])[..., 0] * (information / sinr)
        unit = units(constellations, y)
        amplitude = torch.view_as_real(symbols) / unit
        precision = 2 * unit**2 * sinr[..., None].expand_as(amplitude)
        return _detection(amplitude, precision, constellations)


class SiteNetwork(nn.Module):
    """Corrects one EP update, with the same weights for every stream.

    Its complex inputs are how far three of the stream's estimates lie from its posterior mean.
    Its real inputs say how sure this stream is, and all streams on average.
    """

    OFFSETS, FACTS, HIDDEN, CONTROLS = 3, 4, 6, 3

    def __init__(self) -> None:
        super().__init__()
        self.mix = ComplexLinear(self.OFFSETS, self.HIDDEN)
        self.gate = nn.Linear(self.HIDDEN + self.FACTS, self.HIDDEN)
        self.shift = ComplexLinear(self.HIDDEN, 1)
        self.controls = nn.Linear(self.HIDDEN, self.CONTROLS)
        with torch.no_grad():  # start as plain damped EP
            self.gate.bias.fill_(0.5)
            self.shift.weight.zero_()
            self.controls.weight.zero_()
            self.controls.bias.copy_(torch.tensor([0.0, -1.5, 0.0]))

    def forward(self, offsets: Tensor, facts: Tensor) -> tuple[Tensor, Tensor]:
        """-> a complex shift [...] for the mean, and three controls [..., 3] between 0 and 1."""
        hidden = self.mix(offsets)
        closeness = 1 / (1 + power(hidden))
        gate = self.gate(torch.cat([closeness, facts], -1)).relu()
        return self.shift(hidden * (closeness * gate))[..., 0], self.controls(gate).sigmoid()


class LearnedEpDetector(nn.Module):
    """Unrolled expectation propagation over the I and Q amplitudes of all streams.

    Each amplitude's discrete prior is replaced by a Gaussian site. A round solves the linear
    model, divides each site out to get its cavity, weighs the constellation's levels against the
    cavity, and moves the site so as to match that posterior. A network adjusts the mean, variance
    and damping of each move. The output is the last cavity, whose variance a last network scales.

    Untrained, the networks do nothing, and this is plain damped EP.
    """

    def __init__(self, updates: int = 3) -> None:
        super().__init__()
        self.networks = nn.ModuleList(SiteNetwork() for _ in range(updates + 1))

    def forward(
        self, y: Tensor, h: Tensor, noise_var: Tensor, constellations: Sequence[Constellation]
    ) -> Detection:
        if h.shape[2] == 1:  # with nothing to cancel, the linear detector is exact
            return LinearDetector()(y, h, noise_var, constellations)
        return _detection(*self.beliefs(y, h, noise_var, constellations), constellations)

    def beliefs(
        self, y: Tensor, h: Tensor, noise_var: Tensor, constellations: Sequence[Constellation]
    ) -> tuple[Tensor, Tensor]:
        """Mean and precision [frame, element, stream, axis] of what y says about each amplitude."""
        real_gram, real_matched = real_normal_equations(y, h, noise_var, constellations)
        real_matched = real_matched.unflatten(-1, (-1, 2))
        prior = 2 * units(constellations, y) ** 2  # the precision of a constellation's amplitudes
        most = max(own.levels for own in constellations)
        levels = torch.arange(1 - most, most, 2, device=y.device)
        unused = levels.abs() > levels.new_tensor([[[own.levels]] for own in constellations])

        site = prior.expand_as(real_matched)
        site_pull = torch.zeros_like(site)  # precision times mean
        last_mean, last_cavity = torch.zeros_like(site), torch.zeros_like(site)
        for network in self.networks:
            system = real_gram + torch.diag_embed(site.flatten(-2))
            covariance = torch.linalg.inv_ex(system).inverse
            linear = (covariance @ (real_matched + site_pull).flatten(-2)[..., None]).view_as(site)
            information = 1 / covariance.diagonal(dim1=-2, dim2=-1).reshape_as(site)
            precision = (information - site).clamp(min=MIN_INFORMATION * prior)
            cavity = (linear * information - site_pull) / precision

            log_weights = -0.5 * precision[..., None] * (cavity[..., None] - levels) ** 2
            weights = log_weights.masked_fill(unused, -torch.inf).softmax(-1)
            mean = (weights * levels).sum(-1)
            variance = (weights * (levels - mean[..., None]) ** 2).sum(-1)

            scale = precision.sqrt()
            offsets = torch.stack([cavity, last_mean, last_cavity], -2) - mean[..., None, :]
            doubt = (1 / (1 + variance * precision)).mean(-1)
            blur = (1 / (1 + precision)).mean(-1)
            misfit = 1 / (1 + 0.5 * (precision * (cavity - mean) ** 2).sum(-1))
            shared = [fact.mean(-1, keepdim=True).expand_as(fact) for fact in (doubt, misfit)]
            shift, controls = network(
                torch.view_as_complex(offsets * scale[..., None, :]),
                torch.stack([doubt, blur, *shared], -1),
            )
            trust, floor, damping = controls[..., None].unbind(-2)

            target_variance = 2 * trust * variance + (floor + MIN_SHARPNESS) / precision
            new_site = (1 / target_variance - precision).clamp(min=MIN_SITE * prior)
            target = mean + torch.view_as_real(shift) / (precision + prior).sqrt()
            new_pull = target * (new_site + precision) - cavity * precision
            site, site_pull = site.lerp(new_site, damping), site_pull.lerp(new_pull, damping)
            last_mean, last_cavity = mean, cavity
        return cavity, precision * (2 * trust + MIN_SHARPNESS)
