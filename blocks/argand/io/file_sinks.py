"""Blocks that write packet logs, and what all file sinks share.

A file is made when there is something to put in it, or at a clean end. So a run that fails on its
first message neither leaves an empty file nor empties an old one.
"""

import io
import os
import stat
from collections.abc import Iterable
from pathlib import Path

import msgspec

from argand.stream import Block, Packet


class FileSink(Block):
    """Writes to `path`, or to standard output for None."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.files = [path] if path else []
        self._file: io.FileIO | None = None
        # A file that appears after the outputs were checked is somebody else's.
        self._mode = "x" if path and not os.path.lexists(path) else "w"

    def close(self, failed: bool = False) -> None:
        if not failed:
            self.write(b"")
        if self._file:
            self._file.close()

    def write(self, content: bytes | memoryview) -> None:
        """Write all of it or, on a full disk, none, so no file ends in half a line or sample."""
        self._file = self._file or io.FileIO(self.path or 1, self._mode, bool(self.path))
        rest = whole = memoryview(content).cast("B") if len(content) else memoryview(b"")
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            if self.path and self.path.is_file():
                self._file.truncate(self._file.tell() - len(whole) + len(rest))
            raise OSError(
                error.errno, error.strerror, str(self.path or "standard output")
            ) from None


class PacketSink(FileSink):
    """A file of packets, which counts those that a slow reader loses."""

    backlog = 256
    unread_unit = "packets"

    def admit(self, item: list[Packet], is_full: bool) -> list[Packet] | None:
        if is_full and self._may_miss(item):
            self.unread += len(item)
            return None
        return item

    def _may_miss(self, item: list[Packet]) -> bool:
        """Live packets for a pipe may be dropped, so that its reader cannot hold up the input."""
        piped = self.path.is_fifo() if self.path else not stat.S_ISREG(os.fstat(1).st_mode)
        return piped and all(packet.latency_ms is not None for packet in item)


class PacketLogSink(PacketSink):
    """One JSON object per line and per packet, failed ones included."""

    def process(self, item: list[Packet]) -> Iterable[None]:
        lines = []
        for packet in item:
            row = {
                key: round(v, 2) if isinstance(v, float) else v
                for key, v in packet.fields().items()
            }
            row["payload"] = row.pop("payload").hex()
            lines.append(msgspec.json.encode(row))
        self.write(b"\n".join([*lines, b""]))
        return ()
