"""Blocks that only look or count, for status lines, summaries and reports."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from argand.runtime.block import Block
from argand.runtime.items import Packet, Samples
from argand.stream.tracking import LossTracker
from argand.stream.uplink.packets import GrantPacket, Outcome


class Tap(Block):
    """Shows each item to a function, which must be quick."""

    inline = True

    def __init__(self, see: Callable[[Any], object]) -> None:
        self._see = see

    def process(self, item: Any) -> Iterable[None]:
        self._see(item)
        return ()


class SampleMeter(Block):
    """Counts samples received, and those that the source says were lost."""

    inline = True

    def __init__(self) -> None:
        self.samples = self.lost_samples = self.restarts = self._first_samples = 0
        self._first_time = self._last_time = 0.0

    @property
    def rate_hz(self) -> float | None:
        """Samples per second of wall time, once enough has passed to tell."""
        elapsed_s = self._last_time - self._first_time
        return (self.samples - self._first_samples) / elapsed_s if elapsed_s > 0.2 else None

    def process(self, item: Samples) -> Iterable[None]:
        self._last_time = time.monotonic()
        if not self.samples:
            self._first_time = self._last_time
            self._first_samples = len(item.values)
        self.lost_samples = item.first_sample - self.samples
        self.samples += len(item.values)
        self.restarts += item.restarted
        return ()


class PacketMeter(Block):
    """Counts frames, CRC results and missing packets, and keeps the SNR of the last few dozen."""

    inline = True

    def __init__(self, tracker: LossTracker) -> None:
        self._tracker = tracker
        self._last_sample: int | None = None
        self.frames = self.checked = self.passed = self.unused_grants = self._measured = 0
        self.snr_db = 0.0
        self.latency_ms: float | None = None

    @property
    def missing(self) -> int:
        """The packets that are known to have been sent, and did not come even as failures."""
        return self._tracker.missing

    def process(self, item: list[Packet]) -> Iterable[None]:
        for packet in item:
            self._tracker.follow(packet)
            self.latency_ms = packet.latency_ms
            self.frames += packet.is_first or packet.sample != self._last_sample
            self._last_sample = packet.sample
            self.checked += packet.crc_ok is not None
            self.passed += bool(packet.crc_ok)
            if isinstance(packet, GrantPacket) and packet.outcome == Outcome.dtx:
                self.unused_grants += 1
            else:
                self._measured += 1
                self.snr_db += (packet.snr_db - self.snr_db) / min(self._measured, 32)
        return ()

    def close(self, failed: bool = False) -> None:
        self._tracker.finish()
