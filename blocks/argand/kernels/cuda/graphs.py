"""The fit to the pilots as CUDA graphs, so that its few hundred small kernels cost one launch."""

import threading
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from argand.errors import ArgandError
from argand.phy.estimation.fitting import ChannelFit, ChannelFitter
from argand.phy.reference import map_tensors

_CAPTURING = threading.Lock()  # PyTorch has one stream for all captures, and waits for the device


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    y: Tensor
    fit: ChannelFit


class GraphedFit:
    """Calls a fitter. A graph has one shape, so batches are rounded up to a power of two."""

    def __init__(self, fitter: ChannelFitter) -> None:
        self._fitter, self._lock = fitter, threading.Lock()
        self._graphs: dict[tuple[int, ...], _Graph | None] = {}

    @torch.inference_mode()
    def __call__(self, y: Tensor) -> ChannelFit:
        shape = (1 << (len(y) - 1).bit_length(), *y.shape[1:])
        with self._lock:
            if shape not in self._graphs:
                # On noise, as a replay that did nothing could pass for the fit of a silent frame.
                rng = torch.Generator().manual_seed(0)
                noise = torch.randn(shape, dtype=y.dtype, generator=rng)
                self._graphs[shape] = self._capture(noise.to(y.device))
            if (captured := self._graphs[shape]) is None:
                return self._fitter(y)
            captured.y[: len(y)] = y
            captured.graph.replay()
            return map_tensors(lambda part: part[: len(y)].clone(), captured.fit)

    def _capture(self, y: Tensor) -> _Graph | None:
        """None, with a warning, unless a replay gives what the fitter itself does.

        PyTorch picks its solvers by version and size, and not all can be captured.
        """
        expected = self._fitter(y)  # this also plans FFTs and solvers, which a capture must not
        graph = torch.cuda.CUDAGraph()
        try:
            # The stream's context puts the stream back, which a failed capture does not.
            with (
                _CAPTURING,
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, capture_error_mode="thread_local"),
            ):
                fit = self._fitter(y)
            graph.replay()
            torch.testing.assert_close(fit.estimate.h, expected.estimate.h, rtol=1e-2, atol=1e-3)
        except (RuntimeError, AssertionError, ArgandError) as error:
            warnings.warn(
                f"running without a CUDA graph, and so more slowly: {error}", stacklevel=1
            )
            return None
        return _Graph(graph, y, fit)
