"""The PyTorch backend. It runs any estimator and detector on any device, and is the reference.

Other backends derive from it, and replace the stages for which they have something faster.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from argand.nn import power
from argand.phy.backend import COUPLING_STRIDE, Backend, Effort, Plan, UserByUser, Workspace
from argand.phy.decoding import TorchUserDecoder, UserDecoder
from argand.phy.detection import Detection, LinearDetector, Observation
from argand.phy.detection.cancellation import CancellingDetector
from argand.phy.detection.ep import LearnedEpDetector
from argand.phy.detection.soft_bits import DECISION_SHARPNESS
from argand.phy.estimation.fitting import ChannelFit, ChannelFitter, KnownChannel
from argand.phy.estimation.narrowband import Narrowband
from argand.phy.hardware.fitting import CLASSICAL, HardwareModel, HardwareNetworks
from argand.phy.hardware.operations import Operations
from argand.waveform import FrameFormat, FrameLayout, UserFormat
from argand.waveform.constellation import MODULATIONS
from argand.waveform.format import Run

KEPT_PLANS = 256
"""Of layouts, each with any constellation. The one that has gone unused for longest is dropped."""
_Nested = TypeVar("_Nested")


def map_tensors(function: Callable[..., Tensor], nested: _Nested, *others: Any) -> _Nested:
    """Apply a function to each tensor in nested named tuples, and to its like in the `others`."""
    if isinstance(nested, tuple):
        parts = (map_tensors(function, *each) for each in zip(nested, *others, strict=True))
        return type(nested)(*parts)
    return function(nested, *others) if isinstance(nested, Tensor) else nested  # type: ignore[return-value]


class TorchBackend(Backend):
    """Runs PyTorch modules, and keeps the plans.

    Args:
        estimator_for: makes a layout's estimator; see `ChannelFitter`.
        detector: see `argand.phy.detection`. It is moved to the device.
        hardware: what models the radios.
    """

    def __init__(
        self,
        estimator_for: Callable[[FrameLayout], nn.Module],
        detector: nn.Module,
        device: torch.device | str = "cpu",
        hardware: HardwareNetworks = CLASSICAL,
    ) -> None:
        self.device = torch.device(device)
        self.cancels = isinstance(detector, LearnedEpDetector)
        self.detectors: dict[Effort, nn.Module] = {
            Effort.LINEAR: LinearDetector(),
            Effort.CANCELLING: CancellingDetector(),
            Effort.FULL: detector.to(self.device),
        }
        self._estimator_for = lru_cache(KEPT_PLANS)(estimator_for)
        self._fitter = lru_cache(KEPT_PLANS)(self._make_fitter)
        self._hardware_networks = hardware
        self._hardware = lru_cache(KEPT_PLANS)(self._place_hardware)
        self._plan = lru_cache(len(MODULATIONS) * KEPT_PLANS)(self.make_plan)

    def plan(self, frame_format: FrameFormat, antennas: int, known: bool = False) -> Plan:
        return self._plan(frame_format, antennas, known)

    def fitter(self, frame_format: FrameFormat) -> ChannelFitter:
        return self._fitter(frame_format)

    def hardware(self, layout: FrameLayout) -> HardwareModel:
        return self._hardware(layout)

    def detect(self, seen: Observation) -> Detection:
        return self.detectors[Effort.FULL](seen)

    def make_hardware(self, layout: FrameLayout, networks: HardwareNetworks) -> HardwareModel:
        """A model that `hardware` does not have."""
        return HardwareModel(layout, networks, Operations())

    def _place_hardware(self, layout: FrameLayout) -> HardwareModel:
        with torch.inference_mode(False):
            return self.make_hardware(layout, self._hardware_networks).to(self.device).eval()

    def make_plan(self, frame_format: FrameFormat, antennas: int, known: bool) -> Plan:
        """A plan that `plan` does not have."""
        return TorchPlan(self, frame_format)

    def decoder(self, user: UserFormat, frames: int) -> UserDecoder:
        return TorchUserDecoder(user, frames, self.device)

    def describe_decoder(self, user: UserFormat) -> str:
        """How `decoder` runs."""
        return f"PyTorch on {self.device}"

    def describe_detector(self) -> str:
        """How the chosen detector runs."""
        return f"PyTorch on {self.device}"

    def describe_hardware(self, layout: FrameLayout) -> str:
        """How the model of the radios runs."""
        return f"PyTorch on {self.device}"

    def describe(self, frame_format: FrameFormat, estimation: str) -> dict[str, str]:
        """As `Plan.describe`, for a plan that estimates in this way."""
        decoding = dict.fromkeys(map(self.describe_decoder, frame_format.coded_users))
        stages = {"estimation": estimation, "detection": self.describe_detector()}
        stages["decoding"] = "; ".join(decoding) or "none"
        return stages | {"the radios' model": self.describe_hardware(frame_format.layout)}

    def _make_fitter(self, frame_format: FrameFormat) -> ChannelFitter:
        with torch.inference_mode(False):  # its tables outlive the batch that asked for it
            fitter = ChannelFitter(frame_format, self._estimator_for(frame_format.layout))
            return fitter.to(self.device).eval()


class TorchPlan(Plan):
    """A format's `ChannelFitter`, with the backend's detectors and decoders.

    Args:
        reason: why the estimation is not compiled, on a backend where it can be.
    """

    most_frames = 2**31

    def __init__(self, backend: TorchBackend, frame_format: FrameFormat, reason: str = "") -> None:
        self.backend, self.format, self._reason = backend, frame_format, reason
        self.fitter = backend.fitter(frame_format)

    def outputs(self, frames: int) -> Detection:
        streams, bits, elements = self.format.llr_shape
        llr = torch.empty(frames, streams, bits, elements, device=self.backend.device)
        symbols = llr.new_empty(frames, streams, elements, dtype=torch.cfloat)
        return Detection(symbols, llr.new_empty(symbols.shape), llr)

    @contextmanager
    def estimate(
        self, y: Tensor, known: KnownChannel | None, out: Detection
    ) -> Iterator[Workspace]:
        yield TorchWorkspace(self, y, known, out)

    def describe(self) -> dict[str, str]:
        reason = f", as {self._reason}" if self._reason else ""
        return self.backend.describe(self.format, f"PyTorch on {self.backend.device}{reason}")


class TorchWorkspace(UserByUser):
    """Making one fits the pilots of its grids, unless their channel is `known`."""

    def __init__(
        self, plan: TorchPlan, y: Tensor, known: KnownChannel | None, out: Detection
    ) -> None:
        fit = plan.fitter.given(y, known) if known else plan.fitter(y)
        self._rms = (power(y).mean((1, 2, 3), keepdim=True) + 1e-30).sqrt()
        self._fitter, self._detectors = plan.fitter, plan.backend.detectors
        self._fit, self._out = fit, out
        self._has_prior = False
        self._assumed: dict[int, tuple[Tensor, Tensor]] = {}
        decoders = [plan.backend.decoder(user, len(fit.y)) for user in plan.format.coded_users]
        super().__init__(out.llr, torch.zeros_like(out.llr), decoders, plan.format.coded_bits)

    def rotate(self, y: Tensor, phase: Tensor) -> None:
        y = y / self._rms
        self._fit = self._fit._replace(y=y, clean=y, phase=self._fit.phase * phase[..., None])

    def replace_grids(self, frames: np.ndarray, y: Tensor) -> None:
        y = self._put(self._fit.y, frames, y / self._rms[frames], in_place=False)
        self._fit = self._fit._replace(y=y)

    def channel(self, frame: int) -> KnownChannel:
        frames = np.array([frame])
        return self._take(self._fit, frames).channel(self._rms[frames])

    def detect(self, frames: np.ndarray, effort: Effort, only_failed: bool = False) -> None:
        if len(frames):
            prior = self._take(self.prior, frames) if self._has_prior else None
            seen = self._fitter.observe(self._take(self._fit, frames), prior)
            found = _detect_runs(self._detectors[effort], seen, self._fitter.runs)
            self._out = self._put(self._out, frames, found, in_place=True)

    def feed_back(self, frames: np.ndarray) -> np.ndarray:
        self._has_prior = True
        return super().feed_back(frames)

    def assume(self, stream: int, mean: Tensor, variance: Tensor) -> None:
        self._assumed[stream] = mean, variance

    def refit(self, frames: np.ndarray, interference: np.ndarray) -> None:
        for searched in np.unique(interference):
            self._refit(frames[interference == searched], bool(searched))

    def coupling_db(self, frames: np.ndarray) -> np.ndarray:
        seen, some = (
            self._fitter.observe(self._take(self._fit, frames)),
            slice(None, None, COUPLING_STRIDE),
        )
        alone = power(seen.h[..., some]).sum(1) / seen.noise_var[:, None, some]
        loss = alone * self._take(self._out.error_var, frames)[..., some]
        return 10 * loss.clamp(min=1).log10().mean((1, 2)).numpy(force=True)

    def _refit(self, frames: np.ndarray, interference: bool) -> None:
        old = self._take(self._fit, frames)
        llr, prior, error_var = (
            self._take(part, frames) for part in (self.llr, self.prior, self._out.error_var)
        )
        assumed = {s: (mean[frames], var[frames]) for s, (mean, var) in self._assumed.items()}
        decisions = DECISION_SHARPNESS * llr + prior
        new = self._fitter.refit(old, decisions, error_var, interference, assumed)
        if new.narrowband or old.narrowband:  # then all frames have one, if only of no power
            self._fit, new = map(_with_narrowband, (self._fit, new))
        self._fit = self._put(self._fit, frames, new, in_place=False)

    def noise_cov(self, frames: np.ndarray) -> np.ndarray:
        return self._take(self._fit.estimate.noise_cov, frames).numpy(force=True)

    def snr_db(self) -> Tensor:
        return self._fit.snr_db()

    def _take(self, nested: _Nested, frames: np.ndarray) -> _Nested:
        if len(frames) == len(self.llr):
            return nested
        return map_tensors(lambda whole: whole[frames], nested)

    def _put(self, nested: _Nested, frames: np.ndarray, new: _Nested, in_place: bool) -> _Nested:
        """A fit is not changed in place, as its parts may share memory."""
        if len(frames) == len(self.llr):
            return map_tensors(Tensor.copy_, nested, new) if in_place else new
        index = torch.from_numpy(frames).to(self.llr.device)
        put = Tensor.index_copy_ if in_place else Tensor.index_copy
        return map_tensors(lambda whole, some: put(whole, 0, index, some.to(whole)), nested, new)


def _detect_runs(detector: nn.Module, seen: Observation, runs: Sequence[Run]) -> Detection:
    """A detector takes one set of constellations at a time."""
    if len(runs) == 1:
        return detector(seen)
    by_run, most_bits = [], seen.constellations[0].bits
    for run in runs:
        y, h, noise_var = (part[..., run.elements] for part in seen[:3])
        prior = None if seen.prior is None else run.own_bits(seen.prior)
        symbols, error_var, llr = detector(Observation(y, h, noise_var, run.constellations, prior))
        by_run.append(
            (symbols, error_var, nn.functional.pad(llr, (0, 0, 0, most_bits - llr.shape[2])))
        )
    return Detection(*(torch.cat(parts, -1) for parts in zip(*by_run, strict=True)))


def _with_narrowband(fit: ChannelFit) -> ChannelFit:
    none = Narrowband(torch.zeros_like(fit.y[..., 0, 0]), torch.zeros_like(fit.y[:, 0, 0].real))
    return fit._replace(narrowband=fit.narrowband or none)
