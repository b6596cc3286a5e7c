"""The turbo loop for one frame of a `JointFormat`, on the CPU.

Each patch is fitted and detected as an uncoded frame of its own. The users' decoders tie the
patches together: what one learns where a user is alone helps to cancel it where it is not.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from argand.phy.backend import Backend, Effort, Workspace
from argand.phy.codewords import ONLY_FRAME, CodewordDecoder, Sender
from argand.phy.detection import Detection
from argand.phy.estimation.fitting import KnownChannel
from argand.phy.estimation.user_offsets import UserOffsets, cover_bins
from argand.phy.hardware.facts import FrameFacts, TakenOut
from argand.phy.hardware.radios import Radios
from argand.phy.iterations import Allow
from argand.phy.reference import KEPT_PLANS
from argand.phy.turbo import Receiver
from argand.waveform import FrameFormat
from argand.waveform.joint import JointFormat, Patch

_CERTAIN_NATS = 15.0
_NO_FACTS = FrameFacts(ONLY_FRAME)


class UserReading(NamedTuple):
    """What has been made of one user's codeword.

    Attributes:
        control: as `Codeword.decode_control`.
        soft_buffer: of a block that has failed, as `Sender.earlier`.
        snr_db: per layer and antenna; None if it shares its subcarriers.
        symbols: as `CodewordDecoder.symbols`.
        llr: as `CodewordDecoder.llr`; None if the receiver is for packets only.
        channel: [rx, layer, symbol, bin] on its allocation, if the receiver keeps channels.
    """

    payload: bytes
    crc_ok: bool
    control: dict[str, np.ndarray | None]
    soft_buffer: np.ndarray | None
    snr_db: float | None
    rounds: int
    symbols: tuple[np.ndarray, np.ndarray]
    llr: np.ndarray | None
    channel: np.ndarray | None


class JointWorkspace(Workspace):
    """It has one frame. What concerns the whole grid is for formats of a single patch."""

    frames = 1

    def __init__(
        self,
        backend: Backend,
        joint_format: JointFormat,
        senders: Sequence[Sender],
        patches: Sequence[Workspace],
        outputs: Sequence[Detection],
    ) -> None:
        self._formats, self._patches, self.outputs = joint_format.patches, patches, outputs
        self.users = [
            CodewordDecoder(backend, sender, shares, outputs)
            for sender, shares in zip(senders, joint_format.shares, strict=True)
        ]
        self.decoders = [user.decoder for user in self.users]
        # Transform precoding leaves no constellation on the subcarriers for a detector to use.
        self.is_linear = [
            any(senders[user].codeword.spread_bins for user in patch.users)
            for patch in self._formats
        ]
        self._has_prior = False

    @property
    def llr(self) -> Tensor:
        return self._patches[0].llr

    @property
    def prior(self) -> Tensor:
        return self._patches[0].prior

    def rotate(self, y: Tensor, phase: Tensor) -> None:
        self._patches[0].rotate(y, phase)

    def replace_grids(self, frames: np.ndarray, y: Tensor) -> None:
        self._patches[0].replace_grids(frames, y)

    def channel(self, frame: int) -> KnownChannel:
        return self._patches[0].channel(frame)

    def user_channel(self, user: CodewordDecoder) -> np.ndarray:
        """[rx, layer, symbol, bin] on the user's own symbols and subcarriers."""
        parts = []
        for share in user.shares:
            h = self._patches[share.patch].channel(0).h[0].numpy()[:, share.streams]
            is_sent = self._formats[share.patch].is_sent
            parts.append(h if is_sent is None else h[:, :, is_sent[share.streams.start]])
        return np.concatenate(parts, -1)

    def noise_cov(self, frames: np.ndarray) -> np.ndarray:
        return self._patches[0].noise_cov(frames)

    def snr_db(self) -> Tensor:
        return self._patches[0].snr_db()

    def detect(self, frames: np.ndarray, effort: Effort, only_failed: bool = False) -> None:
        if not len(frames):
            return
        for place in self._open_patches() if only_failed else range(len(self._patches)):
            self._patches[place].detect(frames, Effort.LINEAR if self.is_linear[place] else effort)
        for user in self.users:
            user.note_detection()

    def refit(self, frames: np.ndarray, interference: np.ndarray) -> None:
        elements = [patch.format.layout.data_elements for patch in self._formats]
        for user in self.users:
            user.assume(self._patches, elements)
        for place in self._open_patches() or range(len(self._patches)):
            self._patches[place].refit(frames, interference)

    def coupling_db(self, frames: np.ndarray) -> np.ndarray:
        return np.max([patch.coupling_db(frames) for patch in self._patches], 0)

    def decode(self, frames: np.ndarray, patient: np.ndarray) -> np.ndarray:
        for user in self.users:
            user.decode(patient)
        return np.array([all(user.has_passed for user in self.users)])

    def feed_back(self, frames: np.ndarray) -> np.ndarray:
        if not self._has_prior:
            self._has_prior = True
            for patch, work in zip(self._formats, self._patches, strict=True):
                work.feed_back(frames)  # it has no decoders, so this only clears its prior
                _settle_absent(patch, work.prior.numpy()[0])
        doubt = sum(user.feed_back(self._patches) for user in self.users)
        return np.array([doubt / sum(user.codeword.block.coded_bits for user in self.users)])

    def _open_patches(self) -> list[int]:
        """Those that have a user whose block has not passed."""
        failed = (user for user in self.users if not user.has_passed)
        return sorted({share.patch for user in failed for share in user.shares})


