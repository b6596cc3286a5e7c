"""The steps of the turbo loop on a GPU.

A step only adds its frames to a list. When the loop needs an answer, one graph runs all the steps
that are listed, and brings down all that the loop may ask before its next steps.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from argand.kernels.cpu.evm import MOST_SYMBOLS
from argand.kernels.cuda.decoding.arrays import UserBlocks
from argand.kernels.cuda.driver import Gpu
from argand.kernels.cuda.hardware.channel import whole_channel
from argand.kernels.cuda.memory import Arena, Binding, Constants, borrow
from argand.kernels.cuda.programs import LIST_OF, Programs, TurboArrays
from argand.kernels.cuda.slots import Place
from argand.phy.backend import Effort, Plan, Workspace
from argand.phy.detection import Detection
from argand.phy.estimation.fitting import KnownChannel
from argand.waveform import FrameFormat

_WORKSPACE_BYTES = 2**29
_MOST_FRAMES = 256
_PROBE_SHARE = 1 / 64  # of the symbols come down with the packets, for their EVM
_LEAST_PROBES = 16
# The lists in the order in which a graph takes them. Those of one stage may not share a frame.
_STAGES = {"fresh": 0, "refitted": 0, "linear": 1, "cancelling": 1, "full": 1, "decoded": 2}
_NO_FRAMES = np.zeros(0, np.intp)


class CudaPlan(Plan):
    """A format's tables on the GPU. It has no graphs of its own."""

    def __init__(
        self,
        gpu: Gpu,
        frame_format: FrameFormat,
        antennas: int,
        constants: Sequence[Constants],
        programs: Programs,
        stages: dict[str, str],
    ) -> None:
        self.gpu, self.format, self.programs = gpu, frame_format, programs
        self._antennas, self._constants, self._stages = antennas, constants, stages
        self.binding = lru_cache(32)(self._make_binding)
        is_tracked = frame_format.layout.tracking.any()
        self.first_pass = programs.tracked_first_pass if is_tracked else programs.first_pass
        frame_bytes = self.binding(1).bytes[Place.SCRATCH]
        self.most_frames = min(max(1, _WORKSPACE_BYTES // frame_bytes), _MOST_FRAMES)

    def outputs(self, frames: int) -> Detection:
        streams, bits, elements = self.format.llr_shape
        return Detection(
            self.gpu.empty(frames, streams, elements, dtype=torch.cfloat),
            self.gpu.empty(frames, streams, elements, dtype=torch.float),
            self.gpu.empty(frames, streams, bits, elements, dtype=torch.float),
        )

    @contextmanager
    def estimate(
        self, y: Tensor, known: KnownChannel | None, out: Detection
    ) -> Iterator[Workspace]:
        prior = self.gpu.empty(*out.llr.shape, dtype=torch.float)
        y = _packed(y)
        arena = borrow(self.gpu, self.binding(len(y)), y=y, prior=prior, **out._asdict())
        for program in self.programs:  # so that the first iteration does not wait for its graph
            arena.prepare(program)
        yield CudaWorkspace(self, arena, y, out, prior)
        arena.give_back()

    def describe(self) -> dict[str, str]:
        return self._stages

    def _make_binding(self, frames: int) -> Binding:
        sizes, antennas = self._constants[0].sizes, self._antennas
        elements = self.format.layout.data_elements
        return Binding(
            TurboArrays,
            self._constants,
            frame=frames,
            listed=frames + 1,
            rx=antennas,
            bit=self.format.llr_shape[1],
            probe=min(elements, MOST_SYMBOLS, max(_LEAST_PROBES, int(_PROBE_SHARE * elements))),
            height=sizes["row"] + antennas,
            decided_height=sizes["decided_row"] + antennas,
        )


def _packed(y: Tensor) -> Tensor:
    return y.resolve_conj().to(torch.cfloat).contiguous()


class CudaWorkspace(Workspace):
    """Making one lists the fit to its grids' pilots."""

    def __init__(
        self, plan: CudaPlan, arena: Arena, y: Tensor, out: Detection, prior: Tensor
    ) -> None:
        self._grids = y
        self._plan, self._arena, self._out, self._prior = plan, arena, out, prior
        self.frames = len(prior)
        users = plan.format.coded_users
        firsts = accumulate((user.code.blocks for user in users if user.code), initial=0)
        self.decoders: list[UserBlocks] = [
            UserBlocks(user, self.frames, first) for user, first in zip(users, firsts, strict=False)
        ]
        self._lists = {"fresh": np.arange(self.frames)}  # of the steps that have yet to run
        self._stale = np.ones(self.frames, bool)
        self._written: set[str] = set()  # the lists that the arena has, from the last replay

    @property
    def llr(self) -> Tensor:
        self._run()
        return self._out.llr

    @property
    def prior(self) -> Tensor:
        self._run()
        return self._prior

    def rotate(self, y: Tensor, phase: Tensor) -> None:
        self._run()
        self._grids = _packed(y)
        self._arena.give(y=self._grids)
        parts = self._arena.tensor("phase", torch.float)
        parts.copy_(torch.view_as_real(torch.complex(*parts.unbind(2)) * phase).mT)
        self._stale[:] = True

    def replace_grids(self, frames: np.ndarray, y: Tensor) -> None:
        self._run()
        self._grids = self._grids.index_copy(0, torch.from_numpy(frames).to(y.device), y)
        self._arena.give(y=self._grids)
        self._stale[frames] = True
        self._lists["stale"] = frames  # so that they are whitened before the next refit
        self._run()

    def channel(self, frame: int) -> KnownChannel:
        self._run()
        arena, one = self._arena, [frame]
        root = torch.from_numpy(arena["root"][one]).to(self._grids.device)
        basis = arena.tensor("basis", torch.int)[one]
        scale, parts, errors, phase = (
            arena.tensor(name, torch.float)[one] for name in ("scale", "parts", "errors", "phase")
        )
        return whole_channel(self._plan.format.layout, root, scale, basis, parts, errors, phase)

    def detect(self, frames: np.ndarray, effort: Effort, only_failed: bool = False) -> None:
        if effort is Effort.CANCELLING and "fresh" in self._lists:  # a first pass has no priors
            self._run()
        self._list(LIST_OF[effort], frames)

    def refit(self, frames: np.ndarray, interference: np.ndarray) -> None:
        self._list("refitted", frames)
        self._stale[frames] = True
        self._arena["is_searched"][frames] = interference
        self._lists["searched"] = frames[interference]

    def decode(self, frames: np.ndarray, patient: np.ndarray) -> np.ndarray:
        if self.decoders and len(frames):
            self._list("decoded", frames)
            self._arena["patient"][frames] = patient
            self._run()
        passed = np.ones(len(frames), bool)
        for user in self.decoders:
            user.update(self._arena, frames)
            passed &= user.crc_ok[frames].all(1)
        return passed

    def feed_back(self, frames: np.ndarray) -> np.ndarray:
        """Decoding has filled `prior` already."""
        return self._arena["block_doubt"][frames].sum(1) / max(1, self._plan.format.coded_bits)

    def coupling_db(self, frames: np.ndarray) -> np.ndarray:
        return 10 / math.log(10) * self._result("coupling")[frames]

    def noise_cov(self, frames: np.ndarray) -> np.ndarray:
        root = self._result("root")[frames].astype(complex)
        return root @ root.conj().mT

    def snr_db(self) -> Tensor:
        return torch.from_numpy(10 * np.log10(self._result("snr") + 1e-10))

    def brief(self, elements: int) -> Detection:
        probed = (self._result(name).copy() for name in ("probed_symbols", "probed_error_var"))
        symbols, error_var = map(torch.from_numpy, probed)
        no_llr = torch.empty(*self._prior.shape[:3], 0)
        return Detection(
            symbols, error_var, self._out.llr[..., :elements].cpu() if elements else no_llr
        )

    def _result(self, name: str) -> np.ndarray:
        self._run()
        return self._arena[name]

    def _list(self, name: str, frames: np.ndarray) -> None:
        """Add a step. Those before it run first, unless a graph has it after them."""
        if not len(frames):
            return
        stage = _STAGES[name]
        for other, members in [*self._lists.items()]:
            if _STAGES.get(other, -1) < stage:
                continue
            is_beside = stage == _STAGES[other] == 1 and other != name
            if not is_beside or np.isin(frames, members).any():
                self._run()
                break
        self._lists[name] = frames

    def _run(self) -> None:
        """Replay the steps that are listed."""
        if not (lists := self._lists):
            return
        arena, plan, self._lists = self._arena, self._plan, {}
        is_touched = np.zeros(self.frames, bool)
        for frames in lists.values():
            is_touched[frames] = True
        lists["touched"], lists["stale"] = is_touched.nonzero()[0], self._stale.nonzero()[0]
        lists["fed_back"] = decoded = lists.get("decoded", _NO_FRAMES)
        for name in self._written | lists.keys():
            arena.set_list(name, lists.get(name, _NO_FRAMES))
        self._written, self._stale[:] = set(lists), False
        program = plan.first_pass if "fresh" in lists else plan.programs.iteration
        arena.replay(program, spare_bytes=arena["decisions"][len(decoded) :].nbytes)
