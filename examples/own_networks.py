"""An estimator and a detector of your own. Train them, and then receive with them:

argand train datasets/indoor-2x2.toml --code examples/own_networks.py -o own.safetensors \
    --estimator Smoother --detector Polisher --steps 300
argand receive air.sigmf-meta -w burst-2x2 --code examples/own_networks.py \
    --receiver own.safetensors
"""

import torch
from torch import Tensor, nn

from argand.nn import ComplexConv2d, ModReLU
from argand.phy.detection import Detection, LinearDetector, Observation


class Smoother(nn.Module):
    """Cleans up least-squares channels h [link, symbol, bin], which have unit power."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            ComplexConv2d(1, 4, (1, 9)), ModReLU(4), ComplexConv2d(4, 1, (1, 9))
        )
        nn.init.zeros_(self.layers[-1].weight)

    def forward(self, h: Tensor, noise_var: Tensor) -> Tensor:
        return h + self.layers(h[:, None])[:, 0]


class Polisher(nn.Module):
    """LMMSE, with a learned correction to each symbol's error variance."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = LinearDetector()
        self.doubt = nn.Sequential(nn.Linear(2, 8), nn.SiLU(), nn.Linear(8, 1))

    def forward(self, seen: Observation) -> Detection:
        symbols, error_var, _ = self.linear(seen)
        doubt = self.doubt(torch.stack([symbols.abs().log1p(), error_var.log()], -1))[..., 0]
        return Detection.of(symbols, error_var * doubt.tanh().exp(), seen.constellations)
