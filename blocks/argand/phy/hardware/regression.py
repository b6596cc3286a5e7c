"""Fitting a few coefficients of known shapes to what soft decisions leave of y.

Decisions absorb part of whatever is not modelled, so a plain least-squares step falls short. The
curvature that is left after that is Louis's observed information (1982), and a step takes it.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

LEAST_UNABSORBED = 1 / 3  # so a step is at most three times that of least squares


class Belief(NamedTuple):
    """Gaussian coefficients, on each of some paths: streams or antennas. It is kept on the host.

    Attributes:
        mean: [path, term] complex.
        precision: [path, term, term].
    """

    mean: np.ndarray
    precision: np.ndarray

    @classmethod
    @cache
    def vague(cls, paths: int, terms: int) -> "Belief":
        """Shapes are scaled so that this is what is known before any frame."""
        precision = np.tile(np.eye(terms, dtype=complex), (paths, 1, 1))
        return cls(np.zeros((paths, terms), np.complex64), precision)

    def nats_over_zero(self) -> float:
        """How much likelier the mean is than no fault at all."""
        return float(np.vdot(self.mean, self.precision @ self.mean[..., None]).real)


def unabsorbed(information: Tensor, absorbed: Tensor) -> Tensor:
    """The share of a sum of `information` that decisions leave, within bounds."""
    return (1 - absorbed / (information + 1e-30)).clamp(min=LEAST_UNABSORBED)


def newton_step(equations: Tensor, share: Tensor, mean: np.ndarray, prior: Belief) -> Belief:
    """Improve the coefficients `mean`, with which the residual was found.

    Args:
        equations: [path, term, term + 1], as `Operations.normal_equations` gives them.
        share: [path]; from `unabsorbed`.
    """
    sums = equations.numpy(force=True)
    precision = sums[..., :-1] * share.numpy(force=True)[:, None, None] + prior.precision
    slope = sums[..., -1:] - prior.precision @ (mean - prior.mean)[..., None]
    step = np.linalg.solve(precision, slope)[..., 0]
    return Belief((mean + step).astype(np.complex64), precision)


def less_gain(shapes: Tensor, signal: Tensor, fitted: Tensor) -> Tensor:
    """Shapes [path, term, symbol, bin] less their part along the signal, which the channel has.

    `fitted` is the signal [path, symbol, bin] where the channel was fitted, and zero elsewhere.
    """
    rows, probe = shapes.flatten(2), fitted.flatten(1)[..., None].conj().resolve_conj()
    along = signal.flatten(1)[:, None]
    gain = (rows @ probe) / (along @ probe + 1e-30)
    return torch.baddbmm(rows, gain, along, alpha=-1).view(shapes.shape)


def weighed_sum(shapes: Tensor, coefficients: Tensor | np.ndarray) -> Tensor:
    """[path, term, symbol, bin] and [path, term] -> [path, symbol, bin]"""
    coefficients = torch.as_tensor(coefficients, device=shapes.device)
    return (coefficients[:, None] @ shapes.flatten(2)).view(shapes[:, 0].shape)
