"""The learned detector's real-stacked twin, which shows what its complex layers are worth."""

from typing import Any

from argand.phy.detection.ep import LearnedEpDetector


class RealEpDetector(LearnedEpDetector):
    """Each complex layer is a real one on stacked I and Q, with twice as many free weights.

    It starts as the same function as the complex detector, and runs only in PyTorch.
    """

    def __init__(self) -> None:
        super().__init__()
        network: Any
        for network in self.networks:
            network.mix, network.shift = network.mix.to_real(), network.shift.to_real()
