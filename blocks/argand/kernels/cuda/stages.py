"""Launching kernels on PyTorch's tensors, and the modules that stand in for PyTorch stages so."""

from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial
from typing import Any

import torch
from numba import config, cuda
from torch import Tensor

from argand.fec import LdpcCode
from argand.fec.ldpc_decoder import LdpcDecoder
from argand.kernels.cpu.decoding.ldpc import check_words
from argand.kernels.cuda import ldpc
from argand.kernels.cuda.threads import Kinds, trace
from argand.kernels.traced.detection import (
    ObservedArrays,
    TracedDetector,
    constellation_tables,
    detect_observed,
    llr_shape,
)
from argand.kernels.traced.equations import DetectorArrays
from argand.phy.detection import Detection, Observation
from argand.phy.tables import Tables
from argand.phy.transfers import constant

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
        *(view(each) if isinstance(each, Tensor) else each for each in arguments)
    )


def named_tensors(work: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Those in nested named tuples, by their dotted names."""
    for name, member in work._asdict().items():
        if isinstance(member, tuple):
            yield from named_tensors(member, f"{prefix}{name}.")
        elif member is not None:
            yield prefix + name, member


def kinds_of(work: Any) -> Kinds:
    """What `trace` needs to know of these tensors."""
    return tuple(
        (name, "c" if tensor.is_complex() else "f" if tensor.is_floating_point() else "i")
        for name, tensor in named_tensors(work)
    )


def run_step(
    step: Callable[..., None],
    frames: Tensor,
    rows: Tensor,
    length: int,
    work: Any,
    *settings: Hashable,
) -> None:
    """Launch a traced step, as `compile_step`'s result would run it on whole frames."""
    threads = min(_THREADS, length)
    blocks = -(-length // threads), len(rows), len(frames)
    tensors = (tensor for _, tensor in named_tensors(work))
    function = trace(step, kinds_of(work), *settings)
    _launch(function, blocks, (threads, 1, 1), frames, rows, length, *tensors)


class CudaDetector(Tables):
    """Stands in for the detector that `twin` was made from."""

    weights: Tensor

    def __init__(self, twin: TracedDetector) -> None:
        super().__init__()
        self._detect = twin.detect
        self.keep(weights=twin.weights)

    def arrays(self, seen: Observation) -> ObservedArrays:
        """Its inputs, and room for its outputs."""
        frames, streams, _, elements = shape = llr_shape(seen)
        y, h = (part.resolve_conj().to(torch.cfloat).contiguous() for part in (seen.y, seen.h))
        noise_var = seen.noise_var.float().contiguous()
        bits, unit = constellation_tables(seen.constellations)
        detector = DetectorArrays(
            equations=None,
            prior=noise_var.new_zeros(shape)
            if seen.prior is None
            else seen.prior.float().contiguous(),
            bits=constant(tuple(bits), torch.long, y.device),
            unit=constant(tuple(unit), torch.float, y.device),
            weights=self.weights,
            symbols=y.new_empty(frames, streams, elements),
            error_var=noise_var.new_empty(frames, streams, elements),
            llr=noise_var.new_zeros(shape),
        )
        return ObservedArrays(y, h, noise_var, detector)

    def forward(self, seen: Observation) -> Detection:
        work = self.arrays(seen)
        frames, streams, elements = work.detector.symbols.shape
        every = torch.arange(frames, device=work.y.device)
        run_step(detect_observed, every, every[:1], elements, work, streams, self._detect)
        return Detection(work.detector.symbols, work.detector.error_var, work.detector.llr)


class CudaLdpcDecoder(LdpcDecoder):
    """An `LdpcDecoder` whose iterations are one kernel."""

    def resume(self, posterior: Tensor, messages: Tensor, patient: Tensor) -> tuple[Tensor, Tensor]:
        check_words(posterior, self.code)
        words, columns, z = posterior.shape
        if messages.shape != (words, self.code.edge_count(columns), z) or len(patient) != words:
            raise ValueError(f"messages {messages.shape} do not fit words {posterior.shape}")
        posterior, messages = posterior.contiguous().clone(), messages.contiguous().clone()
        if words:
            edges, row_ends = _tables(self.code, posterior.device)
            tables = edges, row_ends[: columns - self.code.info_columns], self.iterations
            _launch(ldpc.decode, words, z, posterior, messages, patient.to(torch.int8), *tables)
        return posterior, messages


@cache
def _tables(code: LdpcCode, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(code.edges).to(device), torch.from_numpy(code.row_ends).to(device)
