"""The phase of each stream on each symbol.

    y(t, f) = sum_s c_s(t) h_s(t, f) x_s(t, f) + n

Oscillators make c wander away from one. It is measured on every symbol and then smoothed, by as
much as the measurements themselves call for: with steady oscillators it stays at one, and the
measurements' noise stays out of the channel.
"""

import math

import torch
from torch import Tensor, nn

from argand.nn import power


class PhaseTracker(nn.Module):
    cosines: Tensor
    walks: Tensor

    def __init__(self, symbols: int) -> None:
        super().__init__()
        # The cosine basis all but diagonalises a random walk, whose spectrum falls as 1 / f^2.
        order = torch.arange(symbols)
        cosines = torch.cos(math.pi / symbols * (order[:, None] + 0.5) * order)
        steps = torch.cat([torch.zeros(1), torch.logspace(-7, 0, 15)])
        walks = steps[:, None] * (symbols / math.pi) ** 2 / (order**2 + 1)
        self.register_buffer(
            "cosines", (cosines / cosines.norm(dim=0)).to(torch.cfloat), persistent=False
        )
        self.register_buffer("walks", walks, persistent=False)

    def forward(self, residual: Tensor, signal: Tensor) -> Tensor:
        """
        Args:
            residual: [frame, rx, symbol, bin]; y less the sum of `signal`, in unit white noise.
            signal: [frame, rx, stream, symbol, bin]; h x.
        Returns:
            c / |c|: [frame, stream, symbol].
        """
        rows = signal.permute(0, 3, 2, 1, 4).flatten(3)
        gram = rows.conj() @ rows.mT
        matched = rows.conj() @ residual.transpose(1, 2).flatten(2)[..., None]
        eye = torch.eye(gram.shape[-1], device=gram.device)
        inverse = torch.linalg.inv_ex(gram + 0.5 * eye).inverse
        own = (inverse @ matched)[..., 0].mT
        own_var = inverse.diagonal(dim1=-2, dim2=-1).real.median(1).values
        # Streams from one radio move together, and that shared part is measured far better.
        information = gram.sum((-2, -1)).real + 0.5
        shared = (matched.sum((-2, -1)) / information)[:, None]
        shared = self._smooth(shared, 1 / information.median(1, keepdim=True).values)
        return (1 + shared + self._smooth(own - shared, own_var)).sgn()

    def _smooth(self, measured: Tensor, error_var: Tensor) -> Tensor:
        """Wiener-filter [..., symbol] as the random walk that explains it best."""
        spectrum = measured @ self.cosines
        total = self.walks + error_var[..., None, None]
        likelihood = -(power(spectrum)[..., None, :] / total + total.log()).sum(-1)
        gain = (likelihood.softmax(-1)[..., None] * self.walks / total).sum(-2)
        return (gain * spectrum) @ self.cosines.mT
