"""Modules that stand in for PyTorch stages and call their kernels."""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from argand.kernels import ldpc
from argand.kernels.detection import lmmse
from argand.kernels.ep import learned_ep, pack_weights
from argand.kernels.lanes import WIDTH
from argand.kernels.tracing import compile_kernel
from argand.phy.detection import Detection, LinearDetector, Observation
from argand.phy.ep import LearnedEpDetector
from argand.phy.ldpc import LdpcDecoder
from argand.waveform.coding.ldpc import CORE_ROWS

_Stage = TypeVar("_Stage", bound=nn.Module)


def compiled(stage: _Stage) -> _Stage:
    """Put CPU twins in place of the stage and of its parts, where they have one.

    Twins are for inference with the present weights. A shape's first call compiles its kernel,
    which takes seconds and is then kept on disk.
    """
    twin: Any = stage
    if type(stage) is LearnedEpDetector:
        twin = _CompiledDetector(pack_weights(twin))
    elif type(stage) is LinearDetector and not stage.zero_forcing:
        twin = _CompiledDetector(None)
    elif type(stage) is LdpcDecoder:
        twin = _CompiledDecoder(twin)
    else:
        for name, part in stage.named_children():
            setattr(stage, name, compiled(part))
    return twin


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

    def forward(self, seen: Observation) -> Detection:
        frames, antennas, streams, elements = seen.h.shape
        constellations = tuple(seen.constellations)
        llr_shape = (frames, streams, max(own.bits for own in constellations), elements)
        # The kernels check no bounds.
        if (
            seen.y.shape != (frames, antennas, elements)
            or seen.noise_var.shape != (frames, elements)
            or len(constellations) != streams
            or (seen.prior is not None and seen.prior.shape != llr_shape)
        ):
            raise ValueError(f"the rest of the observation does not fit h {tuple(seen.h.shape)}")
        width = max(elements, WIDTH)

        def array(part: Tensor, dtype: type) -> np.ndarray:
            if width > elements:
                part = nn.functional.pad(part, (0, width - elements), value=1)
            return np.ascontiguousarray(part.numpy(force=True), dtype)

        inputs = [array(seen.y, np.complex64), array(seen.h, np.complex64)]
        inputs.append(array(seen.noise_var, np.float32))
        outputs = [
            np.empty((frames, streams, width), np.complex64),
            np.empty((frames, streams, width), np.float32),
            np.empty((*llr_shape[:-1], width), np.float32),
        ]
        if self.ep_weights is None:
            compile_kernel(lmmse, antennas, constellations)((*inputs, *outputs))
        else:
            prior = [] if seen.prior is None else [array(seen.prior, np.float32)]
            kernel = compile_kernel(learned_ep, antennas, constellations, len(self.ep_weights))
            kernel((*inputs, *outputs, self.ep_weights, *prior))
        return Detection(*(torch.from_numpy(part[..., :elements]) for part in outputs))
