"""All that a layout fixes about fitting the channel, in NumPy. Every backend starts from it.

The unknowns are one function of frequency for each stream and time order. Those that the pilots
couple, such as streams under one cover code, form a group and are fitted jointly. Polynomials that
are orthogonal on a stream's pilots keep its orders apart whenever its pilot symbols use the same
bins.

In one tile, a group's pilots are y = X c + n, for its coefficients c. Under the broad spectrum,
c has the diagonal covariance B times the SNR. The eigenvectors U of B^1/2 X^H X B^1/2 give the
group's modes B^1/2 U, and a fit at any SNR only scales them: mode m keeps the share
snr gain_m / (1 + snr gain_m) of what the pilots show of it.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from argand.errors import ArgandError
from argand.phy.estimation.basis import TileShapes, Tiling, eigh, polynomials
from argand.waveform import FrameLayout

BROAD_ORDERS = np.array([1, 0.1, 0.01, 0.001])
"""The power of each time order under the broad spectrum."""
_SEEN = 0.02  # an order with less of its power on the pilots than this is not fitted
# The fit that measures the noise assumes the first of these SNRs that leaves it a residual. Lower
# ones would take too much signal for noise, which does more harm than seeing none.
_NOMINAL_SNRS = (1e4, 3e3, 1e3, 300, 100, 30, 10, 1e4)
_NOISE_SAMPLES = 0.5
_MOST_GRAM_VALUES = 2**23  # over all tiles and groups; each costs about 150 bytes


@dataclass(frozen=True, eq=False)
class PilotPattern:
    """One group's pilots in one tile, up to a scale. Regular pilots have only a few patterns.

    Attributes:
        gram: X^H X, [member * shape, member * shape].
        modes: [member * shape, mode].
        gain: [mode].
    """

    tile: TileShapes
    gram: np.ndarray
    modes: np.ndarray
    gain: np.ndarray


@lru_cache(256)
def _pattern(tile: TileShapes, coupling: bytes, powers: tuple[float, ...]) -> PilotPattern:
    """`coupling` is X^H X on each bin, [member, member, bin], and `powers` scale each one's B."""
    members, (width, shapes) = len(powers), tile.shapes.shape
    by_bin = np.real_if_close(np.frombuffer(coupling, complex)).reshape(members, members, 1, width)
    gram = ((tile.shapes.T * by_bin) @ tile.shapes).swapaxes(1, 2).reshape(members * shapes, -1)
    root = np.sqrt(np.outer(powers, tile.strength)).reshape(-1, 1)
    gain, axes = eigh(root * gram * root.T)
    return PilotPattern(tile, gram, root * axes, gain.clip(0))


