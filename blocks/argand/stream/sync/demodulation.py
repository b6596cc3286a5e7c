"""The half of synchronisation that keeps no state, and so can run in any thread or process."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from argand.kernels import compiled
from argand.kernels.cuda.driver import gpu_for, hand_over, own_stream
from argand.phy.ofdm.demodulator import Demodulator, Rotations
from argand.phy.stretch import Stretch, around
from argand.runtime.block import Block
from argand.runtime.items import Cut, Frames, RawFrames
from argand.stream.sync.finder import KEPT_STAGES
from argand.waveform import FrameLayout, Waveform

if TYPE_CHECKING:
    from argand.kernels.cuda.sync.demodulator import CudaDemodulator


@lru_cache(KEPT_STAGES)
def cpu_demodulator(layout: FrameLayout) -> Demodulator:
    """Compiled, where its FFT size allows. Streams and threads may share one."""
    return compiled(Demodulator(layout))


class _Pending(Sequence[float]):
    """Numbers that a GPU may still be working on. Reading one waits for it."""

    def __init__(self, count: int, values: Callable[[], np.ndarray]) -> None:
        self._count, self._values = count, cache(lambda: values().tolist())

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Pending(len(range(self._count)[index]), lambda: np.array(self._values()[index]))
        return self._values()[index]

    def __iter__(self) -> Iterator[float]:
        return iter(self._values())


class FrameDemodulator(Block):
    """`RawFrames` -> `Frames`, with any schedule's rotations taken out. Threads may share one."""

    inline = True

    def __init__(self, waveform: Waveform, device: torch.device | str = "cpu") -> None:
        self._waveform, self._device = waveform, torch.device(device)
        self._derotations = waveform.schedule.rotations.conj() if waveform.schedule else None
        self._gpu = gpu_for(device)

    def process(self, item: RawFrames) -> Iterator[Frames]:
        with own_stream(self._device):
            frames = self.start(item)
        pilot_cfo_hz = frames.pilot_cfo_hz and [*frames.pilot_cfo_hz]
        yield replace(frames, cfo_hz=[*frames.cfo_hz], pilot_cfo_hz=pilot_cfo_hz)

    def start(self, item: RawFrames) -> Frames:
        """Without waiting for a GPU. Until their offsets are read, only its stream may use them."""
        rough_cfo = np.concatenate([cut.cfo for cut in item.cuts])
        grid, mended = self._demodulate(item, rough_cfo)
        cfo, spacing_hz = cache(mended), self._waveform.spacing_hz
        cfo_hz, pilot_cfo_hz = _Pending(len(grid), lambda: cfo() * spacing_hz), None
        if self._waveform.schedule:
            pilot_cfo_hz = _Pending(len(grid), lambda: (cfo() - rough_cfo) * spacing_hz)
        facts = item.sample, cfo_hz, item.number, item.arrived_s
        return Frames(grid, *facts, format=item.format, pilot_cfo_hz=pilot_cfo_hz)

    def warm_up(self) -> None:
        """Demodulate a silent frame, so that kernels compile now."""
        layout = self._waveform.layout
        silence = torch.zeros(layout.frame_samples, layout.streams, dtype=torch.cfloat)
        cut = Cut(silence, np.zeros(1, int), np.zeros(1))
        list(self.process(RawFrames([cut], [0], [0], self._waveform.format)))

    @cached_property
    def _on_cpu(self) -> Demodulator:
        return cpu_demodulator(self._waveform.layout)

    @cached_property
    def _on_gpu(self) -> "CudaDemodulator":
        from argand.kernels.cuda.sync.demodulator import CudaDemodulator

        assert self._gpu
        return CudaDemodulator(self._gpu, Demodulator(self._waveform.layout), self._derotations)

    def _demodulate(
        self, item: RawFrames, rough_cfo: np.ndarray
    ) -> tuple[Tensor, Callable[[], np.ndarray]]:
        """The grids, and a function that gives their carrier offsets, in subcarriers."""
        samples, starts, _, drifts_ppm = zip(*item.cuts, strict=True)
        numbers = [(number or 0) * bool(self._waveform.schedule) for number in item.number]
        if self._gpu:
            stretches = [s if isinstance(s, Stretch) else Stretch([s.numpy()]) for s in samples]
            usual_ppm = np.repeat(drifts_ppm, [*map(len, starts)])
            try:
                return self._on_gpu(stretches, starts, numbers, rough_cfo, usual_ppm)
            except (RuntimeError, MemoryError) as error:
                hand_over(error)
                self._gpu = None
        layout = self._waveform.layout
        shape = len(rough_cfo), samples[0].shape[1], layout.symbols, len(layout.subcarriers)
        grid, cfo, first = torch.empty(shape, dtype=torch.cfloat), np.empty(len(rough_cfo)), 0
        for cut in item.cuts:
            some = slice(first, first := first + len(cut.starts))
            cfo[some] = self._demodulate_cut(cut, numbers[some], grid[some]).numpy()
        return grid, lambda: cfo

    def _demodulate_cut(self, cut: Cut, numbers: list[int], out: Tensor) -> Tensor:
        samples, firsts = around(cut.samples, cut.starts, self._waveform.layout.span_samples)
        starts, cfo = torch.from_numpy(firsts), torch.from_numpy(cut.cfo)
        demodulator = self._on_cpu
        if self._derotations is None:
            cfo, rotations = demodulator.refined_cfo(samples, starts, cfo), None
        else:
            rotations = Rotations(torch.from_numpy(self._derotations), torch.tensor(numbers))
        return demodulator(samples, starts, cfo, out, rotations, cut.drift_ppm)
