"""The channels that a recipe can name, as responses [frame, rx, stream, symbol, bin]."""

import math
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from scipy.constants import speed_of_light
from scipy.interpolate import CubicSpline
from torch import Generator, Tensor

from argand.errors import ArgandError, check_choice, check_range
from argand.nn import power
from argand.phy.ofdm.demodulator import best_lag, spill_table, spin
from argand.waveform import FrameLayout, Waveform
from argand.waveform.files import NPZ_ERRORS
from argand_sim.channels import MODELS, ChannelModel
from argand_sim.placing import CPU

SIONNA_MODELS = ("cdl-a", "cdl-b", "cdl-c", "cdl-d", "cdl-e", "umi", "uma")
_MAX_ARRAY_BYTES = 2**31
_CARRIER_HZ = 3.5e9  # for Sionna's models, where the waveform names none

Span = float | tuple[float, float]
"""One value, or a range that each frame draws from uniformly."""


def ends(span: Span) -> tuple[float, float]:
    """The lowest and highest value of a span."""
    return (min(span), max(span)) if isinstance(span, tuple) else (span, span)


def draw_from(span: Span, count: int, rng: Generator) -> Tensor:
    """Draw `count` values uniformly from a span."""
    low, high = ends(span)
    return low + (high - low) * torch.rand(count, generator=rng, dtype=torch.double)


def check_model(model: str, models: tuple[str, ...], file: str | None) -> None:
    """Refuse a `[[channel]]` table unless it names one of `models`, or an array with its file."""
    check_choice("the channel's model", model, (*models, "array"))
    if (model == "array") != (file is not None):
        raise ArgandError('a channel has a file when its model is "array", and only then')


