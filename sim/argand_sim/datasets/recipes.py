"""Recipe files, and drawing frames from them."""

from pathlib import Path
from typing import NamedTuple, cast

import msgspec
import numpy as np
import torch
from torch import Generator, Tensor

from argand.errors import about, check_choice, check_range
from argand.nn import power
from argand.settings import convert, read_toml
from argand.waveform import FrameLayout, load_waveform, preset_names
from argand.waveform.layout import MAX_ANTENNAS
from argand.waveform.nr.scheduled import NrCell
from argand_sim.channels import receive_grid
from argand_sim.datasets.responses import ChannelFamily, Span, draw_from, ends, synchronised
from argand_sim.datasets.transmitters import TransmitterFamily, radiate
from argand_sim.examples import Examples, Picked
from argand_sim.payloads import random_payloads
from argand_sim.placing import CPU
from argand_sim.radio.grids import fault_channels, fault_grids


class Settings(msgspec.Struct, forbid_unknown_fields=True):
    """The keys of a recipe file."""

    waveform: str
    channel: list[ChannelFamily]
    snr_db: Span
    antennas: int | None = None
    normalise: bool = False
    radio_faults: bool = False
    transmitter: list[TransmitterFamily] = []
    frames: int = 1000
    frames_per_shard: int = 250
    seed: int = 0
    version: int = 1

    def __post_init__(self) -> None:
        check_choice("version", self.version, [1])
        check_range("the number of channel tables", len(self.channel), 1, 100)
        check_range("frames", self.frames, 1, 10**9)
        check_range("frames_per_shard", self.frames_per_shard, 1, 10**5)
        check_range("the number of shards", self.frames / self.frames_per_shard, 0, 10**5)
        check_range("seed", self.seed, 0, 2**32)
        for end in self.snr_db if isinstance(self.snr_db, tuple) else [self.snr_db]:
            check_range("snr_db", end, -50, 100)


class Sent(NamedTuple):
    """Frames before the noise. `x` and `h` are as in `Examples`.

    `radiated` is x as its transmitters distort it, and `models` names each channel. `faulty` is the
    layout, if radio faults are to be added with the noise.
    """

    payloads: list[bytes]
    x: Tensor
    radiated: Tensor
    h: Tensor
    snr_db: Tensor
    models: list[str]
    faulty: FrameLayout | None = None

    def received(self, rng: Generator) -> Examples:
        """Form y = H x + n at each frame's SNR, and add any radio faults."""
        noise_power = (10 ** (-self.snr_db / 10)).float()
        y = receive_grid(self.h, self.radiated, noise_power[:, None, None, None], rng)
        y = fault_grids(y, self.faulty, rng) if self.faulty else y
        return Examples(y, self.x, self.h, noise_power)


def generator(*numbers: int, device: torch.device = CPU) -> Generator:
    """A random generator seeded by these numbers. Different numbers give independent streams."""
    return Generator(device).manual_seed(int(np.random.SeedSequence(numbers).generate_state(1)[0]))


class Recipe:
    """A waveform, and the channels and SNRs to send it through. Paths are relative to the file."""

    def __init__(self, path: Path) -> None:
        self.table = table = read_toml(path)
        with about(str(path)):
            self.settings = settings = cast(Settings, convert(table, Settings))
            name = settings.waveform
            self.waveform = load_waveform(name if name in preset_names() else path.parent / name)
            streams = self.waveform.streams
            if isinstance(self.waveform, NrCell):
                self._sendings = dict(self.waveform.sendings())
                check_range(
                    "with these grants, frames", settings.frames, 1, max(self._sendings) + 1
                )
            self.antennas = streams if settings.antennas is None else settings.antennas
            check_range("antennas", self.antennas, self.waveform.layout.streams, MAX_ANTENNAS)
            self.files = [path, *self.waveform.files]
            for family in settings.channel:
                if family.file is not None:
                    self.files.append(path.parent / family.file)
                    family.file = str(self.files[-1].absolute())
                family.draw(self.waveform, 1, self.antennas, Generator())  # fail now, if at all

    @property
    def snr_range_db(self) -> tuple[float, float]:
        return ends(self.settings.snr_db)

    @property
    def batch_frames(self) -> int:
        """How many frames to draw at once, which bounds the memory that their channels take."""
        values = self.antennas * self.waveform.streams * self.waveform.layout.data.size
        return min(32, max(1, 2**21 // values))

    def draw(self, count: int, rng: Generator, first_frame: int = 0) -> Sent:
        """Draw payloads, channels and SNRs for `count` frames, numbered from `first_frame`."""
        waveform = self.waveform
        layout = self.waveform.layout
        families = self.settings.channel
        choice = torch.randint(len(families), (count,), generator=rng)
        shape = (self.antennas, waveform.streams, layout.symbols, layout.subcarriers.size)
        h = torch.empty(count, *shape, dtype=torch.cfloat)
        chosen, counts = choice.unique(return_counts=True)
        for number, frames in zip(chosen.tolist(), counts.tolist(), strict=True):
            h[choice == number] = families[number].draw(waveform, frames, self.antennas, rng)
        if self.settings.normalise:
            for user_h in h.split(waveform.user_streams, 2):
                user_h *= (power(user_h).mean((1, 2, 3, 4), keepdim=True) + 1e-30).rsqrt()
        payloads, x = self._sent(count, rng, first_frame)
        snr_db = draw_from(self.settings.snr_db, count, rng)
        models = [families[n].model for n in choice.tolist()]
        faulty = layout if self.settings.radio_faults else None
        h = synchronised(fault_channels(h, layout, rng) if faulty else h, layout)
        numbers = np.arange(first_frame, first_frame + count)
        radiated = radiate(x, waveform, numbers, self.settings.transmitter, rng)
        return Sent(payloads, x, radiated, h, snr_db, models, faulty)

    def _sent(self, count: int, rng: Generator, first_frame: int) -> tuple[list[bytes], Tensor]:
        """Each frame's payload, and x."""
        waveform, layout = self.waveform, self.waveform.layout
        if isinstance(waveform, NrCell):
            slots = [self._slot(waveform, first_frame + n) for n in range(count)]
            return [each for each, _ in slots], torch.as_tensor(np.stack([x for _, x in slots]))
        data = torch.randint(256, (count, waveform.payload_bytes), generator=rng, dtype=torch.uint8)
        payloads = [row.tobytes() for row in data.numpy(force=True)]
        x = layout.fill(waveform.encode(payloads, first_frame))[..., layout.band]
        return payloads, torch.as_tensor(x)

    def _slot(self, cell: NrCell, number: int) -> tuple[bytes, np.ndarray]:
        """A block's bytes follow from its number, as it may be sent again in another shard."""
        sendings = self._sendings.get(number, [])
        payloads = [
            random_payloads(pusch.codeword.block.payload_bytes, self.settings.seed)(block)
            for pusch, block in sendings
        ]
        return b"".join(payloads), cell.slot_grid([pusch for pusch, _ in sendings], payloads)

    def pick(self, count: int, rng: Generator, held_out: bool) -> Picked:
        """Draw fresh frames for training. None is ever reused, so `held_out` has no effect."""
        return Picked(self.draw(count, rng).received(rng), [*range(count)])
