"""What recipes with and without a waveform share."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Generator

from argand.errors import check_choice, check_range
from argand_sim.datasets.responses import Span, ends
from argand_sim.placing import CPU


class CommonSettings(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """The keys that every recipe file has."""

    channel: list[Any]
    snr_db: Span
    antennas: int | None = None
    normalise: bool = False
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
        for end in ends(self.snr_db):
            check_range("snr_db", end, -50, 100)

    @property
    def shards(self) -> int:
        return -(-self.frames // self.frames_per_shard)

    def frames_of(self, shard: int) -> range:
        """The numbers of one shard's frames."""
        return range(self.frames)[shard * self.frames_per_shard :][: self.frames_per_shard]

    def find_arrays(self, folder: Path) -> list[Path]:
        """Make the channels' files absolute, from this folder, and return them."""
        tables = [table for table in self.channel if table.file is not None]
        for table in tables:
            table.file = str((folder / table.file).absolute())
        return [Path(table.file) for table in tables]


def generator(*numbers: int, device: torch.device = CPU) -> Generator:
    """A random generator seeded by these numbers. Different numbers give independent streams."""
    return Generator(device).manual_seed(int(np.random.SeedSequence(numbers).generate_state(1)[0]))
