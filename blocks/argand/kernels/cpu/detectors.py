"""A traced detector as a module, for observations that PyTorch stages have made."""

import numpy as np
import torch
from torch import Tensor, nn

from argand.kernels.lanes import WIDTH
from argand.kernels.traced.detection import (
    ObservedArrays,
    TracedDetector,
    constellation_tables,
    detect_observed,
    detect_stored,
    llr_shape,
    store_equations,
)
from argand.kernels.traced.equations import DetectorArrays
from argand.kernels.traced.lmmse import lmmse
from argand.kernels.tracing import ONE_ROW, compile_step, whole_spans
from argand.phy.detection import Detection, Observation


class CompiledDetector(nn.Module):
    """Stands in for the detector that `twin` was made from."""

    def __init__(self, twin: TracedDetector) -> None:
        super().__init__()
        self.twin = twin

    def forward(self, seen: Observation) -> Detection:
        frames, streams, bits, elements = llr_shape(seen)
        length, detect = max(elements, WIDTH), self.twin.detect

        def array(part: Tensor, dtype: type) -> np.ndarray:
            if length > elements:
                part = nn.functional.pad(part, (0, length - elements), value=1)
            return np.ascontiguousarray(part.numpy(force=True), dtype)

        def floats(*shape: int, zeroed: bool = False) -> np.ndarray:
            return (np.zeros if zeroed else np.empty)((frames, streams, *shape, length), np.float32)

        linear = detect is lmmse  # it is so quick that storing its equations would double its time
        out = DetectorArrays(
            floats(0 if linear else streams + 2),
            floats(0 if linear else bits, zeroed=True)
            if seen.prior is None
            else array(seen.prior, np.float32),
            *constellation_tables(seen.constellations),
            weights=self.twin.weights,
            symbols=np.empty((frames, streams, length), np.complex64),
            error_var=floats(),
            llr=floats(bits, zeroed=len({*seen.constellations}) > 1),
        )
        y, h = array(seen.y, np.complex64), array(seen.h, np.complex64)
        work = ObservedArrays(y, h, array(seen.noise_var, np.float32), out)
        everywhere = whole_spans(np.arange(frames), length), ONE_ROW
        if linear:
            compile_step(detect_observed, streams, detect)(*everywhere, work)
        else:
            compile_step(store_equations, streams)(*everywhere, work)
            compile_step(detect_stored, streams, detect)(*everywhere, out)
        parts = out.symbols, out.error_var, out.llr
        return Detection(*(torch.from_numpy(part[..., :elements]) for part in parts))
