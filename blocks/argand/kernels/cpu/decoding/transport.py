"""The twin of `Collector`."""

import numpy as np
import torch
from torch import Tensor, nn

from argand.kernels.target import nonallocating
from argand.phy.decoding.ldpc import CHANNEL_LIMIT
from argand.phy.decoding.transport import Collector


@nonallocating
def _collect(
    llr: np.ndarray, start: int, tables: tuple, steps: np.ndarray, out: np.ndarray
) -> None:
    (scale, runs, copies, filler), limit = tables, np.float32(CHANNEL_LIMIT)
    for f in range(len(llr)):
        own, word = llr[f, start:], out[f]
        for n in range(len(scale)):
            value = own[n] * scale[n]
            value = value if value == value else np.float32(0)
            steps[n] = np.int32(np.rint(min(max(value, -limit), limit)))
        for n in range(len(word)):
            word[n] = filler[n]
        for run in range(len(runs)):
            source, target, stride = steps[runs[run, 0] :], word[runs[run, 1] :], runs[run, 3]
            if stride == 1:  # apart, so that it is vectorised
                for n in range(runs[run, 2]):
                    target[n] = source[n]
            else:
                for n in range(runs[run, 2]):
                    target[n * stride] = source[n]
        for n in range(copies.shape[1]):
            total = np.intp(word[n])
            for copy in range(len(copies)):
                total += steps[copies[copy, n]]
            word[n] = word[n] if filler[n] else min(max(total, -CHANNEL_LIMIT), CHANNEL_LIMIT)


def _runs(source: np.ndarray, unsent: int) -> np.ndarray:
    """A gather as [run, (first source, first target, count, stride of the targets)].

    The interleaver writes by rows and reads by columns, so there are only a few for each block.
    """
    targets = np.argsort(source)[: np.count_nonzero(source != unsent)]
    sources = source[targets]
    strides, adjacent = np.diff(targets), np.diff(sources) == 1
    changes = np.r_[False, strides[1:] != strides[:-1]]
    firsts = np.flatnonzero(np.r_[True, ~adjacent | (strides < 0) | changes])
    counts = np.diff(np.r_[firsts, len(targets)])
    return np.stack([sources[firsts], targets[firsts], counts, np.r_[strides, 1][firsts]], 1)


class CompiledCollector(nn.Module):
    def __init__(self, stage: Collector) -> None:
        super().__init__()
        self._span, self._shape = stage.span, stage.shape
        scale, source = stage.scale.numpy(), stage.source.numpy()
        copies = source[1:, : source.shape[1] * (len(source) > 1)].astype(np.uint32)
        runs = _runs(source[0], len(scale)).astype(np.uintp)
        self._tables = scale, runs, copies, stage.filler.numpy()

    def forward(self, llr: Tensor) -> Tensor:
        own = np.ascontiguousarray(llr.numpy(force=True), np.float32).reshape(len(llr), -1)
        if own.shape[1] < self._span.stop:
            raise ValueError(f"LLRs shaped {tuple(llr.shape)} do not hold this user's bits")
        out = np.empty((len(llr), *self._shape), np.int8)
        steps = np.zeros(len(self._tables[0]) + 1, np.int8)
        _collect(own, self._span.start, self._tables, steps, out.reshape(len(out), -1))
        return torch.from_numpy(out)