class ChannelFamily(msgspec.Struct, forbid_unknown_fields=True):
    """One `[[channel]]` table. The keys of `ChannelModel` keep their meaning."""

    model: str
    delay_spread_ns: Span = 100.0
    doppler_hz: Span = 0.0
    k_factor_db: Span = 10.0
    correlation: Span = 0.0
    file: str | None = None

    def __post_init__(self) -> None:
        self.model = self.model.lower()
        check_model(self.model, (*MODELS, *SIONNA_MODELS), self.file)
        for extreme in zip(*map(ends, self._spans()), strict=True):
            _our_model("rayleigh", *extreme)

    def draw(self, waveform: Waveform, count: int, antennas: int, rng: Generator) -> Tensor:
        """Draw responses [frame, rx, stream, symbol, bin] for `count` frames.

        Users get independent channels, except that an array file supplies all streams together.
        """
        if self.file is not None:
            return _from_array(Path(self.file), waveform, count, antennas, rng)
        draw = self._sionna if self.model in SIONNA_MODELS else self._ours
        return torch.cat(
            [draw(waveform, count, antennas, n, rng) for n in waveform.user_streams], 2
        )

    def _spans(self) -> list[Span]:
        return [self.delay_spread_ns, self.doppler_hz, self.k_factor_db, self.correlation]

    def _ours(
        self, waveform: Waveform, count: int, antennas: int, streams: int, rng: Generator
    ) -> Tensor:
        settings = zip(
            *(draw_from(span, count, rng).tolist() for span in self._spans()), strict=True
        )
        paths = (
            _our_model(self.model, *setting).draw(1, antennas, streams, rng) for setting in settings
        )
        return torch.cat(
            [channel.on_grid(waveform.layout, waveform.sample_rate_hz) for channel in paths]
        )

    def _sionna(
        self, waveform: Waveform, count: int, antennas: int, streams: int, rng: Generator
    ) -> Tensor:
        """An uplink between rows of omnidirectional elements, cross-polarised in pairs."""
        try:
            from sionna.phy import config
            from sionna.phy.channel import gen_single_sector_topology, tr38901
        except ImportError:
            raise ArgandError(
                f'{self.model} needs Sionna; in Argand\'s folder, run pip install ".[sionna]"'
            ) from None
        layout = waveform.layout
        carrier_hz = waveform.carrier_frequency_hz or _CARRIER_HZ

        def row(elements: int) -> Any:
            form = (elements, "single", "V") if elements % 2 else (elements // 2, "dual", "cross")
            return tr38901.AntennaArray(1, *form, "omni", carrier_hz)

        config.device = "cpu"
        config.seed = int(torch.randint(2**31, (), generator=rng))
        slow, fast = (shift_hz * speed_of_light / carrier_hz for shift_hz in ends(self.doppler_hz))
        times = layout.symbols, layout.symbols * waveform.sample_rate_hz / layout.frame_samples
        with CPU:  # Sionna's rays are few, and only the response is made on a GPU
            if self.model.startswith("cdl"):
                speeds = {"min_speed": slow, "max_speed": fast}
                cdl = tr38901.CDL(
                    self.model[-1].upper(),
                    1e-9,
                    carrier_hz,
                    row(streams),
                    row(antennas),
                    "uplink",
                    **speeds,
                )
                rays = cdl(count, *times)
            else:
                losses = {"enable_pathloss": False, "enable_shadow_fading": False}
                kind = tr38901.UMi if self.model == "umi" else tr38901.UMa
                urban = kind(carrier_hz, "low", row(streams), row(antennas), "uplink", **losses)
                speeds = {"min_ut_velocity": slow, "max_ut_velocity": fast}
                urban.set_topology(*gen_single_sector_topology(count, 1, self.model, **speeds))
                rays = urban(*times)
        gains, delays_s = map(torch.as_tensor, rays)
        if self.model.startswith("cdl"):
            delays_s = delays_s * draw_from(self.delay_spread_ns, count, rng).view(-1, 1, 1, 1)
        frequencies_hz = torch.as_tensor(layout.subcarriers * waveform.spacing_hz)
        rotations = spin(-delays_s[:, 0, 0, :, None].double() * frequencies_hz)
        return torch.einsum("brspt,bpf->brstf", gains[:, 0, :, 0], rotations)


def _our_model(
    name: str, spread_ns: float, doppler_hz: float, k_db: float, correlation: float
) -> ChannelModel:
    return ChannelModel(
        name=name,
        delay_spread_s=spread_ns * 1e-9,
        doppler_hz=doppler_hz,
        k_factor_db=k_db,
        correlation=correlation,
    )


def load_array(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """A user's channels h [count, rx, stream, ...] at unit mean power, and any frequencies_hz."""
    if not path.is_file():
        raise ArgandError(f"the file of channels {path} does not exist")
    return _load_array(path, path.stat().st_mtime_ns)


@cache
def _load_array(path: Path, stamp: int) -> tuple[np.ndarray, np.ndarray | None]:
    try:
        if path.suffix == ".npy":
            check_range("its size in bytes", path.stat().st_size, 0, _MAX_ARRAY_BYTES)
            h = np.load(path, allow_pickle=False)
            frequencies_hz = None
        else:
            with np.load(path, allow_pickle=False) as arrays:
                size = sum(member.file_size for member in arrays.zip.infolist())
                check_range("its unpacked size in bytes", size, 0, _MAX_ARRAY_BYTES)
                h = arrays["h"]
                frequencies_hz = arrays.get("frequencies_hz")
        h = h.astype(np.complex64)
        if not 3 <= h.ndim <= 5:
            raise ValueError(f"h must be [count, rx, stream, ...], got {[*h.shape]}")
        if not h.size or not 0 < (level := np.mean(abs(h) ** 2)) < math.inf:
            raise ValueError("h must be finite, and not all zero")
    except NPZ_ERRORS as error:
        raise ArgandError(f"cannot read responses from {path}: {error}") from None
    return h / level**0.5, frequencies_hz


def _from_array(
    path: Path, waveform: Waveform, count: int, antennas: int, rng: Generator
) -> Tensor:
    layout = waveform.layout
    h, known_hz = load_array(path)
    if h.ndim == 3:
        raise ArgandError(f"with a waveform, h in {path} needs a last axis of frequency")
    h = h.reshape(*h.shape[:3], -1, h.shape[-1])
    wanted_hz = layout.subcarriers * waveform.spacing_hz
    bins = wanted_hz.size if known_hz is None else known_hz.size
    if (
        h.shape[1] < antennas
        or h.shape[2] < waveform.streams
        or h.shape[3:] not in ((1, bins), (layout.symbols, bins))
    ):
        raise ArgandError(
            f"{path} has responses shaped {h.shape}, but this recipe needs at least {antennas} "
            f"antennas and {waveform.streams} streams, 1 or {layout.symbols} symbols, "
            f"and {bins} bins"
        )
    h = h[torch.randint(len(h), (count,), generator=rng).tolist(), :antennas, : waveform.streams]
    if known_hz is not None:
        known_hz, order = np.unique(known_hz, return_index=True)
        if not known_hz[0] <= wanted_hz[0] <= wanted_hz[-1] <= known_hz[-1]:
            raise ArgandError(
                f"frequencies_hz in {path} must reach from {wanted_hz[0]:.0f} to "
                f"{wanted_hz[-1]:.0f}, counted from the carrier"
            )
        h = CubicSpline(known_hz, h[..., order], -1)(wanted_hz)
    return torch.as_tensor(h).to(torch.cfloat).expand(-1, -1, -1, layout.symbols, -1)


def synchronised(h: Tensor, layout: FrameLayout) -> Tensor:
    """Remove from h [frame, rx, stream, symbol, bin] the delay that a synchroniser would.

    Each frame gets the phase ramp over frequency that best fits its echoes into the cyclic prefix.
    """
    guard = layout.guard_samples
    taper = torch.hann_window(h.shape[-1] + 2, False)[1:-1]
    lags = np.arange(-guard, 2 * guard, max(1, guard // 16))
    probes = spin(torch.as_tensor(np.outer(layout.subcarriers, lags) / layout.fft_size))
    profile = power((h[..., layout.symbols // 2, :] * taper) @ probes).sum((1, 2))
    best = best_lag(profile, 0.002 * profile.amax(1), torch.as_tensor(spill_table(lags, guard)))
    return h * probes.T[best, None, None, None]
