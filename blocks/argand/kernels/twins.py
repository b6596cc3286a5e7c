"""Which stages have a twin."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from argand.kernels.cpu import fft
from argand.kernels.cpu.decoding.transport import CompiledCollector
from argand.kernels.cpu.detectors import CompiledDecoder, CompiledDetector
from argand.kernels.cpu.sync.bursts import CompiledSearch
from argand.kernels.cpu.sync.demodulator import CompiledDemodulator
from argand.kernels.cpu.sync.slots import CompiledEvidence, CompiledProfile
from argand.kernels.cpu.workspace import CompiledFirstTry
from argand.kernels.cuda.graphs import GraphedFirstTry
from argand.kernels.traced.ep import pack_weights
from argand.phy.decoding.ldpc import LdpcDecoder
from argand.phy.decoding.transport import Collector
from argand.phy.detection import LinearDetector
from argand.phy.detection.ep import LearnedEpDetector
from argand.phy.detection.tree_search import SearchDetector
from argand.phy.ofdm.demodulator import Demodulator
from argand.phy.sync.bursts import FrameSearch
from argand.phy.sync.slots import DelayProfile, PilotEvidence
from argand.phy.turbo import FirstTry

_Stage = TypeVar("_Stage", bound=nn.Module)
_PLAIN: dict[type, Any] = {
    Collector: CompiledCollector,
    DelayProfile: CompiledProfile,
    Demodulator: CompiledDemodulator,
    FrameSearch: CompiledSearch,
    LdpcDecoder: CompiledDecoder,
    PilotEvidence: CompiledEvidence,
}


def compiled(stage: _Stage) -> _Stage:
    """Put CPU twins in place of the stage and of its parts, where they have one.

    Twins are for inference with the present weights. A kernel's first call compiles it, which
    takes seconds and is then kept on disk.
    """
    return _replace(stage, _cpu_twin)


def placed(stage: _Stage, device: torch.device | str) -> _Stage:
    """The stage on that device, with the twins that the device has."""
    kind = torch.device(device).type
    if kind == "cpu":
        return compiled(stage)
    if kind == "cuda":
        if find_spec("numba_cuda"):
            stage = _replace(stage, cuda_twin)
        stage = _replace(stage, _graphed)
    return stage.to(device)


def _replace(stage: nn.Module, twin: Callable[[Any], Any]) -> Any:
    for name, part in stage.named_children():
        setattr(stage, name, _replace(part, twin))
    return twin(stage)


def _detector(stage: Any, kind: Callable[[np.ndarray | None], nn.Module]) -> Any:
    if type(stage) is LearnedEpDetector:
        return kind(pack_weights(stage))
    return kind(None) if type(stage) is LinearDetector and not stage.zero_forcing else stage


def _cpu_twin(stage: Any) -> Any:
    if twin := _PLAIN.get(type(stage)):
        return twin(stage) if not hasattr(stage, "fft_size") or fft.fits(stage.fft_size) else stage
    if type(stage) is FirstTry and isinstance(stage.detector, CompiledDetector):
        return CompiledFirstTry(stage, stage.detector) if CompiledFirstTry.fits(stage) else stage
    return _detector(stage, CompiledDetector)


def _graphed(stage: Any) -> Any:
    """The search detectors are references, which copy tables up as they go."""
    fit = type(stage) is FirstTry and not isinstance(stage.detector, SearchDetector)
    return GraphedFirstTry(stage) if fit else stage


def cuda_twin(stage: Any) -> Any:
    """It needs the `cuda` extra."""
    from argand.kernels.cuda.twins import CudaDecoder, CudaDetector

    return CudaDecoder(stage) if type(stage) is LdpcDecoder else _detector(stage, CudaDetector)
