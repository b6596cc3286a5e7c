"""Which stages have a twin."""

from typing import Any, TypeVar

import torch
from torch import nn

from argand.kernels.collecting import CompiledCollector
from argand.kernels.ep import pack_weights
from argand.kernels.first_try import CompiledFirstTry
from argand.kernels.ofdm import CompiledDemodulator
from argand.kernels.search import CompiledSearch
from argand.kernels.twins import CompiledDecoder, CompiledDetector
from argand.phy.decoding import Collector
from argand.phy.detection import LinearDetector
from argand.phy.ep import LearnedEpDetector
from argand.phy.ldpc import LdpcDecoder
from argand.phy.ofdm import Demodulator
from argand.phy.receiver import FirstTry
from argand.phy.search import FrameSearch

_Stage = TypeVar("_Stage", bound=nn.Module)
_PLAIN: dict[type, Any] = {
    Collector: CompiledCollector,
    Demodulator: CompiledDemodulator,
    FrameSearch: CompiledSearch,
    LdpcDecoder: CompiledDecoder,
}


def compiled(stage: _Stage) -> _Stage:
    """Put CPU twins in place of the stage and of its parts, where they have one.

    Twins are for inference with the present weights. A kernel's first call compiles it, which
    takes seconds and is then kept on disk.
    """
    for name, part in stage.named_children():
        setattr(stage, name, compiled(part))
    return _twin(stage)


def placed(stage: _Stage, device: torch.device | str) -> _Stage:
    """The stage on that device, with the twins that the device has."""
    return compiled(stage) if torch.device(device).type == "cpu" else stage.to(device)


def _twin(stage: Any) -> Any:
    if type(stage) is LearnedEpDetector:
        return CompiledDetector(pack_weights(stage))
    if type(stage) is LinearDetector and not stage.zero_forcing:
        return CompiledDetector(None)
    if twin := _PLAIN.get(type(stage)):
        return twin(stage)
    if type(stage) is FirstTry and isinstance(stage.detector, CompiledDetector):
        return CompiledFirstTry(stage, stage.detector) if CompiledFirstTry.fits(stage) else stage
    return stage