def _groups(coupling: np.ndarray) -> np.ndarray:
    """[group, member]: the unknowns in the smallest equal groups that part no coupled ones."""
    count = len(coupling)
    reached = np.linalg.matrix_power(coupling | np.eye(count, dtype=bool), count)
    labels = reached.argmax(1)
    coupled = [np.flatnonzero(labels == label).tolist() for label in np.unique(labels)]
    for size in (size for size in range(1, count) if count % size == 0):
        groups: list[list[int]] = [[] for _ in range(count // size)]
        for members in sorted(coupled, key=len, reverse=True):
            min(groups, key=len).extend(members)
        if all(len(group) == size for group in groups):
            return np.array(groups)
    return np.arange(count)[None]


class PilotDesign:
    """Get one from `pilot_design`. Unknowns are numbered by stream, and then by order.

    Attributes:
        in_time: [stream, symbol, order]; polynomials that are orthogonal on each stream's pilots.
        orders: how many of them the pilots show.
        order_energy: [tile, stream, order]; the pilot energy that bears on each.
        rows: the symbols that have pilots.
        regressors: [stream, order, row, bin]; the pilots times each polynomial.
        uses: [row, bin]; how many tiles see each pilot.
        groups: [group, member]; the unknowns that are fitted jointly.
        patterns: [tile][group].
        pilot_scale, prior_scale: [group]; the factors that its patterns' X^H X and B lack.
        gain: [tile, group, mode]; at full scale.
        explained: the same shape; the share of each mode that the noise's fit takes for signal.
        noise_samples: the degrees of freedom that this leaves.
        even_in_time: [symbol, order]; polynomials orthogonal on all symbols, for soft decisions.
        to_even: [stream, even order, order]; `in_time` in terms of those.
        frame_energy: [stream]; the sum of E|x|^2 over the symbols, on a typical bin.
    """

    def __init__(self, layout: FrameLayout) -> None:
        self.tiling = tiling = Tiling(layout)
        self.rows = np.flatnonzero(layout.training.any((0, 2)))
        pilots = layout.training[:, self.rows, layout.band].astype(complex)
        energy = pilots.real**2 + pilots.imag**2
        by_symbol = np.zeros((layout.streams, layout.symbols))
        by_symbol[:, self.rows] = energy.sum(2)
        self.in_time = np.stack([polynomials(layout, weight) for weight in by_symbol])
        on_rows = self.in_time[:, self.rows]
        order_energy = np.einsum("snt,snv->tsv", energy[..., tiling.bins].sum(-1), on_rows**2)
        share = order_energy.sum(0) / order_energy.sum(0)[:, :1]
        self.orders = int((share.min(0) > _SEEN).cumprod().sum())
        self.order_energy = order_energy + 1e-6
        self.regressors = pilots[:, None] * on_rows.swapaxes(1, 2)[:, : self.orders, :, None]
        self.uses = pilots.any(0) * np.bincount(tiling.bins.ravel())
        self._find_patterns()

        for snr in _NOMINAL_SNRS:
            # Where a free fit would explain every pilot, its least likely shapes count as noise.
            self.explained = 1 - (1 + snr * self.gain) ** -2.0
            self.noise_samples = max(0.1, float(self.uses.sum() - self.explained.sum()))
            if self.noise_samples >= _NOISE_SAMPLES:
                break

        self.even_in_time = polynomials(layout, np.ones(layout.symbols))
        self.to_even = self.even_in_time.T @ self.in_time / layout.symbols
        known = layout.known[..., layout.band]
        by_bin = (known.real**2 + known.imag**2).sum(1) + layout.data[:, layout.band].sum(0)
        self.frame_energy = (by_bin**2).sum(1) / by_bin.sum(1)

    def _find_patterns(self) -> None:
        unknowns = self.regressors.reshape(-1, *self.regressors.shape[2:])
        by_bin = np.einsum("inb,jnb->ijb", unknowns.conj(), unknowns)
        peaks = abs(by_bin).max(2)
        self.groups = _groups(peaks > 1e-5 * np.sqrt(np.outer(peaks.diagonal(), peaks.diagonal())))
        self._check_size()
        self.pilot_scale = peaks.diagonal()[self.groups].max(1)
        powers = BROAD_ORDERS[self.groups % self.orders]
        self.prior_scale = powers.max(1)
        within = by_bin[self.groups[:, :, None], self.groups[:, None]]
        # Rounding, and adding zero to mend its sign, lets equal patterns have equal bytes.
        within = (within / self.pilot_scale[:, None, None, None]).round(12) + 0.0
        shares = [*map(tuple, powers / self.prior_scale[:, None])]
        tile, width = self.tiling.tile, self.tiling.width
        self.patterns = [
            [
                _pattern(tile, coupling[..., start : start + width].tobytes(), share)
                for coupling, share in zip(within, shares, strict=True)
            ]
            for start in self.tiling.starts
        ]
        gains = np.array([[pattern.gain for pattern in row] for row in self.patterns])
        self.gain = gains * (self.pilot_scale * self.prior_scale)[:, None]

    def _check_size(self) -> None:
        groups, members = self.groups.shape
        unknowns = members * self.tiling.tile.shapes.shape[1]
        values = len(self.tiling.starts) * groups * unknowns**2
        if values > _MOST_GRAM_VALUES:
            raise ArgandError(
                f"fitting these pilots takes tables of {values:,} values, and the limit is "
                f"{_MOST_GRAM_VALUES:,}; make the streams' pilots orthogonal, or the prefix shorter"
            )


pilot_design = lru_cache(256)(PilotDesign)
