"""What the turbo loop asks of a backend, which does the steps and has no algorithm of its own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from enum import Enum

import numpy as np
import torch
from torch import Tensor

from argand.phy.decoding import UserDecoder, UserResults
from argand.phy.detection import Detection, Observation
from argand.phy.estimation.fitting import ChannelFitter, KnownChannel
from argand.phy.hardware.fitting import HardwareModel
from argand.waveform import FrameFormat, FrameLayout, UserFormat

COUPLING_STRIDE = 13
PROBE_STEP = 7919
"""A prime. Its multiples, modulo a frame's elements, spread a sample of them over every bin."""


class Effort(Enum):
    """Which detector a pass uses."""

    LINEAR = "LMMSE"
    CANCELLING = "MMSE-PIC"
    FULL = "the chosen detector"


class Steps(ABC):
    """The state of a few frames between the steps of the loop. `frames` list some of them.

    Attributes:
        frames: how many it has.
        decoders: one for each coded user.
    """

    frames: int
    decoders: Sequence[UserResults]

    @abstractmethod
    def detect(self, frames: np.ndarray, effort: Effort, only_failed: bool = False) -> None:
        """Detect under the present fit and prior, into the outputs.

        With `only_failed`, elements whose blocks have all passed may keep their last outputs.
        """

    @abstractmethod
    def refit(self, frames: np.ndarray, interference: np.ndarray) -> None:
        """As `ChannelFitter.refit`, on sharpened `llr` plus `prior`. `interference` is by frame."""

    @abstractmethod
    def coupling_db(self, frames: np.ndarray) -> np.ndarray:
        """How much SINR the last detection lost to the other streams, on average.

        It is taken on every COUPLING_STRIDE-th element.
        """

    @abstractmethod
    def noise_cov(self, frames: np.ndarray) -> np.ndarray:
        """[frame, rx, rx], as the fit has it now, on a scale that each frame keeps."""

    @abstractmethod
    def snr_db(self) -> Tensor:
        """[frame], for all of them."""

    @abstractmethod
    def decode(self, frames: np.ndarray, patient: np.ndarray) -> np.ndarray:
        """Decode the blocks that have not passed. Returns which frames have none left."""

    @abstractmethod
    def feed_back(self, frames: np.ndarray) -> np.ndarray:
        """Fill `prior`. Returns the mean doubt that it leaves of each frame's coded bits."""


class Workspace(Steps):
    """Steps on frames that are each one grid, which a model of their radios can work on too."""

    @property
    @abstractmethod
    def llr(self) -> Tensor:
        """[frame, stream, bit, element]; the detector's last. Rows may be padded."""

    @property
    @abstractmethod
    def prior(self) -> Tensor:
        """The same shape; the decoders' extrinsic LLRs, and zero where there are none."""

    @abstractmethod
    def rotate(self, y: Tensor, phase: Tensor) -> None:
        """Before any detection, swap the grids that were fitted for ones whose streams rotate.

        `phase` [frame, stream, symbol] complex is the unit factor that each stream has in `y`.
        """

    @abstractmethod
    def replace_grids(self, frames: np.ndarray, y: Tensor) -> None:
        """Have later refits take y, on the scale of the grids that these frames came with."""

    @abstractmethod
    def channel(self, frame: int) -> KnownChannel:
        """One frame's fit, with its phases and on the scale of its grid, as a batch of one."""

    def assume(self, stream: int, mean: Tensor, variance: Tensor) -> None:
        """Have refits take these [frame, element] for a stream's data, and not their decisions."""
        raise NotImplementedError

    def brief(self, elements: int) -> Detection | None:
        """What packets need of the outputs, on the host; None if all of them cost no more.

        That is the LLRs of the first `elements`, and a sample of the symbols with their error
        variances, taken at multiples of PROBE_STEP.
        """
        return None


class UserByUser(Workspace):
    """A workspace that has a `UserDecoder` for each coded user, and runs them in turn."""

    def __init__(
        self, llr: Tensor, prior: Tensor, decoders: Sequence[UserDecoder], coded_bits: int
    ) -> None:
        self._llr, self._prior, self._coded_bits = llr, prior, coded_bits
        self.frames = len(llr)
        self.decoders: Sequence[UserDecoder] = decoders

    @property
    def llr(self) -> Tensor:
        return self._llr

    @property
    def prior(self) -> Tensor:
        return self._prior

    def decode(self, frames: np.ndarray, patient: np.ndarray) -> np.ndarray:
        passed = np.ones(len(frames), bool)
        for decoder in self.decoders:
            decoder.decode(frames, self.llr, patient)
            passed &= decoder.crc_ok[frames].all(1)
        return passed

    def feed_back(self, frames: np.ndarray) -> np.ndarray:
        doubt = np.zeros(len(frames))
        for decoder in self.decoders:
            doubt += decoder.feed_back(frames, self.prior) / self._coded_bits
        return doubt


class Plan(ABC):
    """What a backend has prepared for one format and number of antennas.

    Attributes:
        most_frames: that one workspace takes.
    """

    most_frames: int

    @abstractmethod
    def outputs(self, frames: int) -> Detection:
        """Room for a batch's results. Rows may be longer than the elements."""

    @abstractmethod
    def estimate(
        self, y: Tensor, known: KnownChannel | None, out: Detection
    ) -> AbstractContextManager[Workspace]:
        """Fit grids [frame, rx, symbol, bin] to their pilots. The workspace writes to `out`."""

    def estimate_alike(
        self, y: Tensor, alike: np.ndarray, out: Detection
    ) -> AbstractContextManager[Workspace]:
        """The same, where grids with the same number in `alike` have the very same pilots.

        Those numbers do not fall. A backend may then fit such grids only once.
        """
        return self.estimate(y, None, out)

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """How each stage is run, and why, where that is not compiled."""


class Backend(ABC):
    """An estimator and a detector, and a way to run them.

    Attributes:
        cancels: the detector uses priors, so that `Effort.CANCELLING` can stand in for it.
        models_radios: a frame that is stuck may get a model of its radios.
    """

    device: torch.device
    cancels: bool
    models_radios = True

    @abstractmethod
    def plan(self, frame_format: FrameFormat, antennas: int, known: bool = False) -> Plan:
        """Kept by value. `known` says that the frames bring their channel."""

    @abstractmethod
    def decoder(self, user: UserFormat, frames: int) -> UserDecoder:
        """A new one, for a batch of so many frames."""

    @abstractmethod
    def fitter(self, frame_format: FrameFormat) -> ChannelFitter:
        """The PyTorch form of the estimation, on the device."""

    @abstractmethod
    def hardware(self, layout: FrameLayout) -> HardwareModel:
        """The model of the radios, on the device."""

    @abstractmethod
    def detect(self, seen: Observation) -> Detection:
        """Run the chosen detector outside any workspace."""
