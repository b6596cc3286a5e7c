"""The CPU backend: which stages are compiled, and the reason for each that is not."""

from collections.abc import Callable
from functools import cache, lru_cache, partial

from torch import nn

from argand.fec import TransportBlock
from argand.kernels.cpu.decoding.transport import CompiledUserDecoder
from argand.kernels.cpu.detectors import CompiledDetector
from argand.kernels.cpu.estimation.spectrum import spectrum_weights
from argand.kernels.cpu.hardware.fitting import CompiledModel
from argand.kernels.cpu.workspace import CompiledPlan, LayoutPlan
from argand.kernels.lanes import WIDTH
from argand.kernels.traced.detection import traced_twin
from argand.phy.backend import Effort, Plan
from argand.phy.decoding import UserDecoder
from argand.phy.estimation.design import pilot_design
from argand.phy.estimation.kernel_estimator import SpectrumNetwork
from argand.phy.hardware.fitting import CLASSICAL, HardwareModel, HardwareNetworks
from argand.phy.reference import KEPT_PLANS, TorchBackend, TorchPlan
from argand.waveform import FrameFormat, FrameLayout, UserFormat

COMPILED = f"compiled, {WIDTH} floats to a vector"
_MAX_MODES = 400  # the solver's tables grow as the square of this, to tens of megabytes here


class CpuBackend(TorchBackend):
    """It copies the networks' weights, so later changes to them need a new backend.

    Args:
        network: the one inside the estimators that `estimator_for` makes, if it is of this kind.
    """

    def __init__(
        self,
        estimator_for: Callable[[FrameLayout], nn.Module],
        detector: nn.Module,
        network: SpectrumNetwork | None = None,
        hardware: HardwareNetworks = CLASSICAL,
    ) -> None:
        super().__init__(estimator_for, detector, "cpu", hardware)
        self._weights = cache(partial(spectrum_weights, network)) if network else None
        self._layout_plan = lru_cache(KEPT_PLANS)(LayoutPlan)
        self._twins = {
            effort: twin
            for effort, module in self.detectors.items()
            if (twin := traced_twin(module))
        }
        self.detectors |= {effort: CompiledDetector(twin) for effort, twin in self._twins.items()}

    def make_hardware(self, layout: FrameLayout, networks: HardwareNetworks) -> HardwareModel:
        if CompiledModel.takes(layout):
            return CompiledModel(layout, networks)
        return super().make_hardware(layout, networks)

    def make_plan(self, frame_format: FrameFormat, antennas: int, known: bool) -> Plan:
        layout, runs = frame_format.layout, frame_format.runs
        if known:
            reason = "the frames bring their channel"
        elif not self._weights:
            reason = "only the neural estimator is compiled"
        elif Effort.FULL not in self._twins:
            reason = "the detector is not compiled"
        elif len(runs) > 1 and min(run.elements.stop - run.elements.start for run in runs) < WIDTH:
            reason = f"the constellation changes within {WIDTH} elements"
        elif (design := pilot_design(layout)).gain.shape[-1] > _MAX_MODES:
            reason = f"the pilots couple over {_MAX_MODES} unknowns"
        else:
            layout_plan = self._layout_plan(layout, antennas, frame_format.is_single)
            weights = self._weights(design.orders)
            stages = self.describe(frame_format, COMPILED)
            return CompiledPlan(
                frame_format, layout_plan, weights, self._twins, self.decoder, stages
            )
        return TorchPlan(self, frame_format, reason)

    def decoder(self, user: UserFormat, frames: int) -> UserDecoder:
        if type(user.code) is TransportBlock:
            return CompiledUserDecoder(user, frames)
        return super().decoder(user, frames)

    def describe_decoder(self, user: UserFormat) -> str:
        return COMPILED if type(user.code) is TransportBlock else "the code's own decode"

    def describe_detector(self) -> str:
        return COMPILED if Effort.FULL in self._twins else "PyTorch on cpu, as it has no twin"

    def describe_hardware(self, layout: FrameLayout) -> str:
        if CompiledModel.takes(layout):
            return COMPILED
        return "PyTorch on cpu, as the band is too narrow or the FFT size is not compiled"
