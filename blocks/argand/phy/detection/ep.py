"""The learned detector: expectation propagation (EP), unrolled and corrected by a network.

EP for MIMO is that of Cespedes, Olmos, Sanchez-Fernandez and Perez-Cruz, "Expectation propagation
detection for high-order high-dimensional MIMO systems", IEEE Trans. Commun., 2014.
"""

import torch
from torch import Tensor, nn

from argand.nn import ComplexLinear, power
from argand.phy.detection.base import (
    MIN_INFORMATION,
    MIN_SHARPNESS,
    Detection,
    Observation,
    real_normal_equations,
    units,
)
from argand.phy.detection.soft_bits import Levels

MIN_SITE = 0.05
"""A site is never less precise than this share of the constellation's own precision."""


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
    """Expectation propagation over the I and Q amplitudes of all streams.

    Each amplitude's discrete prior is replaced by a Gaussian site. A pass solves the linear
    model, divides each site out to get its cavity, weighs the constellation's levels against the
    cavity, and moves the site so as to match that posterior. A network adjusts the mean, variance
    and damping of each move. The output is the last cavity; a last network calibrates its bits.

    Untrained, the networks do nothing, and this is plain damped EP.
    """

    def __init__(self, updates: int = 3) -> None:
        super().__init__()
        self.networks = nn.ModuleList(SiteNetwork() for _ in range(updates + 1))

    def forward(self, seen: Observation) -> Detection:
        gram, matched = real_normal_equations(seen)
        matched, unit = matched.unflatten(-1, (-1, 2)), units(seen.constellations, gram)
        levels = Levels(seen.constellations, seen.prior, gram)
        flat = 2 * unit**2  # the precision of a constellation's amplitudes
        if len(unit) == 1:  # with nothing to cancel, the matched filter says it all
            precision = gram[..., :1, :1].clamp(min=MIN_INFORMATION * flat).expand_as(matched)
            cavity, trusted = matched / precision, precision
        else:
            cavity, precision, trusted = self._propagate(gram, matched, levels, flat)
        symbols = torch.complex(*(unit * cavity).unbind(-1)).mT
        return Detection(symbols, (unit**2 / precision).sum(-1).mT, levels.llr(cavity, trusted))

    def _propagate(
        self, gram: Tensor, matched: Tensor, levels: Levels, flat: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Mean and precision [frame, element, stream, axis] of what y says about each amplitude.

        Its errors have heavy tails, so the soft bits get a precision of their own.
        """
        last_cavity = torch.zeros_like(matched)
        last_mean, variance = levels.moments(last_cavity, last_cavity)
        alone = gram.diagonal(dim1=-2, dim2=-1).reshape_as(matched)
        site = 1 / (variance + MIN_SHARPNESS / (alone + flat))
        site_pull = site * last_mean
        for network in self.networks:
            covariance = torch.linalg.inv_ex(gram + torch.diag_embed(site.flatten(-2))).inverse
            linear = (covariance @ (matched + site_pull).flatten(-2)[..., None]).view_as(site)
            information = 1 / covariance.diagonal(dim1=-2, dim2=-1).reshape_as(site)
            precision = (information - site).clamp(min=MIN_INFORMATION * flat)
            cavity = (linear * information - site_pull) / precision
            mean, variance = levels.moments(cavity, precision)

            offsets = torch.stack([cavity, last_mean, last_cavity], -2) - mean[..., None, :]
            doubt = (1 / (1 + variance * precision)).mean(-1)
            blur = (1 / (1 + precision)).mean(-1)
            misfit = 1 / (1 + 0.5 * (precision * (cavity - mean) ** 2).sum(-1))
            shared = [fact.mean(-1, keepdim=True).expand_as(fact) for fact in (doubt, misfit)]
            shift, controls = network(
                torch.view_as_complex(offsets * precision.sqrt()[..., None, :]),
                torch.stack([doubt, blur, *shared], -1),
            )
            trust, floor, damping = controls[..., None].unbind(-2)

            target_variance = 2 * trust * variance + (floor + MIN_SHARPNESS) / precision
            new_site = (1 / target_variance - precision).clamp(min=MIN_SITE * flat)
            target = mean + torch.view_as_real(shift) / (precision + flat).sqrt()
            new_pull = target * (new_site + precision) - cavity * precision
            damping = damping * levels.has_bits  # an amplitude that is always zero stays known
            site, site_pull = site.lerp(new_site, damping), site_pull.lerp(new_pull, damping)
            last_mean, last_cavity = mean, cavity
        return cavity, precision, precision * (2 * trust + MIN_SHARPNESS)
