"""The classical estimator: least squares at the pilots, and linear interpolation between them."""

import numpy as np
import torch
from torch import Tensor, nn

from argand.errors import ArgandError
from argand.phy.estimation.kernel_estimator import ChannelEstimate
from argand.phy.estimation.regression import PilotRegression
from argand.phy.tables import Tables
from argand.waveform import FrameLayout

_NEIGHBOURS = 256  # searched for pilots that separate streams
_NOVELTY = 0.5  # how far a neighbour's pilots must point away from those already taken


def _least_squares(
    training: np.ndarray, stream: int, paired: bool
) -> list[tuple[int, int, np.ndarray, np.ndarray]]:
    """For each of a stream's pilots: symbol, bin, and the elements and weights that estimate it.

    Where streams share a pilot, the channel is taken as equal on the nearest elements that tell
    them apart. That undoes a cover code in time or in frequency, and is y / x where there is none.
    `paired` pilots have a cover code along frequency, which is undone even for a lone stream.
    Ties between neighbours are broken both ways and averaged, so that a slope causes no bias.
    """
    symbol, position = np.nonzero(training[stream])
    vectors = training[:, symbol, position].T
    flat = symbol * training.shape[2] + position
    estimates = []
    for pilot, vector in enumerate(vectors):
        choices = [[pilot]]
        if np.count_nonzero(vector) == 1 and paired:
            distance = abs(position - position[pilot]) + flat.max() * (symbol != symbol[pilot])
            choices = [np.lexsort([way * flat, distance])[:2].tolist() for way in (1, -1)]
        elif np.count_nonzero(vector) > 1:
            distance = abs(symbol - symbol[pilot]) + abs(position - position[pilot])
            orders = (np.lexsort([way * flat, distance]) for way in (1, -1))
            choices = [_separating(vectors, order[:_NEIGHBOURS]) for order in orders]
        weights = np.concatenate([np.linalg.pinv(vectors[taken])[stream] for taken in choices])
        elements = flat[np.concatenate(choices)]
        estimates.append(
            (int(symbol[pilot]), int(position[pilot]), elements, weights / len(choices))
        )
    return estimates


def _separating(vectors: np.ndarray, candidates: np.ndarray) -> list[int]:
    """The first of the candidates, and as many more as tell apart the streams that share it."""
    taken = [int(candidates[0])]
    first = vectors[candidates[0]]
    for other in candidates[1:]:
        weakest = np.linalg.svd(vectors[[*taken, other]], compute_uv=False)[-1]
        if not vectors[other, first == 0].any() and weakest > _NOVELTY * abs(first).max():
            taken.append(int(other))
        if len(taken) == np.count_nonzero(first):
            return taken
    raise ArgandError("least squares cannot separate this layout's pilots; use a kernel estimator")


def _interpolation(known_at: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices and weights, [count, 2] each, that interpolate linearly and hold beyond the ends."""
    place = np.interp(np.arange(count), known_at, np.arange(known_at.size))
    below = place.astype(int)
    index = np.stack([below, np.minimum(below + 1, known_at.size - 1)], 1)
    return index, np.stack([1 - (place - below), place - below], 1)


class _StreamEstimator(Tables):
    """One stream's estimate: a sparse linear map to each pilot time and a dense one from there."""

    index: Tensor
    weight: Tensor
    in_time: Tensor
    error_var: Tensor

    def __init__(self, layout: FrameLayout, stream: int) -> None:
        super().__init__()
        training = layout.training[..., layout.band].astype(complex)
        bins = training.shape[2]
        # Training symbols with no data between them count as one time, and are averaged.
        has_data = np.asarray(layout.data.any(1))
        epoch = np.cumsum(has_data | np.r_[False, has_data[:-1]])
        found: dict[int, dict[int, list[tuple[np.ndarray, np.ndarray]]]] = {}
        estimates = _least_squares(training, stream, layout.paired_pilots)
        for symbol, position, elements, weights in estimates:
            found.setdefault(epoch[symbol], {}).setdefault(position, []).append((elements, weights))

        terms = max(sum(len(w) for _, w in one) for time in found.values() for one in time.values())
        index: np.ndarray = np.zeros((len(found), bins, 2, terms), int)
        weight: np.ndarray = np.zeros(index.shape, np.complex64)
        for row, by_bin in enumerate(found.values()):
            positions = np.array(sorted(by_bin))
            pilot_index = np.zeros_like(index[0, :, 0])
            pilot_weight = np.zeros_like(weight[0, :, 0])
            for place, position in enumerate(positions):
                elements, weights = map(np.concatenate, zip(*by_bin[position], strict=True))
                pilot_index[place, : elements.size] = elements
                pilot_weight[place, : elements.size] = weights / len(by_bin[position])
            sides, shares = _interpolation(positions, bins)
            index[row] = pilot_index[sides]
            weight[row] = pilot_weight[sides] * shares[..., None]
        index, weight = index.reshape(len(found), bins, -1), weight.reshape(len(found), bins, -1)

        pilot_symbols = np.flatnonzero(training[stream].any(1))
        times = np.array([pilot_symbols[epoch[pilot_symbols] == time].mean() for time in found])
        in_time = np.stack(
            [np.interp(np.arange(layout.symbols), times, row) for row in np.eye(len(times))], 1
        )
        same_element = index[..., None] == index[..., None, :]
        noise_gain = np.einsum("tbi,tbij,tbj->tb", weight, same_element, weight.conj()).real
        self.keep(
            index=index,
            weight=weight,
            in_time=in_time.astype(np.complex64),
            error_var=(in_time**2 @ noise_gain).astype(np.float32),
        )

    def forward(self, y: Tensor) -> Tensor:
        # Linear interpolation is poor on a phase ramp, so the stream's mean delay is taken out.
        rough = self._at_pilot_times(y)
        slope = (rough[..., 1:] * rough[..., :-1].conj()).sum((1, 2, 3), keepdim=True).angle()
        ramp = torch.exp(1j * slope * torch.arange(y.shape[-1], device=y.device))
        return self.in_time @ (self._at_pilot_times(y * ramp.conj()) * ramp)

    def _at_pilot_times(self, y: Tensor) -> Tensor:
        return (y.flatten(2)[..., self.index] * self.weight).sum(-1)


class LeastSquaresEstimator(nn.Module):
    """h = y / x at the pilots, with cover codes undone, interpolated in frequency and then time.

    Its error variance counts the noise that it lets through, not what interpolation misses.
    """

    def __init__(self, layout: FrameLayout) -> None:
        super().__init__()
        self.regression = PilotRegression(layout)  # only to measure the noise
        self.streams = nn.ModuleList(_StreamEstimator(layout, s) for s in range(layout.streams))

    def forward(self, y: Tensor) -> ChannelEstimate:
        """Estimate the channel from grids y [frame, rx, symbol, bin]."""
        error_var = torch.stack([stream.get_buffer("error_var") for stream in self.streams])
        return ChannelEstimate(
            torch.stack([stream(y) for stream in self.streams], 2),
            error_var.repeat(len(y), 1, 1, 1),
            self.regression.noise(y, self.regression.match(y)).to(torch.cfloat),
            self.regression.noise_samples,
        )
