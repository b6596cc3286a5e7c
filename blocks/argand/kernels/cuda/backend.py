"""The CUDA backend: which stages are in its graphs, and the reason for each that is not."""

from collections.abc import Callable
from functools import cache, lru_cache, partial

from torch import nn

from argand.fec import TransportBlock
from argand.kernels.cuda.decoding.arrays import decoder_constants
from argand.kernels.cuda.driver import Gpu
from argand.kernels.cuda.estimation.arrays import layout_constants, network_constants
from argand.kernels.cuda.hardware.operations import CudaOperations
from argand.kernels.cuda.memory import Constants
from argand.kernels.cuda.programs import TurboArrays, turbo_programs
from argand.kernels.cuda.stages import CudaDetector, CudaUserDecoder, detector_constants
from argand.kernels.cuda.workspace import CudaPlan
from argand.kernels.traced.detection import traced_twin
from argand.phy.backend import Effort, Plan
from argand.phy.decoding import UserDecoder
from argand.phy.estimation.impulses import impulse_threshold
from argand.phy.estimation.kernel_estimator import SpectrumNetwork
from argand.phy.hardware.fitting import CLASSICAL, HardwareModel, HardwareNetworks
from argand.phy.reference import KEPT_PLANS, TorchBackend, TorchPlan
from argand.waveform import FrameFormat, FrameLayout, UserFormat

IN_A_GRAPH = "CUDA kernels, in a graph"


class CudaBackend(TorchBackend):
    """It copies the networks' weights, so later changes to them need a new backend.

    Args:
        network: the one inside the estimators that `estimator_for` makes, if it is of this kind.
    """

    def __init__(
        self,
        gpu: Gpu,
        estimator_for: Callable[[FrameLayout], nn.Module],
        detector: nn.Module,
        network: SpectrumNetwork | None = None,
        hardware: HardwareNetworks = CLASSICAL,
    ) -> None:
        super().__init__(estimator_for, detector, gpu.device, hardware)
        self._gpu = gpu
        self._network = network and cache(partial(network_constants, gpu, TurboArrays, network))
        self._layout = lru_cache(KEPT_PLANS)(partial(layout_constants, gpu, TurboArrays))
        twins = {effort: traced_twin(module) for effort, module in self.detectors.items()}
        self._twin = twins[Effort.FULL]
        self.detectors |= {
            effort: CudaDetector(gpu, twin) for effort, twin in twins.items() if twin
        }

    def make_hardware(self, layout: FrameLayout, networks: HardwareNetworks) -> HardwareModel:
        return HardwareModel(layout, networks, CudaOperations(self._gpu))

    def make_plan(self, frame_format: FrameFormat, antennas: int, known: bool) -> Plan:
        gpu, users = self._gpu, frame_format.coded_users
        if known:
            reason = "the frames bring their channel"
        elif not self._network:
            reason = "only the neural estimator is compiled"
        elif not self._twin:
            reason = "the detector is not compiled"
        elif frame_format.symbol_constellations:
            reason = "the symbols differ in their constellation"
        elif any(type(user.code) is not TransportBlock for user in users):
            reason = "a code is not compiled"
        else:
            constants = [
                self._layout(frame_format.layout),
                self._network(),
                detector_constants(gpu, TurboArrays, self._twin, frame_format.constellations),
                Constants(gpu, TurboArrays, {"impulse_threshold": [impulse_threshold(antennas)]}),
                *([decoder_constants(gpu, TurboArrays, users)] if users else []),
            ]
            programs = turbo_programs(frame_format.layout.streams, self._twin.detect)
            stages = self.describe(frame_format, IN_A_GRAPH)
            return CudaPlan(gpu, frame_format, antennas, constants, programs, stages)
        return TorchPlan(self, frame_format, reason)

    def decoder(self, user: UserFormat, frames: int) -> UserDecoder:
        if type(user.code) is TransportBlock:
            return CudaUserDecoder(self._gpu, user, frames)
        return super().decoder(user, frames)

    def describe_decoder(self, user: UserFormat) -> str:
        return IN_A_GRAPH if type(user.code) is TransportBlock else "the code's own decode"

    def describe_detector(self) -> str:
        return IN_A_GRAPH if self._twin else f"PyTorch on {self.device}, as it has no twin"

    def describe_hardware(self, layout: FrameLayout) -> str:
        return "CUDA kernels, launched one by one between PyTorch's FFTs"
