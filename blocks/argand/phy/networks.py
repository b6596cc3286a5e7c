"""The trained parts of the `neural` receiver, as one module that is saved and loaded whole."""

from torch import nn

from argand.phy.ep import LearnedEpDetector
from argand.phy.estimation import SpectrumNetwork


class Networks(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.spectrum = SpectrumNetwork()
        self.detector = LearnedEpDetector()
