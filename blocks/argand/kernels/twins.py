"""Modules that stand in for PyTorch detectors and call their kernels."""

import numpy as np
import torch
from torch import Tensor, nn

from argand.kernels.ep import ep_kernel, pack_weights
from argand.kernels.lanes import WIDTH
from argand.kernels.lmmse import lmmse_kernel
from argand.phy.detection import Detection, LearnedEpDetector, LinearDetector
from argand.waveform import Constellation


def compiled(detector: nn.Module) -> nn.Module:
    """The detector's CPU twin, for inference with its present weights; itself if it has none.

    A shape's first call compiles its kernel, which takes seconds and is then kept on disk.
    """
    if isinstance(detector, LearnedEpDetector):
        return _CompiledDetector(pack_weights(detector))
    if isinstance(detector, LinearDetector) and detector.prior:
        return _CompiledDetector(None)
    return detector


class _CompiledDetector(nn.Module):
    def __init__(self, ep_weights: np.ndarray | None) -> None:
        super().__init__()
        self.ep_weights = ep_weights

    def forward(
        self, y: Tensor, h: Tensor, noise_var: Tensor, constellation: Constellation
    ) -> Detection:
        frames, antennas, streams, elements = h.shape
        # The kernels check no bounds.
        if y.shape != (frames, antennas, elements) or noise_var.shape != (frames, elements):
            raise ValueError(f"y {y.shape} and noise_var {noise_var.shape} do not fit h {h.shape}")
        if elements < WIDTH:
            y, h, noise_var = (
                nn.functional.pad(part, (0, WIDTH), value=1) for part in (y, h, noise_var)
            )
            return Detection(
                *(part[..., :elements] for part in self(y, h, noise_var, constellation))
            )
        inputs = [
            np.ascontiguousarray(part.numpy(force=True), dtype)
            for part, dtype in ((y, np.complex64), (h, np.complex64), (noise_var, np.float32))
        ]
        result = Detection(
            torch.empty(frames, streams, elements, dtype=torch.cfloat),
            torch.empty(frames, streams, elements),
            torch.empty(frames, streams, constellation.bits, elements),
        )
        outputs = [part.numpy() for part in result]
        if self.ep_weights is None or streams == 1:
            lmmse_kernel(antennas, streams, constellation.bits)(*inputs, *outputs)
        else:
            ep_kernel(antennas, streams, constellation.bits)(*inputs, *outputs, self.ep_weights)
        return result
