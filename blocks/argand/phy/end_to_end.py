"""Running an end-to-end network in place of the estimator and the detector.

Such a network has `forward(grid)`, which maps a `Grid` to LLRs [frame, stream, bit, symbol, bin].
With `forward(grid, prior)` it takes part in the turbo loop. The prior then holds the decoder's LLRs
in that same shape, or zeros in the first pass, and the output must not repeat them.

The network gives nothing but soft bits. So the symbols, the channel and the SNR that go with them
are those of least squares and LMMSE.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial

import numpy as np
from torch import Tensor, nn

from argand.errors import ArgandError
from argand.phy.backend import Backend, Effort, Plan, Workspace
from argand.phy.decoding import UserDecoder
from argand.phy.detection import Detection, Observation
from argand.phy.estimation.fitting import ChannelFit, ChannelFitter, KnownChannel
from argand.phy.grid import Grid, takes_two_inputs
from argand.phy.hardware.fitting import HardwareModel
from argand.phy.reference import KEPT_PLANS, TorchBackend, TorchPlan, TorchWorkspace
from argand.waveform import FrameFormat, FrameLayout, UserFormat

_BATCH_ELEMENTS = 2**15  # a convolution's activations then stay in the cache


def grid_of(fitter: ChannelFitter, fit: ChannelFit) -> Grid:
    """What a network is given of these frames."""
    noise_power = fit.estimate.noise_cov.diagonal(dim1=1, dim2=2).real.mean(1)
    h = fit.estimate.h * fit.phase[:, None]
    return Grid(fit.y, fitter.known, fitter.is_data > 0, h, noise_power, fitter.constellations)


def soft_bits(network: nn.Module, grid: Grid, prior: Tensor) -> Tensor:
    """Call a network. The prior and the result are [frame, stream, bit, element]."""
    llr = network(grid, grid.on_grid(prior)) if takes_two_inputs(network) else network(grid)
    shape = *prior.shape[:3], *grid.data_mask.shape
    if not isinstance(llr, Tensor) or llr.shape != shape or not llr.is_floating_point():
        got = f"{llr.dtype} {[*llr.shape]}" if isinstance(llr, Tensor) else type(llr).__name__
        raise ArgandError(
            f"{type(network).__name__} must return real LLRs [frame, stream, bit, symbol, bin], "
            f"here {[*shape]}, but returned {got}"
        )
    return grid.on_data(llr)


class EndToEndBackend(Backend):
    """A network's soft bits, beside the other results and the decoders of a `plain` backend."""

    cancels = models_radios = False

    def __init__(self, network: nn.Module, plain: TorchBackend) -> None:
        self.device, self._plain = plain.device, plain
        self._plan = lru_cache(KEPT_PLANS)(partial(_NetworkPlan, network.to(self.device), plain))

    def plan(self, frame_format: FrameFormat, antennas: int, known: bool = False) -> Plan:
        return self._plan(frame_format)

    def decoder(self, user: UserFormat, frames: int) -> UserDecoder:
        return self._plain.decoder(user, frames)

    def fitter(self, frame_format: FrameFormat) -> ChannelFitter:
        return self._plain.fitter(frame_format)

    def hardware(self, layout: FrameLayout) -> HardwareModel:
        return self._plain.hardware(layout)

    def detect(self, seen: Observation) -> Detection:
        return self._plain.detect(seen)


class _NetworkPlan(TorchPlan):
    def __init__(self, network: nn.Module, plain: TorchBackend, frame_format: FrameFormat) -> None:
        if frame_format.symbol_constellations:
            raise ArgandError("an end-to-end network needs one modulation on all symbols")
        super().__init__(plain, frame_format)
        self.network = network
        self.most_frames = max(1, _BATCH_ELEMENTS // frame_format.layout.data_elements)

    @contextmanager
    def estimate(
        self, y: Tensor, known: KnownChannel | None, out: Detection
    ) -> Iterator[Workspace]:
        yield _NetworkWorkspace(self, y, known, out)

    def describe(self) -> dict[str, str]:
        ours = f"{type(self.network).__name__}, in PyTorch on {self.backend.device}"
        return super().describe() | {"detection": ours, "the radios' model": "none"}


class _NetworkWorkspace(TorchWorkspace):
    def __init__(
        self, plan: _NetworkPlan, y: Tensor, known: KnownChannel | None, out: Detection
    ) -> None:
        super().__init__(plan, y, known, out)
        self._network = plan.network

    def detect(self, frames: np.ndarray, effort: Effort, only_failed: bool = False) -> None:
        """Every pass is the network's, whatever its effort."""
        if len(frames):
            super().detect(frames, Effort.LINEAR)
            grid = grid_of(self._fitter, self._take(self._fit, frames))
            llr = soft_bits(self._network, grid, self._take(self.prior, frames))
            self._put(self.llr, frames, llr, in_place=True)

    def refit(self, frames: np.ndarray, interference: np.ndarray) -> None:
        """Nothing: the network was trained on the pilots' fit, and makes its own use of priors."""
