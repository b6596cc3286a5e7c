"""Training a detector on flat channels, which it is told."""

from collections.abc import Mapping

import torch
from torch import Generator, Tensor

from argand.models.networks import Networks
from argand.waveform import Constellation
from argand_sim.datasets.flat import observation_of, side_by_side
from argand_sim.training.losses import detector_loss
from argand_sim.training.material import DETECTOR_SYMBOLS, Draw, Material

_LEAST_FRAMES = 32  # in a batch, however many vectors each has


class FlatMaterial(Material):
    """Frames of plain y = H x + n."""

    limit = "data with no waveform has no pilots or grid, so it trains only a detector"

    def __init__(
        self,
        networks: Networks,
        device: torch.device,
        constellation: Constellation,
        draw: Draw,
        about: Mapping[str, object],
    ) -> None:
        self.networks, self.device, self.draw, self.about = networks, device, draw, about
        self.constellation = constellation
        _, streams, vectors = draw(1, Generator(), False).examples.x.shape
        self.frames = max(_LEAST_FRAMES, DETECTOR_SYMBOLS // (streams * vectors))
        self.vectors = min(vectors, DETECTOR_SYMBOLS // (streams * self.frames))

    def detector_loss(self, rng: Generator, held_out: bool) -> Tensor:
        examples = self.draw(self.frames, rng, held_out).examples.to(self.device)
        some = torch.randperm(examples.x.shape[-1], generator=rng)[: self.vectors]
        examples = examples._replace(y=examples.y[..., some], x=examples.x[..., some])
        seen = observation_of(examples, self.constellation)
        return detector_loss(self.networks.detector, seen, side_by_side(examples.x), rng)
