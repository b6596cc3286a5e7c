"""Detectors that compare whole hypotheses: exact maximum likelihood, and K-best.

They are references, in plain PyTorch. Their soft symbols are each stream's matched filter output
once the best hypothesis's other streams are subtracted, so the nearest point is that hypothesis's.
"""

import math

import torch
from torch import Tensor, nn

from argand.errors import ArgandError
from argand.phy.detection.base import (
    MIN_INFORMATION,
    Detection,
    Observation,
    real_normal_equations,
    units,
)
from argand.waveform import Constellation

MAX_HYPOTHESES = 2**16
_SLAB_VALUES = 2**21


def _levels(constellation: Constellation, like: Tensor) -> Tensor:
    return torch.arange(1 - constellation.levels, constellation.levels, 2).to(like)


def _bit_llrs(log_p: Tensor, constellation: Constellation, exact: bool) -> Tensor:
    """One axis's log-likelihoods [vector, level] -> LLRs [vector, bit]."""
    # For each bit, the levels on which it is one, and then those on which it is zero.
    order = torch.from_numpy(constellation.axis_signs.argsort(0).T).to(log_p.device)
    sides = log_p[:, order].unflatten(-1, (2, -1))
    return (sides.logsumexp(-1) if exact else sides.amax(-1)).diff()[..., 0]


class SearchDetector(nn.Module):
    exact: bool

    def effort(self, axes: list[Constellation]) -> int:
        """The most values that `search` holds for one vector."""
        raise NotImplementedError

    def search(
        self, gram: Tensor, matched: Tensor, axes: list[Constellation]
    ) -> tuple[Tensor, list[Tensor]]:
        """Maximise matched . a - a . gram a / 2, over odd integers a [vector, axis].

        Returns the best a, and for each axis the log-likelihood of each level [vector, level].
        """
        raise NotImplementedError

    def forward(self, seen: Observation) -> Detection:
        y, _, noise_var, constellations, _ = seen
        gram, matched = (part.flatten(0, 1) for part in real_normal_equations(seen))
        axes = [own for own in constellations for _ in "IQ"]
        most, slab = max(own.bits for own in axes) // 2, max(1, _SLAB_VALUES // self.effort(axes))
        bests, llrs = [], []
        for part in zip(gram.double().split(slab), matched.double().split(slab), strict=True):
            best, log_ps = self.search(*part, axes)
            llr = best.new_zeros(*best.shape, most)
            for axis, (log_p, own) in enumerate(zip(log_ps, axes, strict=True)):
                llr[:, axis, : own.bits // 2] = _bit_llrs(log_p, own, self.exact)
            bests.append(best.float())
            llrs.append(llr.float())
        best, unit = torch.cat(bests), units(constellations, y)
        precision = gram.diagonal(dim1=1, dim2=2).clamp(min=MIN_INFORMATION * 2 * unit.min() ** 2)
        amplitude = best + (matched - (gram @ best[..., None])[..., 0]) / precision
        shape = (*noise_var.shape, len(constellations), 2)
        return Detection(
            torch.view_as_complex(unit * amplitude.view(shape)).mT,
            (unit**2 / precision.view(shape)).sum(-1).mT,
            torch.cat(llrs).view(*shape, most).mT.flatten(-2).movedim(1, -1),
        )


class MaximumLikelihoodDetector(SearchDetector):
    """Exact soft bits, summed over every hypothesis; at most MAX_HYPOTHESES of them."""

    exact = True

    def effort(self, axes: list[Constellation]) -> int:
        if (count := math.prod(own.levels for own in axes)) > MAX_HYPOTHESES:
            raise ArgandError(
                f"exact ML would try {count:,} hypotheses, and its limit is {MAX_HYPOTHESES:,}; "
                "use kbest or ep"
            )
        return count

    def search(
        self, gram: Tensor, matched: Tensor, axes: list[Constellation]
    ) -> tuple[Tensor, list[Tensor]]:
        every = torch.cartesian_prod(*(_levels(own, gram) for own in axes))
        pairs = (every[:, :, None] * every[:, None]).flatten(1)
        log_p = matched @ every.T - gram.flatten(1) @ pairs.T / 2
        best = every[log_p.argmax(1)]
        # Peel off one axis at a time; what is left is already summed over those before it.
        marginals, before = [], log_p[:, None]
        for own in axes:
            split = before.flatten(1).unflatten(1, (own.levels, -1))
            marginals.append(split.logsumexp(2))
            before = split.logsumexp(1)
        return best, marginals


class KBestDetector(SearchDetector):
    """A breadth-first tree search that keeps the k best branches, with max-log soft bits."""

    exact = False

    def __init__(self, k: int = 64) -> None:
        super().__init__()
        self.k = k

    def effort(self, axes: list[Constellation]) -> int:
        return self.k * max(len(axes), *(own.levels for own in axes))

    def search(
        self, gram: Tensor, matched: Tensor, axes: list[Constellation]
    ) -> tuple[Tensor, list[Tensor]]:
        # The LMMSE form of the metric guides the search, starting with the surest axis.
        count = gram.new_tensor([own.levels for own in axes])
        system = gram + torch.diag(3 / (count**2 - 1))
        covariance = torch.linalg.inv_ex(system).inverse
        order = covariance.diagonal(dim1=1, dim2=2).argsort(1)
        centre = (covariance @ matched[..., None])[..., 0].gather(1, order)
        rows = torch.arange(len(gram), device=gram.device)[:, None]
        root = torch.linalg.cholesky_ex(
            covariance[rows[..., None], order[..., None], order[:, None]]
        ).L
        levels = _levels(max(axes, key=lambda own: own.bits), gram)

        # Each branch holds its choices so far, and the conditional means of the axes to come.
        branches, cost = centre[:, None], gram.new_zeros(len(gram), 1)
        for depth in range(len(axes)):
            step = (levels - branches[..., depth, None]) / root[:, depth, depth, None, None]
            unused = levels.abs() > count[order[:, depth], None, None]
            costs = (cost[..., None] + step**2).masked_fill(unused, torch.inf).flatten(1)
            cost, chosen = costs.topk(min(self.k, costs.shape[1]), 1, largest=False)
            move = step.flatten(1).gather(1, chosen)[..., None] * root[:, None, :, depth]
            branches = branches[rows, chosen // len(levels)] + move
        found = branches.round().gather(2, order.argsort(1)[:, None].expand_as(branches))
        log_p = (found * (matched[:, None] - found @ gram / 2)).sum(-1)
        # A level that no branch has is taken to be as likely as the worst branch.
        worst = log_p.masked_fill(cost.isinf(), torch.inf).amin(1, keepdim=True)
        log_p = log_p.masked_fill(cost.isinf(), -torch.inf)
        marginals = []
        for axis, own in enumerate(axes):
            level = ((found[..., axis] + own.levels - 1) / 2).long().clamp(0, own.levels - 1)
            marginals.append(worst.repeat(1, own.levels).scatter_reduce(1, level, log_p, "amax"))
        return found[rows[:, 0], log_p.argmax(1)], marginals
