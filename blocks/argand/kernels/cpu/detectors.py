"""Modules that stand in for PyTorch stages and call their kernels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from argand.fec.ldpc import CORE_ROWS, LdpcCode
from argand.kernels.cpu.decoding import ldpc
from argand.kernels.lanes import WIDTH
from argand.kernels.traced.ep import learned_ep
from argand.kernels.traced.lmmse import Constellations, lmmse
from argand.kernels.tracing import compile_kernel
from argand.phy.decoding.ldpc import LdpcDecoder
from argand.phy.detection import Detection, Observation


def check_words(llr: Tensor, code: LdpcCode) -> int:
    """Refuse what a kernel would overrun. Returns how many rows of checks the words have."""
    rows = llr.shape[1] - code.info_columns
    if llr.dtype != torch.int8 or llr.shape[2] != code.z or not CORE_ROWS <= rows <= len(code.rows):
        raise ValueError(f"{llr.dtype} {llr.shape} does not fit {code}")
    return rows


def check_observation(seen: Observation) -> tuple[int, int, int, int]:
    """Refuse what a kernel would overrun. Returns the shape of its LLRs."""
    frames, antennas, streams, elements = seen.h.shape
    shape = (frames, streams, max(own.bits for own in seen.constellations), elements)
    if (
        seen.y.shape != (frames, antennas, elements)
        or seen.noise_var.shape != (frames, elements)
        or len(seen.constellations) != streams
        or (seen.prior is not None and seen.prior.shape != shape)
    ):
        raise ValueError(f"the rest of the observation does not fit h {tuple(seen.h.shape)}")
    return shape


class CompiledDecoder(nn.Module):
    def __init__(self, decoder: LdpcDecoder) -> None:
        super().__init__()
        self.code, self.iterations = decoder.code, decoder.iterations
        self._edges = np.concatenate(self.code.rows)
        self._row_ends = np.cumsum([len(row) for row in self.code.rows])

    def forward(self, llr: Tensor) -> Tensor:
        rows = check_words(llr, self.code)
        result = np.empty(llr.shape, np.int8)
        ldpc.decode(
            llr.contiguous().numpy(), self._edges, self._row_ends[:rows], self.iterations, result
        )
        return torch.from_numpy(result)


class CompiledDetector(nn.Module):
    def __init__(self, ep_weights: np.ndarray | None) -> None:
        super().__init__()
        self.ep_weights = ep_weights

    def forward(self, seen: Observation) -> Detection:
        frames, _, _, elements = check_observation(seen)
        constellations = tuple(seen.constellations)
        width = max(elements, WIDTH)

        def array(part: Tensor, dtype: type) -> np.ndarray:
            if width > elements:
                part = nn.functional.pad(part, (0, width - elements), value=1)
            return np.ascontiguousarray(part.numpy(force=True), dtype)

        inputs = [array(seen.y, np.complex64), array(seen.h, np.complex64)]
        inputs.append(array(seen.noise_var, np.float32))
        outputs = self.outputs(frames, constellations, width)
        prior = [] if seen.prior is None else [array(seen.prior, np.float32)]
        self.run(constellations, inputs, outputs, *prior)
        return Detection(*(torch.from_numpy(part[..., :elements]) for part in outputs))

    @staticmethod
    def outputs(frames: int, constellations: Constellations, elements: int) -> list[np.ndarray]:
        streams, bits = len(constellations), max(own.bits for own in constellations)
        return [
            np.empty((frames, streams, elements), np.complex64),
            np.empty((frames, streams, elements), np.float32),
            np.empty((frames, streams, bits, elements), np.float32),
        ]

    def run(
        self,
        constellations: Constellations,
        inputs: Sequence[np.ndarray],
        outputs: Sequence[np.ndarray],
        *prior: np.ndarray,
    ) -> None:
        """Call the kernel on arrays that are known to fit it."""
        antennas = inputs[0].shape[1]
        if self.ep_weights is None:
            compile_kernel(lmmse, antennas, constellations)((*inputs, *outputs))
        else:
            kernel = compile_kernel(learned_ep, antennas, constellations, len(self.ep_weights))
            kernel((*inputs, *outputs, self.ep_weights, *prior))
