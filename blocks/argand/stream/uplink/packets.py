"""What comes of a grant."""

from dataclasses import dataclass
from enum import StrEnum

from argand.runtime.items import Packet
from argand.runtime.losses import Cause, Loss
from argand.stream.tracking import LossTracker, loss_of
from argand.waveform.nr.grants import MOST_PROCESSES


class Outcome(StrEnum):
    """Only `ok` delivers a payload."""

    ok = "ok"
    failed = "failed"  # so far: a later transmission may yet deliver its block
    repeat = "repeat"  # its block has been delivered already
    dtx = "dtx"  # nothing was sent


@dataclass(frozen=True, kw_only=True)
class GrantPacket(Packet):
    """One for each grant. `user` is its place among its slot's, and `frame` is `slot`.

    Attributes:
        crc_ok: None if there was no block to be had; see `outcome`.
        ack, csi1, csi2: control bits as text, first bit first. None if absent or in doubt.
    """

    outcome: str
    sfn: int
    slot: int
    rnti: int
    harq_id: int
    new_data: bool
    rv: int
    rb_start: int
    rb_count: int
    ack: str | None = None
    csi1: str | None = None
    csi2: str | None = None

    @property
    def is_delivered(self) -> bool:
        return bool(self.crc_ok)


class BlockTracker(LossTracker):
    """For a cell, where a block that fails is lost only once its HARQ process has moved on."""

    def __init__(self) -> None:
        super().__init__(None)
        self._failing: dict[tuple[int, int], Loss] = {}

    def see_frames(self, item: object) -> None:
        """Nothing: the equaliser tells of the slots that it drops."""

    def follow(self, packet: Packet) -> list[Loss]:
        assert isinstance(packet, GrantPacket)
        with self._lock:
            self._reach(packet.sample)
            losses = self._settle(packet.sample)
        process = packet.rnti, packet.harq_id
        if packet.new_data and process in self._failing:
            losses.append(self._failing.pop(process))
        if packet.crc_ok:
            self._failing.pop(process, None)
        elif packet.crc_ok is False:
            self._failing.setdefault(process, loss_of(packet, Cause.failed)._replace(frames=None))
        if len(self._failing) > MOST_PROCESSES:
            losses.append(self._failing.pop(next(iter(self._failing))))
        return losses

    def finish(self) -> list[Loss]:
        failing, self._failing = self._failing, {}
        return [*super().finish(), *failing.values()]
