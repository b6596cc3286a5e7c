"""The packets of frames with headers, and working out which are absent."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from argand.runtime.items import Packet
from argand.runtime.losses import Cause, Loss
from argand.stream.tracking import LossTracker, loss_of


@dataclass(frozen=True, kw_only=True)
class HeaderPacket(Packet):
    """A `Packet` of `wifi` or `gr-ofdm`. `frame` is the number in its header, if that has one.

    Attributes:
        part: its place among its frame's packets, as an A-MPDU has several.
        sample_count: the frame's length.
        header: what else the header says, such as `mcs`. Logs and PDUs have these as fields.
    """

    part: int
    sample_count: int
    header: Mapping[str, str | int | float]

    @property
    def is_first(self) -> bool:
        return not self.part

    def fields(self) -> dict[str, Any]:
        fields = super().fields()
        return {**fields.pop("header"), **fields}


class HeaderTracker(LossTracker):
    """Where frames are numbered, those that are skipped count as missing.

    A jump of over half the numbers, or one to zero, is taken for a transmitter's new start.
    """

    def __init__(self, frame_numbers: int | None) -> None:
        super().__init__(None)
        self._numbers = frame_numbers
        self._last_number: int | None = None
        self._failures = 0  # since that one

    def see_frames(self, item: object) -> None:
        """Nothing: the equaliser tells of the frames that it drops."""

    def follow(self, packet: Packet) -> list[Loss]:
        with self._lock:
            self._reach(packet.sample)
            if packet.crc_ok is False:  # its header may be wrong too
                self._failures += packet.is_first
                return [*self._settle_unnumbered(packet.sample), loss_of(packet, Cause.failed)]
            if self._numbers and packet.frame is not None and packet.is_first:
                self._count_skipped(packet.frame, packet.sample, self._numbers)
            return self._settle(packet.sample)

    def _settle_unnumbered(self, sample: int) -> list[Loss]:
        return [] if self._numbers else self._settle(sample)

    def _count_skipped(self, number: int, sample: int, numbers: int) -> None:
        """The numbers show exactly how many of the open losses were frames."""
        last, self._last_number = self._last_number, number
        failures, self._failures = self._failures, 0
        if last is None:
            self.numbering.first = number
            return
        skipped = (number - last - 1) % numbers
        if skipped and (not number or 2 * skipped > numbers):
            return
        for cause in (Cause.damaged, Cause.no_samples):
            self._open.pop(cause, None)
        if (rest := skipped - failures - self._open.packets()) > 0:
            frames = (last + 1) % numbers, (number - 1) % numbers
            self._open.add(Loss(Cause.missing, rest, self._settled_sample or 0, sample, frames))
