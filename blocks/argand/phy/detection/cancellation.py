"""The cheap detector of the turbo loop: MMSE with parallel interference cancellation (MMSE-PIC).

See Studer, Fateh and Seethaler, "ASIC implementation of soft-input soft-output MIMO detection using
MMSE parallel interference cancellation", IEEE J. Solid-State Circuits, 2011.
"""

import torch
from torch import nn

from argand.phy.detection.base import (
    MIN_INFORMATION,
    MIN_SHARPNESS,
    Detection,
    Observation,
    normal_equations,
    units,
)
from argand.phy.detection.soft_bits import Levels, soft_symbols


class CancellingDetector(nn.Module):
    """Each stream is equalised by LMMSE, with the others' prior means subtracted.

    Their prior variances say how much interference is left. It needs a prior. Its soft bits are
    exact for a Gaussian error, as max-log ones would bias the refit that follows.
    """

    def forward(self, seen: Observation) -> Detection:
        assert seen.prior is not None
        gram, matched = normal_equations(seen)
        mean, variance = (moment.mT for moment in soft_symbols(seen.prior, seen.constellations))
        alone = gram.diagonal(dim1=-2, dim2=-1).real
        prior_precision = 1 / (variance + MIN_SHARPNESS / (alone + 1))
        covariance = torch.linalg.inv_ex(gram + torch.diag_embed(prior_precision)).inverse
        pull = prior_precision * mean
        posterior = (covariance @ (matched + pull)[..., None])[..., 0]
        information = 1 / covariance.diagonal(dim1=-2, dim2=-1).real
        # Dividing a stream's own prior out leaves what y and the other streams say of it.
        sinr = (information - prior_precision).clamp(min=MIN_INFORMATION)
        symbols = (posterior * information - pull) / sinr
        unit = units(seen.constellations, symbols)
        llr = Levels(seen.constellations, seen.prior, sinr).llr(
            torch.view_as_real(symbols) / unit, 2 * unit**2 * sinr[..., None]
        )
        return Detection(symbols.mT, 1 / sinr.mT, llr)
