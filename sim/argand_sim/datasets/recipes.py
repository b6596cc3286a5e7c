"""Recipes that have a waveform, and drawing OFDM frames from them."""

from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Generator, Tensor

from argand.errors import about, check_range
from argand.nn import power
from argand.settings import convert, read_toml
from argand.waveform import FrameLayout, load_waveform, preset_names
from argand.waveform.layout import MAX_ANTENNAS
from argand.waveform.nr.scheduled import NrCell
from argand_sim.channels import receive_grid
from argand_sim.datasets.common import CommonSettings
from argand_sim.datasets.responses import ChannelFamily, draw_from, synchronised
from argand_sim.datasets.transmitters import TransmitterFamily, radiate
from argand_sim.examples import Examples, Picked
from argand_sim.payloads import random_payloads
from argand_sim.radio.grids import fault_channels, fault_grids


class Settings(CommonSettings, kw_only=True):
    """The keys of a recipe that has a waveform."""

    waveform: str
    channel: list[ChannelFamily]
    radio_faults: bool = False
    transmitter: list[TransmitterFamily] = []  # noqa: RUF012 (msgspec copies it)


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


class Recipe:
    """A waveform, and the channels and SNRs to send it through. Paths are relative to the file.

    Args:
        table: the file's keys, if they have been read.
    """

    def __init__(self, path: Path, table: dict[str, Any] | None = None) -> None:
        self.table = table = table or read_toml(path)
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
            self.files = [path, *self.waveform.files, *settings.find_arrays(path.parent)]
            for family in settings.channel:
                family.draw(self.waveform, 1, self.antennas, Generator())  # fail now, if at all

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
