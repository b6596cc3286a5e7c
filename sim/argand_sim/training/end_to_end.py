"""Training an end-to-end network, from nothing but received grids and the bits that were sent."""

from collections.abc import Mapping

import torch
from torch import Generator, Tensor, nn

from argand.errors import ArgandError
from argand.nn import bit_cross_entropy
from argand.phy.end_to_end import grid_of, soft_bits
from argand.phy.estimation.fitting import ChannelFitter
from argand.phy.estimation.least_squares import LeastSquaresEstimator
from argand.phy.grid import takes_two_inputs
from argand.waveform import Waveform
from argand_sim.datasets.bits import bit_signs
from argand_sim.training.losses import random_priors
from argand_sim.training.material import Draw, Material

_BATCH_ELEMENTS = 2**14


class NetworkMaterial(Material):
    """Frames of one waveform, as the network will get them in the receiver."""

    def __init__(
        self,
        network: nn.Module,
        device: torch.device,
        waveform: Waveform,
        draw: Draw,
        about: Mapping[str, object],
    ) -> None:
        self.network, self.device, self.draw, self.about = network, device, draw, about
        layout = waveform.layout
        self.fitter = ChannelFitter(waveform.format, LeastSquaresEstimator(layout)).to(device)
        self.frames = min(32, max(2, _BATCH_ELEMENTS // layout.data_elements))

    def network_loss(self, rng: Generator, held_out: bool) -> Tensor:
        """Cross-entropy in bits. A network that takes priors gets them on half of the frames."""
        y, x, *_ = self.draw(self.frames, rng, held_out).examples.to(self.device)
        with torch.no_grad():
            grid = grid_of(self.fitter, self.fitter(y))
        signs = bit_signs(grid.on_data(x), grid.constellations)
        prior = torch.zeros_like(signs)
        if takes_two_inputs(self.network):
            prior[::2] = random_priors(signs[::2], rng)
        llr = soft_bits(self.network, grid, prior)
        if torch.is_grad_enabled() and not llr.requires_grad:
            name = type(self.network).__name__
            raise ArgandError(f"the output of {name} does not depend on its parameters")
        return bit_cross_entropy(llr + prior, signs)
