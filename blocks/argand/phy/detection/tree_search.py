"""Detectors that compare whole hypotheses: exact maximum likelihood, and K-best.

They are references, in plain PyTorch. Their soft symbols are each stream's matched filter output
once the best hypothesis's other streams are subtracted, so the nearest point is that hypothesis's.
"""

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
from argand.waveform.constellation import gray_signs

MAX_HYPOTHESES = 2**16
_SLAB_VALUES = 2**21


def _levels(bits: int, like: Tensor) -> Tensor:
    """The amplitudes of an axis that carries so many bits."""
    return torch.arange(1 - 2**bits, 2**bits, 2).to(like)


def _bit_llrs(log_p: Tensor, bits: int, exact: bool) -> Tensor:
    """One axis's log-likelihoods [vector, level] -> LLRs [vector, bit]."""
    # For each bit, the levels on which it is one, and then those on which it is zero.
    order = torch.from_numpy(gray_signs(bits).argsort(0).T).to(log_p.device)
    sides = log_p[:, order].unflatten(-1, (2, -1))
    return (sides.logsumexp(-1) if exact else sides.amax(-1)).diff()[..., 0]


class SearchDetector(nn.Module):
    """Searches the I and Q amplitudes of all streams. `axes` lists how many bits each carries."""

    exact: bool

    def effort(self, axes: list[int]) -> int:
        """The most values that `search` holds for one vector."""
        raise NotImplementedError

    def search(self, gram: Tensor, matched: Tensor, axes: list[int]) -> tuple[Tensor, list[Tensor]]:
        """Maximise matched . a - a . gram a / 2, over odd integers a [vector, axis].

        Returns the best a, and for each axis the log-likelihood of each level [vector, level].
        """
        raise NotImplementedError

    def forward(self, seen: Observation) -> Detection:
        y, _, noise_var, constellations, _ = seen
        gram, matched = (part.flatten(0, 1) for part in real_normal_equations(seen))
        axes = [bits for constellation in constellations for bits in constellation.axis_bits]
        most = max(axes)
        slab = max(1, _SLAB_VALUES // self.effort(axes))
        bests, llrs = [], []
        for part in zip(gram.double().split(slab), matched.double().split(slab), strict=True):
            best, log_ps = self.search(*part, axes)
            llr = best.new_zeros(*best.shape, most)
            for axis, (log_p, bits) in enumerate(zip(log_ps, axes, strict=True)):
                if bits:
                    llr[:, axis, :bits] = _bit_llrs(log_p, bits, self.exact)
            bests.append(best.float())
            llrs.append(llr.float())
        best, unit = torch.cat(bests), units(constellations, y)
        precision = gram.diagonal(dim1=1, dim2=2).clamp(min=MIN_INFORMATION * 2 * unit.min() ** 2)
        amplitude = best + (matched - (gram @ best[..., None])[..., 0]) / precision
        shape = (*noise_var.shape, len(constellations), 2)
        llr = torch.cat(llrs).view(*shape, most).mT.flatten(-2).movedim(1, -1)
        return Detection(
            torch.view_as_complex(unit * amplitude.view(shape)).mT,
            (unit**2 / precision.view(shape)).sum(-1).mT,
            llr[:, :, : max(constellation.bits for constellation in constellations)],
        )


class MaximumLikelihoodDetector(SearchDetector):
    """Exact soft bits, summed over every hypothesis; at most MAX_HYPOTHESES of them."""

    exact = True

    def effort(self, axes: list[int]) -> int:
        if (count := 2 ** sum(axes)) > MAX_HYPOTHESES:
            raise ArgandError(
                f"exact ML would try {count:,} hypotheses, and its limit is {MAX_HYPOTHESES:,}; "
                "use kbest or ep"
            )
        return count

    def search(self, gram: Tensor, matched: Tensor, axes: list[int]) -> tuple[Tensor, list[Tensor]]:
        every = torch.cartesian_prod(*(_levels(bits, gram) for bits in axes))
        pairs = (every[:, :, None] * every[:, None]).flatten(1)
        log_p = matched @ every.T - gram.flatten(1) @ pairs.T / 2
        best = every[log_p.argmax(1)]
        # Peel off one axis at a time; what is left is already summed over those before it.
        marginals, before = [], log_p[:, None]
        for bits in axes:
            split = before.flatten(1).unflatten(1, (2**bits, -1))
            marginals.append(split.logsumexp(2))
            before = split.logsumexp(1)
        return best, marginals


class KBestDetector(SearchDetector):
    """A breadth-first tree search that keeps the k best branches, with max-log soft bits."""

    exact = False

    def __init__(self, k: int = 64) -> None:
        super().__init__()
        self.k = k

    def effort(self, axes: list[int]) -> int:
        return self.k * max(len(axes), 2 ** max(axes))

    def search(self, gram: Tensor, matched: Tensor, axes: list[int]) -> tuple[Tensor, list[Tensor]]:
        # The LMMSE form of the metric guides the search, starting with the surest axis.
        count = gram.new_tensor([2**bits for bits in axes])
        system = gram + torch.diag(3 / (count**2 - 1).clamp(min=1e-3))
        covariance = torch.linalg.inv_ex(system).inverse
        order = covariance.diagonal(dim1=1, dim2=2).argsort(1)
        centre = (covariance @ matched[..., None])[..., 0].gather(1, order)
        rows = torch.arange(len(gram), device=gram.device)[:, None]
        root = torch.linalg.cholesky_ex(
            covariance[rows[..., None], order[..., None], order[:, None]]
        ).L
        levels = _levels(max(axes), gram)

        # Each branch holds its choices so far, and the conditional means of the axes to come.
        branches, cost = centre[:, None], gram.new_zeros(len(gram), 1)
        for depth in range(len(axes)):
            size = count[order[:, depth], None, None]
            # BPSK's Q has one level, at zero, which takes the place of +1.
            amplitudes = levels * (size > 1)
            unused = (levels > size) | (levels < 1 - size)
            step = (amplitudes - branches[..., depth, None]) / root[:, depth, depth, None, None]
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
        for axis, size in enumerate(2**bits for bits in axes):
            level = ((found[..., axis] + size - 1) / 2).long().clamp(0, size - 1)
            marginals.append(worst.repeat(1, size).scatter_reduce(1, level, log_p, "amax"))
        return found[rows[:, 0], log_p.argmax(1)], marginals