def _settle_absent(patch: Patch, prior: np.ndarray) -> None:
    """A stream has no gain where it is not sent, and must leave no doubt there either."""
    if patch.is_sent is not None:
        is_absent = ~patch.is_sent.repeat(patch.format.layout.data.sum(1), 1)
        prior[..., : is_absent.shape[1]] = _CERTAIN_NATS * is_absent[:, None]


@lru_cache(KEPT_PLANS)
def _user_offsets(patch_format: FrameFormat) -> UserOffsets:
    cover = cover_bins(patch_format.layout)
    assert cover, "a patch's pilots repeat across its band"
    return UserOffsets(patch_format.layout, patch_format.users, cover)


class JointFrame(NamedTuple):
    """A frame to be received. `grids` are its patches', each [1, rx, symbol, bin]."""

    format: JointFormat
    grids: Sequence[Tensor]
    senders: Sequence[Sender]

    def receive(
        self, receiver: Receiver, allow: Allow, taken_out: Callable[[int], TakenOut] | None = None
    ) -> list[UserReading]:
        """Run the loop. Given `taken_out`, a frame of one plain patch may get a model of radios."""
        first, *others = self.format.patches
        rounds = np.zeros(1, np.int32)
        with self._estimate(receiver.backend) as work:
            is_plain = not (others or work.is_linear[0]) and first.is_sent is None
            link = receiver.backend, first.format, taken_out if is_plain else None
            radios = Radios(work, *link, self.grids[0], work.outputs[0], _NO_FACTS)
            receiver.policy(allow).iterate_coded(radios, rounds)
            controls = _read_controls(radios, work, may_refit=receiver.rounds > 0)
            snr_db = float(work.snr_db().numpy()[0]) if len(self.senders) == 1 else None
            return [
                UserReading(
                    payload=user.decoder.decoded().payloads[0],
                    crc_ok=(has_passed := user.has_passed),
                    control=control,
                    soft_buffer=None if has_passed else user.decoder.soft_buffer()[0],
                    snr_db=snr_db,
                    rounds=int(rounds[0]),
                    symbols=user.symbols(),
                    llr=None if receiver.packets_only else user.llr(),
                    channel=work.user_channel(user) if receiver.keeps_channel else None,
                )
                for user, control in zip(work.users, controls, strict=True)
            ]

    def blind_offsets(self, backend: Backend) -> np.ndarray:
        """[user]: what to add to the carrier offsets, where the data show that plainly."""
        changes = np.zeros(len(self.senders))
        with self._estimate(backend) as work:
            work.detect(ONLY_FRAME, Effort.LINEAR)
            for user in work.users:
                user.show_despread()
            for patch, out in zip(self.format.patches, work.outputs, strict=True):
                if (offsets := _user_offsets(patch.format)).has_aliases:
                    elements, users = patch.format.layout.data_elements, [*patch.users]
                    symbols, error_var = (part.numpy()[..., :elements].mT for part in out[:2])
                    (change,) = offsets.from_data(symbols, error_var)
                    changes[users] = np.where(change, change, changes[users])
        return changes

    @contextmanager
    def _estimate(self, backend: Backend) -> Iterator[JointWorkspace]:
        patches, outputs = [], []
        with ExitStack() as fitted:
            for patch, y in zip(self.format.patches, self.grids, strict=True):
                plan = backend.plan(patch.format, y.shape[1])
                outputs.append(plan.outputs(1))
                steadied, phase = self._phases(patch, y)
                patches.append(fitted.enter_context(plan.estimate(steadied, None, outputs[-1])))
                if phase is not None:
                    patches[-1].rotate(y, phase)
            yield JointWorkspace(backend, self.format, self.senders, patches, outputs)

    def _phases(self, patch: Patch, y: Tensor) -> tuple[Tensor, Tensor | None]:
        """As `StreamPhases`, with zeros where a stream is not sent."""
        offsets, phase = [self.senders[user].offset for user in patch.users], None
        if any(offsets) and (turned := _user_offsets(patch.format).phases(y, np.array([offsets]))):
            y, phase = turned
        if patch.is_sent is not None:
            is_sent = torch.from_numpy(patch.is_sent[None].astype(np.complex64))
            phase = is_sent if phase is None else phase * is_sent
        return y, phase


def _read_controls(
    radios: Radios, work: JointWorkspace, may_refit: bool
) -> list[dict[str, np.ndarray | None]]:
    """Each user's. A field that is in doubt gets a second look, with the blocks as pilots."""
    controls = [user.control() for user in work.users]
    is_unread = any(bits is None for fields in controls for bits in fields.values())
    if not (is_unread and may_refit and any(user.has_passed for user in work.users)):
        return controls
    work.feed_back(ONLY_FRAME)
    radios.refit(ONLY_FRAME, np.zeros(1, bool))
    radios.detect(ONLY_FRAME, Effort.FULL)
    return [
        {name: again[name] if bits is None else bits for name, bits in first.items()}
        for first, again in zip(controls, (user.control() for user in work.users), strict=True)
    ]
