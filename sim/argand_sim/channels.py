"""Fading channels as sums of moving rays, for grids and for sample streams alike.

    h(t, f) = sum over paths and rays of a exp(2j pi doppler t) exp(-2j pi f delay)

Every link from a stream to an antenna has unit mean power.
"""

import math
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from argand.errors import check_choice, check_range
from argand.phy.ofdm.demodulator import spin
from argand.waveform import FrameLayout
from argand_sim.tdl import TDL, Profile

MODELS = ("awgn", "rayleigh", "rician", *TDL, "random")
LONGEST_DELAY_SPREADS = 21  # no model has a later echo
_RAYS = 32
_RANDOM_PATHS = 20
_DIRECT_DOPPLER = 0.7  # of the maximum, as in TR 38.901 section 7.7.2


@dataclass(frozen=True)
class Paths:
    """A batch of channels, each defined for all time.

    Attributes:
        amplitude: [batch, path, rx, stream, ray] complex.
        doppler_hz: [batch, path, ray].
        delay_s: [batch, path].
    """

    amplitude: Tensor
    doppler_hz: Tensor
    delay_s: Tensor

    def gains(self, times_s: Tensor) -> Tensor:
        """Each path's complex gain at the given times: [batch, rx, stream, time, path]."""
        rotations = spin(self.doppler_hz.double()[..., None] * times_s)
        return torch.einsum("bprsm,bpmt->brstp", self.amplitude, rotations)

    def response(self, times_s: Tensor, frequencies_hz: Tensor) -> Tensor:
        """The frequency response h(t, f): [batch, rx, stream, time, frequency]."""
        rotations = spin(-self.delay_s.double()[..., None] * frequencies_hz)
        return torch.einsum("brstp,bpf->brstf", self.gains(times_s), rotations)

    def on_grid(self, layout: FrameLayout, sample_rate_hz: float) -> Tensor:
        """The response at each symbol's centre: [batch, rx, stream, symbol, bin of the band]."""
        times_s = (layout.body_starts + layout.fft_size / 2) / sample_rate_hz
        frequencies_hz = layout.subcarriers * (sample_rate_hz / layout.fft_size)
        return self.response(torch.as_tensor(times_s), torch.as_tensor(frequencies_hz))


@dataclass(frozen=True, kw_only=True)
class ChannelModel:
    """A family of channels to draw from.

    Attributes:
        name: `awgn` is fixed, with orthogonal streams. `rayleigh` and `rician` are flat.
            `tdl-a` to `tdl-e` are 3GPP's. `random` draws a new profile for each channel, with
            a direct path in a third of them and rays that may all come from one side.
        delay_spread_s: RMS, for the multipath models.
        doppler_hz: the largest shift. Except in `random`, the spectrum is Jakes's.
        k_factor_db: direct over scattered power, for `rician`.
        correlation: between neighbouring antennas at either end; it falls as a power of distance.
    """

    name: str = "tdl-a"
    delay_spread_s: float = 100e-9
    doppler_hz: float = 0.0
    k_factor_db: float = 10.0
    correlation: float = 0.0

    def __post_init__(self) -> None:
        check_choice("the channel", self.name, MODELS)
        check_range("the delay spread in seconds", self.delay_spread_s, 0, 1e-3)
        check_range("the Doppler shift in Hz", self.doppler_hz, 0, 1e6)
        check_range("the K-factor in dB", self.k_factor_db, -100, 100)
        check_range("the correlation", self.correlation, 0, 0.999)

    def draw(self, batch: int, antennas: int, streams: int, rng: Generator) -> Paths:
        """Draw `batch` independent channels, with unit mean power on every link."""

        def uniform(*shape: int) -> Tensor:
            return torch.rand(batch, *shape, generator=rng)

        if self.name == "awgn":
            cycles = torch.outer(torch.arange(antennas), torch.arange(streams)) / max(
                antennas, streams
            )
            fixed = spin(cycles)[None, None, :, :, None].expand(batch, -1, -1, -1, -1)
            return Paths(fixed, torch.zeros(batch, 1, 1), torch.zeros(batch, 1))

        # Path 0 is the direct one, and may have no power.
        delay, share = self._profile(batch, rng)
        paths = delay.shape[1]
        amplitude = spin(uniform(paths, antennas, streams, _RAYS)) / _RAYS**0.5
        if self.correlation:
            correlation = torch.tensor(self.correlation)
            mixers = [correlation_root(correlation, size) for size in (antennas, streams)]
            amplitude = torch.einsum("ri,sj,bpijm->bprsm", *mixers, amplitude)
        amplitude[:, 0] = 0
        amplitude[:, 0, :, :, 0] = plane_waves(batch, antennas, streams, rng)

        # One ray in each equal sector, so that a single long draw has the model's spectrum too.
        angle = math.pi * (torch.arange(_RAYS) + uniform(paths, _RAYS)) / _RAYS
        if self.name == "random":
            sector = (2 * uniform(1, 1)).clamp(max=1)
            angle = angle * sector + math.pi * (1 - sector) * uniform(paths, 1)
        doppler = angle.cos()
        doppler[:, 0] = (math.pi * uniform(1)).cos() if self.name == "random" else _DIRECT_DOPPLER
        amplitude = amplitude * share.sqrt()[..., None, None, None]
        return Paths(amplitude, self.doppler_hz * doppler, self.delay_spread_s * delay)

    def _profile(self, batch: int, rng: Generator) -> tuple[Tensor, Tensor]:
        """Delays over the delay spread, and shares of the power: [batch, path] each."""
        if self.name == "random":
            return _random_profile(batch, rng)
        flat = Profile([(0.0, 0.0)], self.k_factor_db if self.name == "rician" else None)
        taps, direct_db = TDL.get(self.name, flat)
        delay, level_db = torch.tensor(
            [(0.0, -math.inf if direct_db is None else direct_db), *taps]
        ).T
        share = 10 ** (level_db / 10)
        return delay.expand(batch, -1), (share / share.sum()).expand(batch, -1)


