"""The phase of each stream on each symbol.

    y(t, f) = sum_s c_s(t) h_s(t, f) x_s(t, f) + n

Oscillators make c wander away from one. It is measured on every symbol and then smoothed, by as
much as the measurements themselves call for: with steady oscillators it stays at one, and the
measurements' noise stays out of the channel.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from argand.nn import power
from argand.phy.tables import Tables

WALKS = 16  # step sizes that are tried
MOST_COSINES = 2**11
_MOST_COSINE_VALUES = MOST_COSINES**2


@cache
def random_walks(symbols: int) -> tuple[np.ndarray, np.ndarray]:
    """An orthonormal cosine basis [symbol, order], and the spectra [step size, order] of walks.

    That basis all but diagonalises a random walk, whose spectrum falls as 1 / f^2. So little
    is lost where a frame of thousands of symbols keeps only the slower orders, to bound its memory.
    """
    order = np.arange(min(symbols, _MOST_COSINE_VALUES // symbols))
    cosines = np.cos(np.pi / symbols * (np.arange(symbols)[:, None] + 0.5) * order)
    step_variances = np.r_[0, np.logspace(-7, 0, WALKS - 1)]
    walks = step_variances[:, None] * (symbols / np.pi) ** 2 / (order**2 + 1)
    return (cosines / np.linalg.norm(cosines, axis=0)).astype(np.float32), walks.astype(np.float32)


class PhaseTracker(Tables):
    """Regresses each symbol's residual on the streams' signals, and smooths over the symbols."""

    cosines: Tensor
    walks: Tensor

    def __init__(self, symbols: int) -> None:
        super().__init__()
        cosines, walks = random_walks(symbols)
        self.keep(cosines=cosines.astype(np.complex64), walks=walks)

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
        separate = (inverse @ matched)[..., 0].mT
        separate_var = inverse.diagonal(dim1=-2, dim2=-1).real.median(1).values
        # Streams from one radio move together, and that shared part is measured far better.
        information = gram.sum((-2, -1)).real + 0.5
        shared = (matched.sum((-2, -1)) / information)[:, None]
        shared = self.smooth(shared, 1 / information.median(1, keepdim=True).values)
        return (1 + shared + self.smooth(separate - shared, separate_var)).sgn()

    def smooth(self, measured: Tensor, error_var: Tensor) -> Tensor:
        """Wiener-filter [..., symbol] as the random walk that explains it best."""
        spectrum = measured @ self.cosines
        total = self.walks + error_var[..., None, None]
        likelihood = -(power(spectrum)[..., None, :] / total + total.log()).sum(-1)
        gain = (likelihood.softmax(-1)[..., None] * self.walks / total).sum(-2)
        return (gain * spectrum) @ self.cosines.mT
