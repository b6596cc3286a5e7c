"""Cutting a file or a pipe into payloads."""

import io
import os
import queue
import stat
import threading
import time
from collections.abc import Iterator
from itertools import takewhile

_READ_BYTES = 2**16
# A pipe hands over a file in pieces, and NR and grids would pad each short payload with zeros.
_WAIT_FOR_MORE_S = 0.05
_WHOLE_WRITE_BYTES = 4096  # a shorter read is all that was written; a longer one may be a piece


def read_payloads(file: io.FileIO, sizes: Iterator[int], pads: bool = True) -> Iterator[bytes]:
    """Payloads of these sizes. Only the last is shorter, and one after which a writer pauses.

    Unless the waveform `pads` short payloads, a short write is a payload at once.
    """
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        with io.BufferedReader(file) as buffered:
            yield from takewhile(bool, map(buffered.read, sizes))
    else:
        yield from _as_written(file, sizes, pads)


def _as_written(pipe: io.FileIO, sizes: Iterator[int], pads: bool) -> Iterator[bytes]:
    pieces = queue.Queue[bytes | OSError](maxsize=4)
    # A thread, as select does not take pipes on Windows.
    threading.Thread(target=_pump, args=[pipe, pieces], daemon=True).start()
    held, size = b"", next(sizes)
    deadline_s = 0.0
    while True:
        try:
            piece = pieces.get(timeout=max(0, deadline_s - time.monotonic()) if held else None)
        except queue.Empty:
            yield held
            held, size = b"", next(sizes)
            continue
        if isinstance(piece, OSError):
            raise piece
        if not piece:
            break
        held += piece
        first = 0
        while first + size <= len(held):
            yield held[first : first + size]
            first, size = first + size, next(sizes)
        held = held[first:]
        if held and not pads and len(piece) < _WHOLE_WRITE_BYTES:
            yield held
            held, size = b"", next(sizes)
        if len(held) <= len(piece):  # none of it has waited yet
            deadline_s = time.monotonic() + _WAIT_FOR_MORE_S
    if held:
        yield held


def _pump(pipe: io.FileIO, pieces: queue.Queue[bytes | OSError]) -> None:
    """Pass on what each read gives, up to an error or the empty read at the end."""
    try:
        with pipe:
            while piece := os.read(pipe.fileno(), _READ_BYTES):
                pieces.put(piece)
        pieces.put(b"")
    except OSError as error:
        pieces.put(error)