def correlation_root(correlation: Tensor, size: int) -> Tensor:
    """[..., size, size]: the Cholesky factor of the matrix correlation^|i - j|, in closed form."""
    ratio, place = correlation[..., None, None], torch.arange(size)
    decay = (ratio ** (place[:, None] - place).clamp(min=0)).tril()
    return (decay * torch.where(place > 0, (1 - ratio**2).sqrt(), 1)).to(torch.cfloat)


def plane_waves(batch: int, antennas: int, streams: int, rng: Generator) -> Tensor:
    """[batch, rx, stream]: a direct path between half-wavelength arrays, at random angles."""
    arrival, departure = (math.pi * torch.rand(batch, 2, 1, 1, generator=rng)).cos().unbind(1)
    cycles = (arrival * torch.arange(antennas)[:, None] + departure * torch.arange(streams)) / 2
    return spin(cycles + torch.rand(batch, 1, 1, generator=rng))


def _random_profile(batch: int, rng: Generator) -> tuple[Tensor, Tensor]:
    """Two to twenty shadowed echoes that die away at a random rate, with unit RMS delay spread."""
    count, decay, direct, strength = torch.rand(4, batch, 1, generator=rng)
    delay = torch.rand(batch, 1 + _RANDOM_PATHS, generator=rng) ** 1.5
    delay[:, :2] = 0
    level_db = 4 * torch.randn(delay.shape, generator=rng) - 35 * decay * delay
    share = 10 ** (level_db / 10) * (
        torch.arange(delay.shape[1]) <= 2 + count * (_RANDOM_PATHS - 1)
    )
    share[:, :1] = share[:, 1:].sum(1, keepdim=True) * (direct < 1 / 3) * 10 ** (1.5 * strength)
    share /= share.sum(1, keepdim=True)
    delay = delay * (share > 0)
    spread = (
        (share * (delay - (share * delay).sum(1, keepdim=True)) ** 2).sum(1, keepdim=True).sqrt()
    )
    # A faint late echo would otherwise be stretched without bound to reach the spread.
    return (delay / spread.clamp(min=1e-6)).clamp(max=LONGEST_DELAY_SPREADS), share


def receive_grid(h: Tensor, x: Tensor, noise_var: Tensor | float, rng: Generator) -> Tensor:
    """y = H x + n, for h [batch, rx, stream, ...] and x [batch, stream, ...]."""
    clean = (h * x[:, None]).sum(2)
    return clean + noise_var**0.5 * torch.randn(clean.shape, dtype=torch.cfloat, generator=rng)
