"""Modules that stand in for PyTorch stages and call their kernels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from argand.kernels import ldpc
from argand.kernels.detection import lmmse
from argand.kernels.ep import learned_ep, pack_weights
from argand.kernels.lanes import WIDTH
from argand.kernels.tracing import compile_kernel
from argand.phy.detection import Detection, LearnedEpDetector, LinearDetector
from argand.phy.ldpc import LdpcDecoder
from argand.waveform import Constellation
from argand.waveform.coding.ldpc import CORE_ROWS


def compiled(stage: nn.Module) -> nn.Module:
    """The stage's CPU twin, for inference with its present weights; itself if it has none.

    A shape's first call compiles its kernel, which takes seconds and is then kept on disk.
    """
    if isinstance(stage, LearnedEpDetector):
        return _CompiledDetector(pack_weights(stage))
    if isinstance(stage, LinearDetector) and not stage.zero_forcing:
        return _CompiledDetector(None)
    if isinstance(stage, LdpcDecoder):
        return _CompiledDecoder(stage)
    return stage


class _CompiledDecoder(nn.Module):
    def __init__(self, decoder: LdpcDecoder) -> None:
        super().__init__()
        self.code, self.iterations = decoder.code, decoder.iterations
        self._edges = np.concatenate(self.code.rows)
        self._row_ends = np.cumsum([len(row) for row in self.code.rows])

    def forward(self, llr: Tensor) -> Tensor:
        rows = llr.shape[1] - self.code.info_columns
        if (
            llr.dtype != torch.int8
            or llr.shape[2] != self.code.z
            or not CORE_ROWS <= rows <= len(self._row_ends)
        ):
            raise ValueError(f"{llr.dtype} {llr.shape} does not fit {self.code}")
        result = np.empty(llr.shape, np.int8)
        ldpc.decode(
            llr.contiguous().numpy(), self._edges, self._row_ends[:rows], self.iterations, result
        )
        return torch.from_numpy(result)


class _CompiledDetector(nn.Module):
    def __init__(self, ep_weights: np.ndarray | None) -> None:
        super().__init__()
        self.ep_weights = ep_weights

    def forward(
        self, y: Tensor, h: Tensor, noise_var: Tensor, constellations: Sequence[Constellation]
    ) -> Detection:
        frames, antennas, streams, elements = h.shape
        # The kernels check no bounds.
        if y.shape != (frames, antennas, elements) or noise_var.shape != (frames, elements):
            raise ValueError(f"y {y.shape} and noise_var {noise_var.shape} do not fit h {h.shape}")
        if len(constellations) != streams:
            raise ValueError(
                f"{streams} streams need as many constellations, got {len(constellations)}"
            )
        if elements < WIDTH:
            y, h, noise_var = (
                nn.functional.pad(part, (0, WIDTH), value=1) for part in (y, h, noise_var)
            )
            return Detection(
                *(part[..., :elements] for part in self(y, h, noise_var, constellations))
            )
        inputs = [
            np.ascontiguousarray(part.numpy(force=True), dtype)
            for part, dtype in ((y, np.complex64), (h, np.complex64), (noise_var, np.float32))
        ]
        outputs = [
            np.empty((frames, streams, elements), np.complex64),
            np.empty((frames, streams, elements), np.float32),
            np.empty(
                (frames, streams, max(own.bits for own in constellations), elements), np.float32
            ),
        ]
        if self.ep_weights is None or streams == 1:
            compile_kernel(lmmse, antennas, tuple(constellations))((*inputs, *outputs))
        else:
            kernel = compile_kernel(
                learned_ep, antennas, tuple(constellations), len(self.ep_weights)
            )
            kernel((*inputs, *outputs, self.ep_weights))
        return Detection(*map(torch.from_numpy, outputs))
