"""Receivers by name."""

from pathlib import Path

import torch
from torch import nn

from argand.errors import ArgandError
from argand.io.weights import SHIPPED, load_weights
from argand.kernels import compiled
from argand.phy.detection import LinearDetector
from argand.phy.estimation import KernelEstimator
from argand.phy.least_squares import LeastSquaresEstimator
from argand.phy.receiver import Receiver
from argand.waveform import Waveform


def choose_device(name: str) -> torch.device:
    """`cpu`, `cuda`, or `auto` for the GPU where there is one."""
    if name == "cuda" and not torch.cuda.is_available():
        raise ArgandError("--device cuda needs an NVIDIA GPU and a CUDA build of PyTorch")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def load_receiver(name: str, waveform: Waveform, device: torch.device | str = "cpu") -> Receiver:
    """`neural`, `ls-lmmse`, or the neural receiver with the weights in a .safetensors file."""
    layout = waveform.layout
    estimator: nn.Module
    detector: nn.Module
    if name == "ls-lmmse":
        estimator, detector, rounds = LeastSquaresEstimator(layout), LinearDetector(), 0
    elif name == "neural" or name.endswith(".safetensors"):
        networks = load_weights(SHIPPED if name == "neural" else Path(name))
        estimator, detector, rounds = (
            KernelEstimator(layout, networks.spectrum),
            networks.detector,
            1,
        )
    else:
        raise ArgandError(
            f"the receiver must be neural, ls-lmmse or a .safetensors file, got {name!r}"
        )
    if torch.device(device).type == "cpu":
        detector = compiled(detector)
    return Receiver(layout, waveform.constellations, estimator, detector, rounds).to(device)
