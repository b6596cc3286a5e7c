"""Recipes with no waveform: plain y = H x + n on independent flat channels.

A frame is one matrix H [rx, stream], through which so many vectors x of uncoded symbols are sent.
"""

from pathlib import Path
from typing import Any, NamedTuple, cast

import msgspec
import torch
from torch import Generator, Tensor

from argand.errors import ArgandError, about, check_range
from argand.nn import power
from argand.phy.detection import Observation
from argand.settings import convert, read_toml
from argand.waveform import Constellation
from argand_sim.channels import ChannelModel, correlation_root, plane_waves
from argand_sim.datasets.common import CommonSettings
from argand_sim.datasets.responses import Span, check_model, draw_from, ends, load_array
from argand_sim.examples import Examples, Picked

MAX_STREAMS, MAX_ANTENNAS, MAX_VECTORS = 16, 64, 4096
_BATCH_VALUES = 2**19
_MOST_BATCH_VECTORS = 4096
_MOST_SHARD_VALUES = 2**27


class FlatChannels(msgspec.Struct, forbid_unknown_fields=True):
    """One `[[channel]]` table. The keys mean what those of `ChannelModel` do."""

    model: str
    k_factor_db: Span = 10.0
    correlation: Span = 0.0
    file: str | None = None

    def __post_init__(self) -> None:
        self.model = self.model.lower()
        check_model(self.model, ("awgn", "rayleigh", "rician"), self.file)
        for k_db, correlation in zip(ends(self.k_factor_db), ends(self.correlation), strict=True):
            ChannelModel(k_factor_db=k_db, correlation=correlation)
        if any(ends(self.correlation)) and self.model in ("awgn", "array"):
            raise ArgandError(f"correlation is for rayleigh and rician, and not {self.model}")

    def draw(self, count: int, antennas: int, streams: int, rng: Generator) -> Tensor:
        """[frame, rx, stream], with unit mean power on each link. Correlation is Kronecker's."""
        if self.file is not None:
            return _from_array(Path(self.file), count, antennas, streams, rng)
        if self.model == "awgn":
            return (
                ChannelModel(name="awgn")
                .draw(count, antennas, streams, rng)
                .amplitude[:, 0, ..., 0]
            )
        h = torch.randn(count, antennas, streams, dtype=torch.cfloat, generator=rng)
        low, high = ends(self.correlation)
        if high:
            correlation = draw_from(self.correlation, count if low < high else 1, rng).float()
            h = (
                correlation_root(correlation, antennas)
                @ h
                @ correlation_root(correlation, streams).mT
            )
        if self.model == "rayleigh":
            return h
        k_factor = 10 ** (draw_from(self.k_factor_db, count, rng).float()[:, None, None] / 10)
        direct = plane_waves(count, antennas, streams, rng)
        return (h + k_factor.sqrt() * direct) * (1 + k_factor).rsqrt()


def _from_array(path: Path, count: int, antennas: int, streams: int, rng: Generator) -> Tensor:
    """Where the file has axes of time or frequency too, each of their entries is a matrix."""
    h, _ = load_array(path)
    if h.shape[1] < antennas or h.shape[2] < streams:
        raise ArgandError(
            f"{path} has h shaped {[*h.shape]}, but this recipe needs [count, rx, stream] with at "
            f"least {antennas} antennas and {streams} streams"
        )
    h = h.reshape(*h.shape[:3], -1)
    matrix, entry = (torch.randint(h.shape[n], (count,), generator=rng).tolist() for n in (0, 3))
    return torch.as_tensor(h[matrix, :antennas, :streams, entry])


class FlatSettings(CommonSettings, kw_only=True):
    """The keys of a recipe that has no waveform."""

    streams: int
    modulation: str
    channel: list[FlatChannels]
    vectors: int = 1
    frames: int = 100_000
    frames_per_shard: int = 20_000


