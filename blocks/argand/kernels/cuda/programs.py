"""The graphs of the turbo loop: the first pass, and an iteration.

Each ends by detecting, decoding and summing up, and each of its kernels has a list of frames. So a
second look, or a refit alone, is the same graph with some lists left empty.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from argand.kernels.cuda.decoding.arrays import DecoderArrays
from argand.kernels.cuda.decoding.transport import DECODING
from argand.kernels.cuda.estimation.arrays import FitArrays
from argand.kernels.cuda.estimation.noise import whiten_grids
from argand.kernels.cuda.estimation.phase import following_steps, tracking_steps
from argand.kernels.cuda.estimation.pilots import TO_TAPS
from argand.kernels.cuda.estimation.posterior import fitting_steps
from argand.kernels.cuda.estimation.residual import FROM_RESIDUAL, clean_grids
from argand.kernels.cuda.estimation.spectrum import TO_SPECTRA
from argand.kernels.cuda.language import Kernel
from argand.kernels.cuda.memory import Program
from argand.kernels.cuda.sites import sites
from argand.kernels.cuda.slots import (
    Schema,
    Step,
    c64,
    f32,
    given,
    i32,
    order,
    result,
    scratch,
    table,
)
from argand.kernels.traced import fitting
from argand.kernels.traced.detection import Detector, detect_stored
from argand.kernels.traced.lmmse import cancel_interference, lmmse
from argand.phy.backend import COUPLING_STRIDE, PROBE_STEP, Effort
from argand.phy.estimation.basis import TIME_ORDERS

DETECTOR_THREADS = 128  # they need many registers
LIST_OF = {Effort.LINEAR: "linear", Effort.CANCELLING: "cancelling", Effort.FULL: "full"}


class DetectionArrays(Schema):
    """Those of `argand.kernels.traced.equations.DetectorArrays`, but for the equations."""

    bits = table(i32, "stream")
    unit = table(f32, "stream")
    weights = table(f32, "pass weight")
    llr = DecoderArrays.llr
    prior = DecoderArrays.prior
    symbols = given(c64, "frame stream element")
    error_var = given(f32, "frame stream element")


class LoopArrays(DetectionArrays):
    """What lies between the fit and the decoders."""

    linear = order(i32, "listed")
    cancelling = order(i32, "listed")
    full = order(i32, "listed")
    touched = order(i32, "listed")  # by any step of this replay

    equations = scratch(f32, "frame stream equation element")

    snr = result(f32, "frame")
    coupling = result(f32, "frame")  # in nepers
    probed_symbols = result(c64, "frame stream probe")
    probed_error_var = result(f32, "frame stream probe")


class TurboArrays(DecoderArrays, LoopArrays, FitArrays):
    """All of them."""

    counts = FitArrays.counts


def _traced(step: Callable[..., None], frames: str, rows: str | None, **renamed: str) -> Callable:
    """The kernel that runs a traced step along the bins, on a list or a count of `rows`."""

    def kernel(k: Kernel, w: Any, streams: int) -> None:
        on_rows = {None: 1, "all": w.size.symbol, "data": w.data_rows}[rows]
        for site, work in sites(k, w, getattr(w, frames), on_rows, w.size.bin, **renamed):
            step(site, work, streams)

    kernel.__name__ = step.__name__
    return kernel


_OBSERVE = _traced(fitting.observe, "stale", "data", white="clean_white", parts="clean_parts")
_DECIDE = _traced(fitting.decide, "refitted", "all")
_STEP_CHANNEL = _traced(fitting.step_channel, "refitted", None)
_SUBTRACT_SIGNAL = _traced(fitting.subtract_signal, "refitted", "all")


def detect(k: Kernel, w: Any, streams: int, detector: Detector, frames: str) -> None:
    """Run a traced detector on one list of frames."""
    for site, work in sites(k, w, getattr(w, frames), 1, w.size.element):
        detect_stored(site, work, streams, detector)


def sum_up(k: Kernel, w: Any) -> None:
    """Each frame's SNR, and a sample of its last detection. Both skip elements."""
    size = w.size
    bin_stride = 1 + size.bin // 256
    bins = (size.bin + bin_stride - 1) // bin_stride
    elements = (size.element + COUPLING_STRIDE - 1) // COUPLING_STRIDE
    for f in k.blocks(w.touched):
        signal = k.block_sum(
            k.sum(
                w.root[f, r, q] * w.parts.planar[f, v, s, q, bin_stride * n] for q in k.range(r + 1)
            ).power()
            for v, s, r, n in k.threads(TIME_ORDERS, size.stream, size.rx, bins)
        )
        noise = k.block_sum(w.root[f, r, q].power() for r, q in k.threads(size.rx, size.rx))
        coupling = k.variable(0.0)
        for s in k.range(size.stream):
            places = (COUPLING_STRIDE * n for n in k.threads(elements))
            seen = ((w.equations[f, s, s, n], w.error_var[f, s, n]) for n in places)
            coupling.value += k.block_sum((alone * v).at_least(1).log() for alone, v in seen)
        for s, n in k.threads(size.stream, size.probe):
            place = n * PROBE_STEP % size.element
            w.probed_symbols[f, s, n] = w.symbols[f, s, place]
            w.probed_error_var[f, s, n] = w.error_var[f, s, place]
        with k.when(~k.thread):
            w.snr[f] = signal / noise / (size.stream * bins)
            w.coupling[f] = coupling.value / (size.stream * elements)


class Programs(NamedTuple):
    """For one number of streams and one detector."""

    first_pass: Program
    tracked_first_pass: Program  # for frames that have pilots among their data
    iteration: Program


@cache
def turbo_programs(streams: int, detector: Detector) -> Programs:
    """Trace them. The cheap detectors are always the same."""
    detectors = {
        Effort.LINEAR: lmmse,
        Effort.CANCELLING: cancel_interference,
        Effort.FULL: detector,
    }

    def ending(*efforts: Effort) -> tuple[Step, ...]:
        return (
            Step(whiten_grids, ("stale",)),
            Step(clean_grids),
            Step(_OBSERVE, (streams,)),
            *(Step(detect, (streams, detectors[e], LIST_OF[e]), DETECTOR_THREADS) for e in efforts),
            *DECODING,
            Step(sum_up),
        )

    first_fit = *TO_TAPS, *TO_SPECTRA, *fitting_steps(refit=False)
    without_priors = ending(Effort.LINEAR, Effort.FULL)
    refit = (
        Step(_DECIDE, (streams,)),
        *following_steps(streams, "refitted"),
        Step(_STEP_CHANNEL, (streams,), DETECTOR_THREADS),
        *fitting_steps(refit=True),
        Step(_SUBTRACT_SIGNAL, (streams,)),
        *FROM_RESIDUAL,
    )
    return Programs(
        Program(TurboArrays, [*first_fit, *without_priors]),
        Program(TurboArrays, [*first_fit, *tracking_steps(streams), *without_priors]),
        Program(TurboArrays, [*refit, *ending(*Effort)]),
    )
