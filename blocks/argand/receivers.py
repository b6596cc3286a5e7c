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
from argand.phy.backend import Backend
from argand.phy.detection import LinearDetector
from argand.phy.detection.ep import LearnedEpDetector
from argand.phy.detection.tree_search import KBestDetector, MaximumLikelihoodDetector
from argand.phy.end_to_end import EndToEndBackend
from argand.phy.estimation.kernel_estimator import KernelEstimator, SpectrumNetwork
from argand.phy.estimation.least_squares import LeastSquaresEstimator
from argand.phy.grid import takes_two_inputs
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
) -> Backend:
    """The device's backend for these stages, of which `neural` ones are the networks'."""
    if networks.network is not None:
        return EndToEndBackend(networks.network, _staged_backend(networks, device, "ls", "lmmse"))
    return _staged_backend(networks, device, estimator, detector)


def _staged_backend(
    networks: Networks, device: torch.device | str, estimator: str, detector: str
) -> TorchBackend:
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


def decoding_backend(device: torch.device | str) -> Backend:
    """The device's backend, for a block that uses only its decoders."""
    return make_backend(load_weights(), device, "ls", "lmmse")


def load_detector(name: str, user_classes: Classes | None = None) -> nn.Module:
    """A detector alone: `zf`, `lmmse`, `ep`, `kbest`, `ml`, `neural` or a .safetensors file's.

    It maps an `Observation` to a `Detection`. `user_classes` are those that the file names.
    """
    if name in _DETECTORS:
        return _DETECTORS[name]().requires_grad_(False)
    if name != "neural" and not name.endswith(".safetensors"):
        raise ArgandError(
            f"the detector must be {', '.join(_DETECTORS)}, neural or a .safetensors file, "
            f"got {name!r}"
        )
    networks = load_weights(SHIPPED if name == "neural" else Path(name), user_classes)
    if networks.network is not None:
        raise ArgandError(f"{name} holds an end-to-end network, which needs a waveform")
    return networks.detector


def load_receiver(
    name: str,
    waveform: Waveform,
    device: torch.device | str = "cpu",
    *,
    rounds: int | None = None,
    user_classes: Classes | None = None,
    packets_only: bool = False,
) -> Receiver:
    """The receiver named `neural` or `ESTIMATOR-DETECTOR`, or that of a .safetensors file.

    It is called with synchronised grids [frame, rx, symbol, bin], and returns a `Reception`.

    Args:
        rounds: the limit on turbo iterations. The default is 16, or 0 for a pair of names and for
            an end-to-end network without priors.
        user_classes: your own network classes by name, if the file names any.
        packets_only: let easy frames use cheaper detectors, as the symbols are not needed.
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
    iterates = whole
    if networks.network is not None:
        waveform.require_fixed_format("an end-to-end network")
        iterates = takes_two_inputs(networks.network)
    backend = make_backend(networks, device, estimator, detector)
    rounds = ROUNDS * iterates if rounds is None else rounds
    receiver = Receiver(waveform, backend, rounds, packets_only)
    if waveform.varies_by != "headers":
        backend.plan(waveform.format, waveform.layout.streams)  # so that a misfit shows at once
    return receiver