class FlatSent(NamedTuple):
    """Frames before the noise. `bits` is [frame, stream, bit, vector]; see also `Examples`."""

    bits: Tensor
    x: Tensor
    h: Tensor
    snr_db: Tensor

    def received(self, rng: Generator) -> Examples:
        """Form y = H x + n at each frame's SNR."""
        noise_power, clean = (10 ** (-self.snr_db / 10)).float(), self.h @ self.x
        noise = torch.randn(clean.shape, dtype=torch.cfloat, generator=rng)
        y = clean + noise_power.sqrt()[:, None, None] * noise
        return Examples(y, self.x, self.h, noise_power)


class FlatRecipe:
    """The sizes, channels and SNRs of such frames. The arguments are those of `Recipe`."""

    waveform = None

    def __init__(self, path: Path, table: dict[str, Any] | None = None) -> None:
        self.table = table = table or read_toml(path)
        with about(str(path)):
            self.settings = settings = cast(FlatSettings, convert(table, FlatSettings))
            self.streams = settings.streams
            self.antennas = self.streams if settings.antennas is None else settings.antennas
            check_range("streams", self.streams, 1, MAX_STREAMS)
            check_range("antennas", self.antennas, 1, MAX_ANTENNAS)
            check_range("vectors", settings.vectors, 1, MAX_VECTORS)
            self.constellation = Constellation.named(settings.modulation)
            self.constellations = (self.constellation,) * self.streams
            if "frames_per_shard" not in table:
                most = _MOST_SHARD_VALUES // (settings.vectors * (self.antennas + 2 * self.streams))
                settings.frames_per_shard = min(settings.frames_per_shard, most)
            self.files = [path, *settings.find_arrays(path.parent)]
            for family in settings.channel:
                family.draw(1, self.antennas, self.streams, Generator())  # fail now, if at all

    @property
    def batch_frames(self) -> int:
        """How many frames to draw at once, which bounds the memory that detecting them takes."""
        vectors = min(_MOST_BATCH_VECTORS, _BATCH_VALUES // (self.antennas * self.streams))
        return max(1, vectors // self.settings.vectors)

    def draw(self, count: int, rng: Generator, first_frame: int = 0) -> FlatSent:
        """Draw bits, channels and SNRs for `count` frames. Their numbers make no difference."""
        settings, bits = self.settings, self.constellation.bits
        choice = torch.randint(len(settings.channel), (count,), generator=rng)
        h = torch.empty(count, self.antennas, self.streams, dtype=torch.cfloat)
        for number, family in enumerate(settings.channel):
            if frames := int((choice == number).sum()):
                h[choice == number] = family.draw(frames, self.antennas, self.streams, rng)
        if settings.normalise:
            h *= (power(h).mean((1, 2), keepdim=True) + 1e-30).rsqrt()
        labels = torch.randint(2**bits, (count, self.streams, settings.vectors), generator=rng)
        sent_bits = (labels[:, :, None] >> torch.arange(bits).flip(0)[:, None] & 1).to(torch.uint8)
        x = torch.as_tensor(self.constellation.points)[labels]
        return FlatSent(sent_bits, x, h, draw_from(settings.snr_db, count, rng))

    def pick(self, count: int, rng: Generator, held_out: bool) -> Picked:
        """Draw fresh frames for training. None is ever reused, so `held_out` has no effect."""
        return Picked(self.draw(count, rng).received(rng), [*range(count)])


def observation_of(examples: Examples, constellation: Constellation) -> Observation:
    """Flat frames for a detector, as one frame whose elements are all of their vectors."""
    y, _, h, noise_power = examples
    assert h is not None and noise_power is not None
    h = h[..., None].expand(-1, -1, -1, vectors := y.shape[-1])
    noise_var = noise_power[:, None].expand(-1, vectors)
    y, h, noise_var = map(side_by_side, (y, h, noise_var))
    return Observation(y, h, noise_var, [constellation] * h.shape[2])


def side_by_side(values: Tensor) -> Tensor:
    """[frame, ..., vector] -> [1, ..., element]"""
    return values.movedim(0, -2).flatten(-2)[None]
