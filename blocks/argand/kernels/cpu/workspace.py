"""The steps of the turbo loop as kernels, over `Arrays` that are used again for each batch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from argand.fec import TransportBlock
from argand.kernels.cpu import arrays
from argand.kernels.cpu.estimation.first_fit import finish_fit, fit_pilots, share_fits
from argand.kernels.cpu.estimation.impulses import ImpulseTables, cancel_impulses, impulse_tables
from argand.kernels.cpu.estimation.narrowband import null_interferer
from argand.kernels.cpu.estimation.noise import mean_snr, measure_noise, whiten_grid
from argand.kernels.cpu.estimation.phase import follow_decisions, phase_tables
from argand.kernels.cpu.estimation.pilots import pilot_tables
from argand.kernels.cpu.estimation.posterior import posterior_tables
from argand.kernels.cpu.estimation.response import response_tables
from argand.kernels.cpu.estimation.smoothing import smooth_channel, smoothing_tables
from argand.kernels.cpu.estimation.spectrum import SpectrumWeights
from argand.kernels.cpu.hardware.channel import whole_channel
from argand.kernels.lanes import WIDTH
from argand.kernels.traced import fitting
from argand.kernels.traced.detection import TracedDetector, constellation_tables, detect_stored
from argand.kernels.traced.equations import DetectorArrays
from argand.kernels.tracing import ONE_ROW, compile_step, marked_spans, whole_spans
from argand.kernels.vectors import uninitialised, zeros
from argand.phy.backend import COUPLING_STRIDE, Effort, Plan, UserByUser, Workspace
from argand.phy.decoding import UserDecoder
from argand.phy.detection import Detection
from argand.phy.estimation.design import pilot_design
from argand.phy.estimation.fitting import KnownChannel
from argand.phy.estimation.narrowband import quiet_bins
from argand.waveform import FrameFormat, FrameLayout, UserFormat

_WORKSPACE_VALUES = 600_000  # more frames share Python's cost, and fewer stay in the cache
_MOST_FRAMES = 64


def _whole_rows(y: Tensor) -> np.ndarray:
    """Grids as the kernels take them: contiguous, and at least one vector wide."""
    if y.shape[-1] < WIDTH:
        y = torch.nn.functional.pad(y, (0, WIDTH - y.shape[-1]))
    return np.ascontiguousarray(y.numpy(force=True), np.complex64)


class LayoutPlan:
    """The tables and memory for one layout and number of antennas, whatever its users send.

    Args:
        is_single: as in `FrameFormat`.
    """

    def __init__(self, layout: FrameLayout, antennas: int, is_single: bool) -> None:
        self.layout, self.antennas = layout, antennas
        self.design = design = pilot_design(layout)
        self.bins = len(layout.subcarriers)
        self.pilots = pilot_tables(design)
        self.posterior = posterior_tables(design, is_single)
        self.response = response_tables(design.tiling)
        self.phase = phase_tables(layout, design)
        self.smoothing = smoothing_tables(design)
        self.tables = arrays.layout_tables(layout, design)
        self.data_rows = np.flatnonzero(layout.data.any(1))
        self.all_rows = np.arange(layout.symbols)
        values = layout.symbols * self.bins * (antennas + 2 * layout.streams)
        self.most_frames = min(max(1, _WORKSPACE_VALUES // values), _MOST_FRAMES)
        self.most_frames = 1 if is_single else self.most_frames
        self._spare: list[arrays.Arrays] = []

    @cached_property
    def impulses(self) -> ImpulseTables:
        """Made when first wanted, as most frames never are searched for any."""
        return impulse_tables(self.layout.fft_size, self.bins, self.antennas)

    @contextmanager
    def memory(self) -> Iterator[arrays.Arrays]:
        """Each thread that is in here has its own."""
        try:
            work = self._spare.pop()
        except IndexError:
            work = arrays.allocate(self.tables, self.design, self.most_frames, self.antennas)
        yield work
        self._spare.append(work)


class CompiledPlan(Plan):
    """A format's constellations and codes, on a `LayoutPlan`."""

    def __init__(
        self,
        frame_format: FrameFormat,
        shared: LayoutPlan,
        network: SpectrumWeights,
        detectors: Mapping[Effort, TracedDetector],
        make_decoder: Callable[[UserFormat, int], UserDecoder],
        stages: dict[str, str],
    ) -> None:
        self.format, self.shared, self.network = frame_format, shared, network
        self.detectors, self.make_decoder, self._stages = detectors, make_decoder, stages
        self.most_frames = shared.most_frames
        self.bits, self.unit = constellation_tables(frame_format.constellations)
        runs = frame_format.runs if frame_format.symbol_constellations else ()
        self.mixed_runs = [(run, *constellation_tables(run.constellations)) for run in runs]

    @cached_property
    def block_vectors(self) -> np.ndarray | None:
        """[block, vector of elements]: one where a code block has bits, for user after user.

        A header counts as part of every block. None if every pass needs all of the elements.
        """
        starts = np.arange(0, arrays.element_row(self.format.layout), WIDTH)
        rows = []
        for user in self.format.users:
            if not isinstance(user.code, TransportBlock):
                return None
            symbols = np.cumsum([0, *user.code.sent_bits]) // user.constellation.bits
            edges = (user.header_symbols + symbols[:, None]) / len(user.streams)
            rows.append((edges[:-1] < starts + WIDTH) & (starts < edges[1:]) | (starts < edges[0]))
        cover = np.vstack(rows)
        return cover.astype(np.float32) if len(cover) > len(rows) else None

    def outputs(self, frames: int) -> Detection:
        streams, bits, _ = self.format.llr_shape
        length = arrays.element_row(self.format.layout)
        make_llr = zeros if self.mixed_runs or self.bits.min() < bits else uninitialised
        return Detection(
            torch.from_numpy(uninitialised(np.complex64, frames, streams, length)),
            torch.from_numpy(uninitialised(np.float32, frames, streams, length)),
            torch.from_numpy(make_llr(np.float32, frames, streams, bits, length)),
        )

    @contextmanager
    def estimate(
        self, y: Tensor, known: KnownChannel | None, out: Detection
    ) -> Iterator[Workspace]:
        with self.shared.memory() as work:
            yield CompiledWorkspace(self, work, _whole_rows(y), out)

    @contextmanager
    def estimate_alike(self, y: Tensor, alike: np.ndarray, out: Detection) -> Iterator[Workspace]:
        with self.shared.memory() as work:
            yield CompiledWorkspace(self, work, _whole_rows(y), out, alike)

    def describe(self) -> dict[str, str]:
        return self._stages


