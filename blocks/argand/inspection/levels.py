"""Each antenna's level, DC and clipping, over a stream of any length."""

import numpy as np

# The rows of what can clip: I, -I, Q and -Q, and then the magnitude.
_I_AND_Q = slice(4)
_MAGNITUDE = 4


def decibels(power: np.ndarray | float) -> np.ndarray:
    """10 log10 of a power. Zero gives -inf, without a warning."""
    with np.errstate(divide="ignore"):
        return 10 * np.log10(power)


class Levels:
    """Running statistics of each antenna's samples.

    Powers are of I and Q together, so a tone of amplitude one is at 0 dBFS.

    Attributes:
        samples: per antenna.
        broken: [antenna]; how many were NaN or infinite.
    """

    def __init__(self, antennas: int) -> None:
        self.samples = 0
        self.broken = np.zeros(antennas, int)
        self._sum = np.zeros(antennas, complex)
        self._energy = np.zeros(antennas)
        self._rails = np.zeros((5, antennas))  # the largest I, -I, Q, -Q and magnitude
        self._on_rails = np.zeros((5, antennas), int)

    def add(self, values: np.ndarray) -> None:
        """Take in samples [time, antenna]. Those that are not finite count as zero."""
        finite = np.isfinite(values.T)
        x = np.where(finite, values.T, 0).astype(complex, order="C")
        self.samples = self.samples + x.shape[1]
        self.broken = self.broken + (~finite).sum(1)
        sides = np.stack([x.real, -x.real, x.imag, -x.imag, abs(x)])
        self._sum = self._sum + x.sum(1)
        self._energy = self._energy + (sides[_MAGNITUDE] ** 2).sum(1)
        rails = np.maximum(self._rails, sides.max(2, initial=0))
        self._on_rails *= rails <= self._rails * (1 + 1e-5)
        self._on_rails += (sides > rails[..., None] * (1 - 1e-5)).sum(2)
        self._rails = rails

    @property
    def dc(self) -> np.ndarray:
        """[antenna] complex; the mean sample."""
        return self._sum / max(1, self.samples)

    @property
    def power(self) -> np.ndarray:
        """[antenna]; the mean power, without the DC."""
        total = self._energy / max(1, self.samples)
        return np.where((rest := total - abs(self.dc) ** 2) > 1e-12 * total, rest, 0)

    @property
    def dead(self) -> np.ndarray:
        """[antenna] bool; whether the power is 25 dB or more below the strongest antenna's."""
        return self.power <= self.power.max() * 10**-2.5

    @property
    def peak(self) -> np.ndarray:
        """[antenna]; the largest |I| or |Q|."""
        return self._rails[_I_AND_Q].max(0)

    @property
    def clipped(self) -> np.ndarray:
        """[antenna]; the share of samples at the extreme of I, Q or magnitude.

        Every signal reaches each extreme once, so the first such sample does not count.
        """
        beyond = np.maximum(self._on_rails - 1, 0) * (self.power > 0)
        count = np.maximum(beyond[_I_AND_Q].sum(0), beyond[_MAGNITUDE])
        return np.minimum(count / max(1, self.samples), 1)
