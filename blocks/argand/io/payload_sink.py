"""The block that writes payloads, and says which it has had to leave out."""

import logging
from collections.abc import Iterable
from pathlib import Path

from argand.errors import ArgandError
from argand.io.file_sinks import PacketSink
from argand.runtime.losses import Cause, Loss, Losses
from argand.stream import Packet
from argand.stream.doubt import Doubts
from argand.stream.tracking import LossTracker, loss_of

_MOST_TOLD = 10  # places


class LeftOut(ArgandError):
    """A run is over and its outputs are closed, but its payloads are not all there."""


class PayloadSink(PacketSink):
    """Payloads one after another, less those that fail their CRC or, having none, are in doubt.

    Args:
        check_bytes: to leave off the end of each.
    """

    def __init__(
        self, path: Path | None, tracker: LossTracker, doubts: Doubts, check_bytes: int = 0
    ) -> None:
        super().__init__(path)
        self._kept = slice(-check_bytes or None)
        self._tracker = tracker
        self._doubts = doubts
        self._admitted_bytes = self._written_bytes = 0
        self._holes: dict[int, Losses] = {}  # the first few, by their offsets in bytes
        self._last_hole_bytes: int | None = None
        self._places = 0
        self._absent = Losses()

    def admit(self, item: list[Packet], is_full: bool) -> list[Packet] | None:
        is_missed = is_full and self._may_miss(item)
        doubtful = self._doubts.take(item)
        kept = []
        for packet in item:
            self._note(self._tracker.follow(packet))
            if packet.crc_ok is None and packet.sample in doubtful:
                self._note([loss_of(packet, Cause.doubtful)])
            elif packet.is_delivered and is_missed:
                self._note([loss_of(packet, Cause.unread)])
                self.unread += 1
            elif packet.is_delivered:
                kept.append(packet)
                self._admitted_bytes += len(packet.payload[self._kept])
        return None if is_missed else kept

    def process(self, item: list[Packet]) -> Iterable[None]:
        content = b"".join(packet.payload[self._kept] for packet in item if packet.is_delivered)
        self.write(content)
        self._written_bytes += len(content)
        return ()

    def check_whole(self) -> None:
        """After the run, raise `LeftOut` if any packet is known to be absent."""
        self._note(self._tracker.finish())
        name = self.path or "standard output"
        if first := self._tracker.numbering.first:
            logging.getLogger("argand").warning(
                "the first frame found is number %d, so %s has nothing sent before it", first, name
            )
        places = [f"at byte {offset}, {_where(hole)}" for offset, hole in self._holes.items()]
        if more := self._places - len(places):
            places.append(f"and {more:,} more")
        if self._written_bytes < self._admitted_bytes:
            raise LeftOut(f"{name} was cut off after byte {self._written_bytes}")
        if places:
            hint = " (--keep-doubtful writes those in doubt)" * (Cause.doubtful in self._absent)
            raise LeftOut(f"{name} lacks packets: {_why(self._absent)}{hint}; {'; '.join(places)}")

    def _note(self, losses: Iterable[Loss]) -> None:
        offset = self._admitted_bytes
        for loss in losses:
            self._absent.add(loss)
            self._places += offset != self._last_hole_bytes
            self._last_hole_bytes = offset
            if self._places <= _MOST_TOLD:
                self._holes.setdefault(offset, Losses()).add(loss)


def _why(losses: Losses) -> str:
    counts = (f"{loss.packets:,}" if loss.packets else "any" for loss in losses.values())
    return ", ".join(f"{count} {cause}" for count, cause in zip(counts, losses, strict=True))


def _where(hole: Losses) -> str:
    """Frame numbers where they are known, and else samples."""
    spans = (
        _span("frame", *loss.frames)
        if loss.frames
        else _span("sample", loss.first_sample, loss.last_sample)
        for loss in hole.values()
    )
    return " and ".join(dict.fromkeys(spans))


def _span(unit: str, first: int, last: int) -> str:
    return f"{unit} {first}" if first == last else f"{unit}s {first} to {last}"
