"""An end-to-end receiver of your own: a small complex CNN from the received grid to soft bits.

argand train datasets/indoor-2x2.toml --code examples/grid_network.py --network GridCnn \
    -o grid.safetensors
argand receive air.sigmf-meta -w burst-2x2 --code examples/grid_network.py \
    --receiver grid.safetensors
"""

import torch
from torch import Tensor, nn

from argand.nn import ComplexConv2d, ModReLU
from argand.phy.detection.soft_bits import soft_symbols
from argand.phy.grid import Grid


class Stage(nn.Module):
    """Corrects each link's channel by convolving its residual over frequency and time.

    All links share the weights, so any number of antennas and streams will do.
    """

    def __init__(self, width: int = 6) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            ComplexConv2d(3, width, (1, 7)),
            ModReLU(width, 0.01),
            ComplexConv2d(width, width, (7, 1), dilation=(2, 1)),
            ComplexConv2d(width, 1, (3, 7), dilation=(5, 2)),
        )
        nn.init.zeros_(self.layers[-1].weight)
        self.log_noise_gain = nn.Parameter(torch.zeros(()))

    def forward(self, grid: Grid, h: Tensor, llr: Tensor) -> tuple[Tensor, Tensor]:
        """From the channel and LLRs so far, to better ones."""
        mean, _ = soft_symbols(grid.on_data(llr), grid.constellations)
        x = (grid.pilots + grid.on_grid(mean))[:, None]
        residual = grid.y - (h * x).sum(2)
        noise = grid.noise_power.sqrt().view(-1, 1, 1, 1, 1)
        features = torch.stack([h, h * noise, residual[:, :, None] * x.conj()], 3)
        h = h + self.layers(features.flatten(0, 2)).view_as(h) / 4
        return h, grid.lmmse(h, grid.noise_power * self.log_noise_gain.exp()).llr


class GridCnn(nn.Module):
    """Two stages. The first uses the pilots and the decoder's priors, and the second its decisions.

    It is trained only on the cross-entropy of its bits, and never sees a true channel.
    """

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = Stage(), Stage()

    def forward(self, grid: Grid, prior: Tensor) -> Tensor:
        h, llr = self.first(grid, grid.h, prior)
        return self.second(grid, h, llr + prior)[1]
