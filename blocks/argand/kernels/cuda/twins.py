"""Modules that stand in for PyTorch stages on a GPU, and launch their kernels."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numba import config, cuda
from torch import Tensor

from argand.kernels.cpu.detectors import check_observation, check_words
from argand.kernels.cuda import ldpc
from argand.kernels.cuda.threads import trace
from argand.kernels.traced.ep import learned_ep
from argand.kernels.traced.lmmse import lmmse
from argand.phy.decoding.ldpc import LdpcDecoder
from argand.phy.detection import Detection, Observation
from argand.phy.tables import Tables

_THREADS = 128
config.CUDA_LOW_OCCUPANCY_WARNINGS = False  # one short frame is a fair thing to ask for
_jit = cache(cuda.jit)


def _launch(function: Callable[..., None], blocks: Any, threads: Any, *arguments: Any) -> None:
    """On PyTorch's stream, so that neither library waits for the other."""
    view: Callable[[Tensor], Any]
    if config.ENABLE_CUDASIM:
        stream, view = 0, Tensor.numpy
    else:
        stream = cuda.external_stream(torch.cuda.current_stream().cuda_stream)
        view = partial(cuda.as_cuda_array, sync=False)
    _jit(function)[blocks, threads, stream](
        *(view(a) if isinstance(a, Tensor) else a for a in arguments)
    )


class CudaDetector(Tables):
    """LMMSE, or learned EP if it is given packed weights."""

    weights: Tensor

    def __init__(self, ep_weights: np.ndarray | None) -> None:
        super().__init__()
        self.keep(weights=np.zeros(0) if ep_weights is None else ep_weights)

    def forward(self, seen: Observation) -> Detection:
        frames, streams, _, elements = llr_shape = check_observation(seen)
        inputs = [own.resolve_conj().to(torch.cfloat).contiguous() for own in (seen.y, seen.h)]
        inputs.append(seen.noise_var.float().contiguous())
        shape, real = (frames, streams, elements), inputs[2]
        outputs = Detection(
            inputs[0].new_empty(shape), real.new_empty(shape), real.new_empty(llr_shape)
        )
        arrays, settings = [*inputs, *outputs], (seen.y.shape[1], tuple(seen.constellations))
        if len(self.weights):
            arrays += [self.weights] + (
                [] if seen.prior is None else [seen.prior.float().contiguous()]
            )
            function = trace(learned_ep, len(arrays), *settings, len(self.weights))
        else:
            function = trace(lmmse, len(arrays), *settings)
        _launch(function, (-(-elements // _THREADS), frames), (_THREADS, 1), *arrays)
        return outputs


class CudaDecoder(Tables):
    edges: Tensor
    row_ends: Tensor

    def __init__(self, decoder: LdpcDecoder) -> None:
        super().__init__()
        self.code, self.iterations = decoder.code, decoder.iterations
        self._ends = np.cumsum([len(row) for row in self.code.rows])
        self.keep(edges=np.concatenate(self.code.rows), row_ends=self._ends)

    def forward(self, llr: Tensor) -> Tensor:
        rows, llr = check_words(llr, self.code), llr.contiguous()
        messages, out = (
            llr.new_empty(len(llr), int(self._ends[rows - 1]), self.code.z),
            torch.empty_like(llr),
        )
        if len(llr):
            tables = self.edges, self.row_ends[:rows], self.iterations
            _launch(ldpc.decode, len(llr), self.code.z, llr, *tables, messages, out)
        return out
