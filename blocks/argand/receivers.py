"""Receivers by name."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from argand.errors import ArgandError
from argand.kernels import placed
from argand.models.networks import Classes
from argand.models.weights import SHIPPED, load_weights
from argand.phy.detection import LinearDetector
from argand.phy.detection.ep import LearnedEpDetector
from argand.phy.detection.tree_search import KBestDetector, MaximumLikelihoodDetector
from argand.phy.estimation.kernel_estimator import KernelEstimator
from argand.phy.estimation.least_squares import LeastSquaresEstimator
from argand.phy.turbo import Receiver
from argand.waveform import Waveform

ROUNDS = 8


def choose_device(name: str) -> torch.device:
    """`cpu`, `cuda`, or `auto` for the GPU where there is one."""
    if name == "cuda" and not torch.cuda.is_available():
        raise ArgandError("--device cuda needs an NVIDIA GPU and a CUDA build of PyTorch")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def load_receiver(
    name: str,
    waveform: Waveform,
    device: torch.device | str = "cpu",
    *,
    rounds: int | None = None,
    own: Classes | None = None,
    packets_only: bool = False,
) -> Receiver:
    """`neural`, `ESTIMATOR-DETECTOR`, or the networks of a .safetensors file.

    Args:
        rounds: the most further rounds. By default a pair of names takes none.
        own: the user's classes that the file names.
        packets_only: nobody will look at the symbols, so a coded frame is first tried with the
            LMMSE detector, and gets the slower one only if that fails.
    """
    layout, own_weights = waveform.layout, name.endswith(".safetensors")
    networks = load_weights(Path(name) if own_weights else SHIPPED, own)
    estimators: dict[str, Callable[[], nn.Module]] = {
        "ls": lambda: LeastSquaresEstimator(layout),
        "kernel": lambda: KernelEstimator(layout, None),
        "neural": lambda: networks.estimator_for(layout),
    }
    detectors: dict[str, Callable[[], nn.Module]] = {
        "zf": lambda: LinearDetector(zero_forcing=True),
        "lmmse": LinearDetector,
        "ep": lambda: LearnedEpDetector(updates=7),
        "kbest": KBestDetector,
        "ml": MaximumLikelihoodDetector,
        "neural": lambda: networks.detector,
    }
    whole = own_weights or name == "neural"
    first, _, second = ("neural-neural" if whole else name).partition("-")
    if first not in estimators or second not in detectors:
        raise ArgandError(
            "the receiver must be neural, a .safetensors file, or an estimator "
            f"({', '.join(estimators)}) and a detector ({', '.join(detectors)}) "
            f"as in ls-lmmse, got {name!r}"
        )
    if rounds is None:
        rounds = ROUNDS * whole
    quick = LinearDetector() if packets_only and rounds and waveform.coded else None
    receiver = Receiver(waveform, estimators[first](), detectors[second](), rounds, quick)
    return placed(receiver.eval(), device)
