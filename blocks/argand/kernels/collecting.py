"""The twin of `Collector`."""

import numpy as np
import torch
from torch import Tensor, nn

from argand.kernels.target import kernel
from argand.phy.decoding import Collector
from argand.phy.ldpc import CHANNEL_LIMIT


@kernel
def _collect(
    llr: np.ndarray,
    start: int,
    scale: np.ndarray,
    source: np.ndarray,
    filler: np.ndarray,
    out: np.ndarray,
) -> None:
    steps, limit = np.zeros(len(scale) + 1, np.int8), np.float32(CHANNEL_LIMIT)
    for f in range(len(llr)):
        own, word, first = llr[f, start:], out[f], source[0]
        for n in range(len(scale)):
            value = own[n] * scale[n]
            value = value if value == value else np.float32(0)
            steps[n] = np.int32(np.rint(min(max(value, -limit), limit)))
        for n in range(len(word)):
            word[n] = steps[first[n]]
        if len(source) > 1:
            for n in range(len(word)):
                total = 0
                for copy in range(len(source)):
                    total += steps[source[copy, n]]
                word[n] = min(max(total, -CHANNEL_LIMIT), CHANNEL_LIMIT)
        for n in range(len(word)):
            word[n] += filler[n]


class CompiledCollector(nn.Module):
    def __init__(self, stage: Collector) -> None:
        super().__init__()
        self._span, self._shape = stage.span, stage.shape
        self._tables = (
            stage.scale.numpy(),
            stage.source.numpy().astype(np.uint32),
            stage.filler.numpy(),
        )

    def forward(self, llr: Tensor) -> Tensor:
        own = np.ascontiguousarray(llr.numpy(force=True), np.float32).reshape(len(llr), -1)
        if own.shape[1] < self._span.stop:
            raise ValueError(f"LLRs shaped {tuple(llr.shape)} do not hold this user's bits")
        out = np.empty((len(llr), *self._shape), np.int8)
        _collect(own, self._span.start, *self._tables, out.reshape(len(out), -1))
        return torch.from_numpy(out)
