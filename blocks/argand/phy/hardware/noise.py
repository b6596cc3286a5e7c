"""Noise whose covariance across the antennas changes from bin to bin.

Distortion that is left unexplained has come through the channel, so it fades with the signal:

    C(f) = N + b H(f) H(f)^H

A narrowband interferer adds a hump, whose skirts can reach across the band.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from argand.phy.estimation.narrowband import quiet_bins
from argand.phy.hardware.operations import Operations
from argand.phy.transfers import constant

SHARES = 0, 0.2, 0.4, 0.6, 0.7, 0.8, 0.87, 0.92, 0.95, 0.975, 0.99
MOST_BINS = 96  # that choose among those
_SKIRT_WIDTH = 0.3  # of the smoothing either side, over the distance from the hump's peak
_LOADING = 1e-3


class NoiseSums(NamedTuple):
    """What a frame's residual shows of its noise, as tensors or as a compiled twin's arrays.

    Attributes:
        scatter, signal: [rx, rx, bin]; as `Operations.scatter` gives them.
        counts: [bin]; of the samples in `scatter`.
        mean, whiten: [rx, rx]; the covariance over the whole band, and its whitener.
    """

    scatter: Any
    signal: Any
    counts: Any
    mean: Any
    whiten: Any

    def through_channel(self, operations: Operations) -> Tensor:
        """The likeliest C(f) that has the measured mean."""
        usual = self.signal.mean(-1)
        # At a share of one, nothing would be left for N in the signal's strongest direction.
        strongest = torch.linalg.eigvalsh((self.whiten @ usual @ self.whiten.mH).nan_to_num())[-1]
        change, mean = self.signal - usual[..., None], self.mean[..., None]
        shares = constant(SHARES, torch.float, mean.device) / (strongest + 1e-30)
        some = slice(None, None, 1 + len(self.counts) // MOST_BINS)
        candidates = mean + shares[:, None, None, None] * change[..., some]
        _, cost = operations.whiten(candidates, self.scatter[..., some], self.counts[some])
        return mean + shares[cost.sum(1).argmin()] * change

    def around_hump(self) -> Tensor | None:
        """The scatter, smoothed ever more widely with the distance from a hump; if there is one."""
        precision = self.whiten.mH @ self.whiten
        by_bin = (precision.T.flatten() @ self.scatter.flatten(0, 1)).real / self.counts.clamp(
            min=1
        )
        quiet = quiet_bins(by_bin[None])
        if quiet is None or bool((quiet == 1).all()):
            return None
        bins = torch.arange(len(by_bin), device=by_bin.device)
        reach = 1 + (_SKIRT_WIDTH * (bins - by_bin.argmax()).abs()).long()
        first, end = (bins - reach).clamp(min=0), (bins + reach + 1).clamp(max=len(bins))

        def summed(values: Tensor) -> Tensor:
            running = torch.nn.functional.pad(values, (1, 0)).cumsum(-1)
            return running[..., end] - running[..., first]

        smooth = summed(self.scatter.to(torch.cdouble)) / summed(self.counts).clamp(min=1)
        loading = _LOADING * self.mean.diagonal().diag()[..., None]
        return smooth.to(torch.cfloat) + loading
