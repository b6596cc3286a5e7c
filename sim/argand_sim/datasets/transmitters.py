"""A recipe's transmitters."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np
import torch
from torch import Generator, Tensor

from argand.errors import ArgandError
from argand.waveform import Waveform
from argand_sim.datasets.responses import Span, draw_from, ends
from argand_sim.radio.amplifiers import TransmitterFaults, distort_grids


class TransmitterFamily(msgspec.Struct, forbid_unknown_fields=True):
    """One `[[transmitter]]` table: the keys of `TransmitterFaults`, which may be ranges."""

    amplifier: str = TransmitterFaults.amplifier
    backoff_db: Span = TransmitterFaults.backoff_db
    smoothness: Span = TransmitterFaults.smoothness
    am_pm_deg: Span = TransmitterFaults.am_pm_deg
    memory: Span = TransmitterFaults.memory
    image_db: Span = -math.inf
    leakage_db: Span = -math.inf

    def __post_init__(self) -> None:
        for key, span in self._spans().items():
            if isinstance(span, tuple) and not np.isfinite(span).all():
                raise ArgandError(f"the range of {key} must have finite ends, got {[*span]}")
        for end in (0, 1):  # so that a value out of range is refused now
            values = {key: ends(span)[end] for key, span in self._spans().items()}
            TransmitterFaults(amplifier=self.amplifier, seed=0, **values)

    def draw(self, rng: Generator) -> TransmitterFaults:
        """One transmitter of the family."""
        values = {
            key: float(draw_from(span, 1, rng)) if isinstance(span, tuple) else span
            for key, span in self._spans().items()
        }
        seed = int(torch.randint(2**31, (), generator=rng))
        return TransmitterFaults(amplifier=self.amplifier, seed=seed, **values)

    def _spans(self) -> dict[str, Span]:
        return {key: getattr(self, key) for key in self.__struct_fields__ if key != "amplifier"}


def radiate(
    x: Tensor,
    waveform: Waveform,
    numbers: np.ndarray,
    families: Sequence[TransmitterFamily],
    rng: Generator,
) -> Tensor:
    """Send each frame and stream of x [frame, stream, symbol, bin] by a transmitter of its own."""
    if not families:
        return x
    layout = waveform.layout
    rotations = torch.as_tensor(waveform.rotations(numbers))[:, None]
    subcarriers = torch.as_tensor(layout.subcarriers)
    grids = (x * rotations).flatten(0, 1)
    choices = torch.randint(len(families), (len(grids),), generator=rng).tolist()
    sent = [
        distort_grids(grid, subcarriers, layout.used_bins, families[choice].draw(rng))
        for grid, choice in zip(grids, choices, strict=True)
    ]
    return torch.stack(sent).view_as(x) * rotations.conj()
