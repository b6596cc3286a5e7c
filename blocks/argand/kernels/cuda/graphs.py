"""The first try as CUDA graphs, so that its few hundred small kernels cost one launch."""

import threading
import warnings
from typing import NamedTuple

import torch
from torch import Tensor, nn

from argand.errors import ArgandError
from argand.phy.detection import Detection


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    y: Tensor
    outputs: list[Tensor]


class GraphedFirstTry(nn.Module):
    """A graph has one shape, so batches are rounded up to a power of two."""

    def __init__(self, stage: nn.Module) -> None:
        super().__init__()
        self.stage, self._lock = stage, threading.Lock()
        self._graphs: dict[tuple[int, ...], _Graph | None] = {}

    @torch.inference_mode()
    def forward(self, y: Tensor) -> tuple[Detection, Tensor]:
        shape = (1 << (len(y) - 1).bit_length(), *y.shape[1:])
        with self._lock:
            if shape not in self._graphs:
                self._graphs[shape] = self._capture(y[torch.arange(shape[0]) % len(y)])
            if (own := self._graphs[shape]) is None:
                return self.stage(y)
            own.y[: len(y)] = y
            own.graph.replay()
            *detection, snr_db = (part[: len(y)].clone() for part in own.outputs)
        return Detection(*detection), snr_db

    def _capture(self, y: Tensor) -> _Graph | None:
        """None, with a warning, unless a replay gives what the stage itself does.

        PyTorch picks its solvers by version and size, and not all can be captured.
        """
        expected, _ = self.stage(y)  # this also compiles and plans, which a capture must not
        graph = torch.cuda.CUDAGraph()
        try:
            # The outer context puts the stream back, which a failed capture does not.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, capture_error_mode="thread_local"),
            ):
                detection, snr_db = self.stage(y)
            graph.replay()
            torch.testing.assert_close(detection.llr, expected.llr, rtol=1e-2, atol=1e-2)
        except (RuntimeError, AssertionError, ArgandError) as error:
            warnings.warn(
                f"running without a CUDA graph, and so more slowly: {error}", stacklevel=1
            )
            return None
        return _Graph(graph, y, [*detection, snr_db])
