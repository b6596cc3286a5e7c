"""Receivers by name."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch import nn

from argand.errors import ArgandError
from argand.kernels.cpu.backend import CpuBackend
from argand.kernels.cuda.driver import gpu_for
from argand.models.networks import Classes, Networks
from argand.models.weights import SHIPPED, load_weights
from argand.phy.detection import LinearDetector
from argand.phy.detection.ep import LearnedEpDetector
from argand.phy.detection.tree_search import KBestDetector, MaximumLikelihoodDetector
from argand.phy.estimation.kernel_estimator import KernelEstimator, SpectrumNetwork
from argand.phy.estimation.least_squares import LeastSquaresEstimator
from argand.phy.hardware.fitting import CLASSICAL, HardwareNetworks
from argand.phy.reference import TorchBackend
from argand.phy.turbo import Receiver
from argand.waveform import FrameLayout, Waveform

ROUNDS = 16
_ESTIMATORS: dict[str, Callable[[FrameLayout], nn.Module]] = {
    "ls": LeastSquaresEstimator,
    "kernel": partial(KernelEstimator, network=None),
}
_DETECTORS: dict[str, Callable[[], nn.Module]] = {
    "zf": partial(LinearDetector, zero_forcing=True),
    "lmmse": LinearDetector,
    "ep": partial(LearnedEpDetector, updates=7),
    "kbest": KBestDetector,
    "ml": MaximumLikelihoodDetector,
}


def make_backend(
    networks: Networks,
    device: torch.device | str = "cpu",
    estimator: str = "neural",
    detector: str = "neural",
) -> TorchBackend:
    """The device's backend for these stages, of which `neural` ones are the networks'."""
    estimator_for = _ESTIMATORS.get(estimator, networks.estimator_for)
    module = networks.detector if detector == "neural" else _DETECTORS[detector]()
    device = torch.device(device)
    is_compiled = estimator == "neural" and type(networks.estimator) is SpectrumNetwork
    network = cast(SpectrumNetwork, networks.estimator) if is_compiled else None
    is_neural = estimator == "neural"
    hardware = HardwareNetworks(networks.amplifier, networks.beams) if is_neural else CLASSICAL
    if gpu := gpu_for(device):
        from argand.kernels.cuda.backend import CudaBackend

        return CudaBackend(gpu, estimator_for, module, network, hardware)
    if device.type != "cpu":
        return TorchBackend(estimator_for, module, device, hardware)
    return CpuBackend(estimator_for, module, network, hardware)


def decoding_backend(device: torch.device | str) -> TorchBackend:
    """The device's backend, for a block that uses only its decoders."""
    return make_backend(load_weights(), device, "ls", "lmmse")


def load_receiver(
    name: str,
    waveform: Waveform,
    device: torch.device | str = "cpu",
    *,
    rounds: int | None = None,
    user_classes: Classes | None = None,
    packets_only: bool = False,
) -> Receiver:
    """`neural`, `ESTIMATOR-DETECTOR`, or the networks of a .safetensors file.

    Args:
        rounds: the most turbo iterations. By default a pair of names takes none.
        user_classes: those that the file names.
        packets_only: see `Receiver`.
    """
    is_file = name.endswith(".safetensors")
    networks = load_weights(Path(name) if is_file else SHIPPED, user_classes)
    whole = is_file or name == "neural"
    estimator, _, detector = ("neural-neural" if whole else name).partition("-")
    estimators, detectors = [*_ESTIMATORS, "neural"], [*_DETECTORS, "neural"]
    if estimator not in estimators or detector not in detectors:
        raise ArgandError(
            "the receiver must be neural, a .safetensors file, or an estimator "
            f"({', '.join(estimators)}) and a detector ({', '.join(detectors)}) "
            f"as in ls-lmmse, got {name!r}"
        )
    backend = make_backend(networks, device, estimator, detector)
    receiver = Receiver(
        waveform, backend, ROUNDS * whole if rounds is None else rounds, packets_only
    )
    if waveform.varies_by != "headers":
        backend.plan(waveform.format, waveform.layout.streams)  # so that a misfit shows at once
    return receiver