class CompiledWorkspace(UserByUser):
    """Making one fits the pilots of its grids. `alike` is as for `Plan.estimate_alike`."""

    def __init__(
        self,
        plan: CompiledPlan,
        work: arrays.Arrays,
        grids: np.ndarray,
        out: Detection,
        alike: np.ndarray | None = None,
    ) -> None:
        self._plan, self._shared, self._grids = plan, plan.shared, grids
        self._streams = plan.format.layout.streams
        self._stale = np.ones(len(grids), bool)  # the frames whose equations are not their fit's
        self._zeroed = np.zeros(len(grids), bool)  # the frames whose prior has been cleared
        self._altered: dict[int, np.ndarray | None] = {}  # those cleaned, and any channel as it was
        self._replaced: dict[int, np.ndarray] = {}
        self._assumed: dict[int, tuple[Tensor, Tensor]] = {}
        symbols, error_var, llr = (part.numpy() for part in out)
        prior = uninitialised(np.float32, *llr.shape)
        weights = plan.detectors[Effort.FULL].weights
        detector = DetectorArrays(
            work.detector.equations, prior, plan.bits, plan.unit, weights, symbols, error_var, llr
        )
        self.arrays = work = work._replace(detector=detector)
        decoders = [plan.make_decoder(user, len(grids)) for user in plan.format.coded_users]
        super().__init__(out.llr, torch.from_numpy(prior), decoders, plan.format.coded_bits)
        shared = plan.shared
        tables = shared.pilots, plan.network, shared.posterior, shared.response
        if alike is None:
            fit_pilots(grids, work, *tables)
        else:
            is_first = np.ones(len(grids), bool)
            is_first[1:] = alike[1:] != alike[:-1]
            fit_pilots(grids[is_first], work, *tables)
            share_fits(is_first, work)
        finish_fit(grids, work, shared.phase, shared.design.noise_samples)

    def rotate(self, y: Tensor, phase: Tensor) -> None:
        self._grids = _whole_rows(y)
        parts = self.arrays.phase[: len(y), :, :, : phase.shape[2]]
        rotated = (parts[:, :, 0] + 1j * parts[:, :, 1]) * phase.numpy()
        parts[:, :, 0], parts[:, :, 1] = rotated.real, rotated.imag
        for frame, grid in enumerate(self._grids):
            whiten_grid(grid, frame, self.arrays)

    def replace_grids(self, frames: np.ndarray, y: Tensor) -> None:
        self._restore(frames.tolist())
        for frame, grid in zip(frames.tolist(), _whole_rows(y), strict=True):
            self._replaced[frame] = grid
            whiten_grid(grid, frame, self.arrays)

    def channel(self, frame: int) -> KnownChannel:
        self._restore([frame])
        self._stale[frame] = True
        parts = whole_channel(frame, self.arrays, self._shared.bins)
        return KnownChannel._make(map(torch.from_numpy, parts))

    def detect(self, frames: np.ndarray, effort: Effort, only_failed: bool = False) -> None:
        if not len(frames):
            return
        if effort is not Effort.LINEAR:
            self._clear_prior(frames)
        if len(stale := frames[self._stale[frames]]):
            self._run(fitting.observe, stale, self._shared.data_rows)
            self._stale[stale] = False
        step = compile_step(detect_stored, self._streams, self._plan.detectors[effort].detect)
        spans = whole_spans(frames, length := self.llr.shape[-1])
        if only_failed and (cover := self._plan.block_vectors) is not None:
            failed = ~np.hstack([decoder.crc_ok[frames] for decoder in self.decoders])
            spans = marked_spans(frames, failed.astype(np.float32) @ cover > 0, length)
        for run, bits, unit in self._plan.mixed_runs:
            spans[:, 1:] = run.elements.start, run.elements.stop
            step(spans, ONE_ROW, self.arrays.detector._replace(bits=bits, unit=unit))
        if not self._plan.mixed_runs:
            step(spans, ONE_ROW, self.arrays.detector)

    def feed_back(self, frames: np.ndarray) -> np.ndarray:
        self._clear_prior(frames)
        return super().feed_back(frames)

    def assume(self, stream: int, mean: Tensor, variance: Tensor) -> None:
        self._assumed[stream] = mean, variance

    def refit(self, frames: np.ndarray, interference: np.ndarray) -> None:
        shared, work = self._shared, self.arrays
        self._clear_prior(frames)
        self._restore(frames.tolist())
        self._stale[frames] = True
        self._decide(frames)
        follow_decisions(frames, work, shared.phase)
        self._run(fitting.step_channel, frames, ONE_ROW)
        smooth_channel(frames, work, shared.smoothing, shared.response)
        self._run(fitting.subtract_signal, frames, shared.all_rows)
        quiet = self._search_interference(frames[interference])

        weight = np.ones((len(frames), work.trust.shape[1]), np.float32)
        old_root = {frame: work.root[frame].copy() for frame in quiet}
        for frame, bins in quiet.items():
            weight[frames == frame, : shared.bins] = (bins / bins.mean()).numpy()
        measure_noise(frames, work, weight, shared.layout.data_elements)
        work.trust[frames, : shared.bins] = 1
        for frame, bins in quiet.items():
            self._altered[frame] = work.parts[frame].copy()
            null_interferer(frame, work, work.whiten[frame] @ old_root[frame], bins)

    def coupling_db(self, frames: np.ndarray) -> np.ndarray:
        detector = self.arrays.detector
        some = slice(0, self._shared.layout.data_elements, COUPLING_STRIDE)
        alone = detector.equations.diagonal(axis1=1, axis2=2).mT[frames, :, some]
        loss = alone * detector.error_var[frames, :, some]
        return 10 * np.log10(np.maximum(loss, 1)).mean((1, 2))

    def noise_cov(self, frames: np.ndarray) -> np.ndarray:
        root = self.arrays.root[frames]
        return root @ root.conj().mT

    def snr_db(self) -> Tensor:
        self._restore([frame for frame, parts in self._altered.items() if parts is not None])
        snr = np.empty(len(self._grids), np.float32)
        mean_snr(self.arrays, self._shared.bins, snr)
        return torch.from_numpy(10 * np.log10(snr + 1e-10))

    def _run(self, step: Callable[..., None], frames: np.ndarray, rows: np.ndarray) -> None:
        spans = whole_spans(frames, self.arrays.trust.shape[1])
        compile_step(step, self._streams)(spans, rows, self.arrays)

    def _decide(self, frames: np.ndarray) -> None:
        """Fill `sent`. A stream that is assumed has no bits, so the step leaves it as it is."""
        work = self.arrays
        if self._assumed:
            bits, is_data = work.detector.bits.copy(), work.is_data > 0
            for stream, (mean, variance) in self._assumed.items():
                bits[stream] = 0
                for frame in frames.tolist():
                    sent = work.sent[frame, :, stream]
                    sent[:] = work.known[:, stream]
                    sent.swapaxes(1, 2)[is_data] = torch.view_as_real(mean[frame]).numpy()
                    work.sent_var[frame, :, stream][is_data] = variance[frame].numpy()
            work = work._replace(detector=work.detector._replace(bits=bits))
        spans, rows = whole_spans(frames, work.trust.shape[1]), self._shared.all_rows
        decide = compile_step(fitting.decide, self._streams)
        for run, bits, unit in self._plan.mixed_runs:
            detector = work.detector._replace(bits=bits, unit=unit)
            decide(spans, run.symbols, work._replace(detector=detector))
            rows = np.setdiff1d(rows, run.symbols)
        decide(spans, rows, work)

    def _search_interference(self, frames: np.ndarray) -> dict[int, Tensor]:
        """Cancel impulses. Returns `quiet_bins` for each frame that has a narrowband interferer."""
        if not len(frames):
            return {}
        self._altered |= dict.fromkeys(frames.tolist())
        bin_power = np.empty((len(frames), self.arrays.trust.shape[1]), np.float32)
        if not cancel_impulses(frames, self.arrays, self._shared.impulses, bin_power):
            return {}
        quiet = quiet_bins(torch.from_numpy(bin_power[:, : self._shared.bins]))
        pairs = [] if quiet is None else zip(frames.tolist(), quiet, strict=True)
        return {frame: bins for frame, bins in pairs if (bins < 1).any()}

    def _clear_prior(self, frames: np.ndarray) -> None:
        """Only once it is needed: a frame that passes at once never touches that memory."""
        if len(fresh := frames[~self._zeroed[frames]]):
            self.arrays.detector.prior[fresh] = 0
            self._zeroed[fresh] = True

    def _restore(self, frames: list[int]) -> None:
        """Undo what was done about interference, which each refit measures afresh."""
        for frame in self._altered.keys() & frames:
            whiten_grid(self._replaced.get(frame, self._grids[frame]), frame, self.arrays)
            if (parts := self._altered.pop(frame)) is not None:
                self.arrays.parts[frame] = parts
