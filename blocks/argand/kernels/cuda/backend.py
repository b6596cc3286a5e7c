"""The CUDA backend: PyTorch's, with a graph for the first fit and fused kernels where it can."""

from collections.abc import Callable
from functools import lru_cache
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from argand.fec import TransportBlock
from argand.kernels.cuda.graphs import GraphedFit
from argand.kernels.traced.detection import traced_twin
from argand.phy.backend import Effort, Plan
from argand.phy.decoding import TorchUserDecoder, UserDecoder
from argand.phy.reference import KEPT_PLANS, TorchBackend, TorchPlan
from argand.waveform import Constellation, FrameFormat, FrameLayout, UserFormat

_LARGEST_BATCH = 2**21  # values in the grids that a synchroniser gives at once


class CudaBackend(TorchBackend):
    """Its kernels need the `cuda` extra. Without that, the PyTorch stages run in their place."""

    def __init__(
        self,
        estimator_for: Callable[[FrameLayout], nn.Module],
        detector: nn.Module,
        device: torch.device | str = "cuda",
    ) -> None:
        super().__init__(estimator_for, detector, device)
        self._has_kernels = find_spec("numba_cuda") is not None
        self._graphed_fit = lru_cache(KEPT_PLANS)(self._make_graphed_fit)
        self._fused: set[Effort] = set()
        for effort, module in self.detectors.items():
            if self._has_kernels and (twin := traced_twin(module)):
                from argand.kernels.cuda.stages import CudaDetector

                self.detectors[effort] = CudaDetector(twin).to(self.device)
                self._fused.add(effort)

    def make_plan(self, frame_format: FrameFormat, antennas: int, known: bool) -> Plan:
        if known:
            return TorchPlan(self, frame_format)
        return _GraphedPlan(self, frame_format, self._graphed_fit(frame_format.layout))

    def decoder(self, user: UserFormat, frames: int) -> UserDecoder:
        if not self._has_kernels:
            return super().decoder(user, frames)
        from argand.kernels.cuda.stages import CudaLdpcDecoder

        return TorchUserDecoder(user, frames, self.device, CudaLdpcDecoder)

    def describe_decoder(self, user: UserFormat) -> str:
        if type(user.code) is not TransportBlock:
            return "the code's own decode"
        return self._describe_kernel(self._has_kernels)

    def describe_detector(self) -> str:
        return self._describe_kernel(Effort.FULL in self._fused)

    def _make_graphed_fit(self, layout: FrameLayout) -> GraphedFit:
        """The first fit reads no data, so all formats on a layout share its graphs."""
        anyone = UserFormat(range(layout.streams), Constellation(2))
        return GraphedFit(self.fitter(FrameFormat(layout, (anyone,))))

    def _describe_kernel(self, fused: bool) -> str:
        reason = "it has no twin" if self._has_kernels else "the cuda extra is not installed"
        return "a CUDA kernel" if fused else f"PyTorch on {self.device}, as {reason}"


class _GraphedPlan(TorchPlan):
    def __init__(self, backend: TorchBackend, frame_format: FrameFormat, fit: GraphedFit) -> None:
        super().__init__(backend, frame_format)
        self.first_fit = fit

    def prepare(self, y: Tensor) -> None:
        frames = 2
        while frames * y.numel() <= _LARGEST_BATCH:
            self.first_fit(y.repeat(frames, 1, 1, 1))
            frames *= 2
