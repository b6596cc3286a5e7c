"""A transmitting radio's faults: an I/Q image, carrier leakage, and an amplifier.

With the drive p = |u|^2 / backoff, the amplifiers are:

    rapp                u (1 + p^smoothness)^(-1 / (2 smoothness))         Rapp, 1991
    saleh               u / (1 + p / 4), which folds back past p = 4      Saleh, 1981
    memory-polynomial   u (1 - 0.25 p + 0.025 p^2) up to its peak at p = 2, with taps on the past

Each reaches a greatest amplitude near the square root of the backoff, and turns the phase by up to
`am_pm_deg` as it compresses.
"""

import cmath
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from argand.errors import check_choice, check_range
from argand.nn import power

AMPLIFIERS = ("linear", "rapp", "saleh", "memory-polynomial")
OVERSAMPLING = 4
_TAP_SAMPLES = 2  # between the memory's taps, at the raised rate
MEMORY_SAMPLES = 2 * _TAP_SAMPLES


@dataclass(frozen=True, kw_only=True)
class TransmitterFaults:
    """The settings of a faulty transmitter, which docs/radios.md describes."""

    amplifier: str = "rapp"
    backoff_db: float = 6.0
    smoothness: float = 2.0
    am_pm_deg: float = 0.0
    memory: float = 0.2
    image_db: float = -math.inf
    leakage_db: float = -math.inf
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("amplifier", self.amplifier, AMPLIFIERS)
        check_range("backoff_db", self.backoff_db, -20, 100)
        check_range("smoothness", self.smoothness, 0.5, 20)
        check_range("am_pm_deg", self.am_pm_deg, -180, 180)
        check_range("memory", self.memory, 0, 1)
        check_range("image_db", self.image_db, -math.inf, 0)
        check_range("leakage_db", self.leakage_db, -math.inf, 20)
        check_range("seed", self.seed, 0, 2**62)

    def apply(self, u: Tensor) -> Tensor:
        """Distort u [..., sample], which has unit power and is oversampled. Its ends are joined."""
        draws = torch.rand(5, generator=torch.Generator().manual_seed(self.seed), device="cpu")
        image, leakage, *taps = (cmath.exp(2j * math.pi * draw) for draw in draws.tolist())
        u = (
            u
            + 10 ** (self.image_db / 20) * image * u.conj()
            + 10 ** (self.leakage_db / 20) * leakage
        )
        return u if self.amplifier == "linear" else self._amplify(u, taps)

    def mean_gain(self) -> complex:
        """The part of the output that lies along an OFDM signal of unit power (Bussgang, 1952)."""
        rng, bins = torch.Generator().manual_seed(0), 2**14
        spectrum = torch.randn(bins, dtype=torch.cfloat, generator=rng, device="cpu").sgn()
        spectrum = torch.nn.functional.pad(spectrum, (0, (OVERSAMPLING - 1) * bins)).roll(
            -bins // 2
        )
        u = torch.fft.ifft(spectrum / bins**0.5, norm="forward")
        return complex((self.apply(u) * u.conj()).mean())

    def _amplify(self, u: Tensor, taps: list[complex]) -> Tensor:
        drive = power(u) / 10 ** (self.backoff_db / 10)
        turned = u * torch.exp(1j * math.radians(self.am_pm_deg) * drive / (1 + drive))
        if self.amplifier == "rapp":
            return (
                turned * (1 + drive.double() ** self.smoothness).pow(-0.5 / self.smoothness).float()
            )
        if self.amplifier == "saleh":
            return turned / (1 + drive / 4)
        held = drive.clamp(max=2)
        gain = (1 - 0.25 * held + 0.025 * held**2) * (2 / drive.clamp(min=2)).sqrt()
        added = turned * gain - u
        last, earlier = (added.roll(n * _TAP_SAMPLES, -1) for n in (1, 2))
        sag = u * (gain.roll(_TAP_SAMPLES, -1) - gain)  # the supply follows the envelope late
        past = taps[0] * (last - added) + 0.5 * taps[1] * (earlier - added) + taps[2] * sag
        return u + added + self.memory * past


def distort_grids(
    x: Tensor, subcarriers: Tensor, used_bins: int, faults: TransmitterFaults
) -> Tensor:
    """What is sent for x [..., symbol, bin], with the mean gain on the signal taken out again."""
    size = 2 * OVERSAMPLING * (int(subcarriers.abs().max()) + 1)
    spectrum = x.new_zeros(*x.shape[:-1], size).index_copy(-1, subcarriers % size, x)
    u = torch.fft.ifft(spectrum / used_bins**0.5, norm="forward")
    sent = torch.fft.fft(faults.apply(u), norm="forward")[..., subcarriers % size]
    gain = (sent * x.conj()).sum((-2, -1), keepdim=True) / power(x).sum((-2, -1), keepdim=True)
    return sent / gain
