"""Samples, payloads and frames from ZeroMQ sockets."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from argand.errors import ArgandError, Misfit, check_range
from argand.io import pmt
from argand.io.datatypes import Datatype
from argand.io.frame_messages import unpack_frames
from argand.io.sockets import MAX_MESSAGE_BYTES, Listener
from argand.io.wire import StreamDecoder, has_header, split_header
from argand.stream import Frames, Samples, Source, Symbols
from argand.stream.block import SampleSource
from argand.waveform import Waveform
from argand.waveform.layout import MAX_ANTENNAS

_PATIENCE = 50  # bad messages, of which each good one forgives an eighth


class _SocketSource(Source):
    """Skips a bad message among good ones. If they are bad from the start, or stay so, it stops."""

    live = True

    def __init__(self, listener: Listener) -> None:
        self.listener, self.url, self.silence = listener, listener.url, listener.silence()

    def __iter__(self) -> Iterator[Any]:
        return self.runs()

    def runs(self) -> Iterator[Any]:
        good, doubt = 0, 0.0
        for parts in self.listener:
            if parts is None:
                yield from self._release()
                yield None
                continue
            try:
                if (size := max(map(len, parts), default=0)) > MAX_MESSAGE_BYTES:
                    raise ArgandError(f"a message of {size} bytes is over the limit of 64 MiB")
                items = self._read(parts)
            except ArgandError as error:
                self.malformed, doubt = self.malformed + 1, doubt + 1
                if isinstance(error, Misfit) or not good or doubt > _PATIENCE:
                    yield from self._release()
                    raise
                continue
            good, doubt = good + 1, max(0, doubt - 1 / 8)
            yield from items
        yield from self._release()

    def _read(self, parts: list[memoryview]) -> Iterable[Any]:
        raise NotImplementedError

    def _release(self) -> Iterable[Any]:
        return ()


class ZmqSource(_SocketSource, SampleSource):
    """`Samples`, as GNU Radio's stream sinks send them. Without a key, any single one is accepted.

    Args:
        tags: whether messages have a tag header; None recognises it.
        listening: the arguments of `Listener`.
    """

    def __init__(
        self,
        url: str,
        antennas: int,
        *,
        datatype: str = "cf32_le",
        tags: bool | None = None,
        **listening: Any,
    ) -> None:
        check_range("the number of antennas", antennas, 1, MAX_ANTENNAS)
        self.antennas, self.decoder = antennas, StreamDecoder(antennas, Datatype(datatype), tags)
        self.keys: list[memoryview] | None = None
        super().__init__(Listener(url, **listening))

    __iter__ = SampleSource.__iter__

    def _read(self, parts: list[memoryview]) -> list[Samples]:
        self.keys = parts[:-1] if self.keys is None else self.keys
        if parts[:-1] != self.keys:
            kind = Misfit if self.keys and len(parts) == 2 else ArgandError
            raise kind(f"{self.url} carries several keys; choose one with --key")
        runs = self.decoder.feed(parts[-1]) if parts else []
        if not self.format and self.decoder.has_header is not None:
            self.shows_loss, keys = self.decoder.has_header, [bytes(own) for own in self.keys]
            header = "with a tag header" if self.shows_loss else "no tag header"
            self.format = f"ZeroMQ, {self.decoder.datatype.name}, {header}"
            self.format += "".join(f", key {own.decode(errors='replace')!r}" for own in keys)
        return runs

    def _release(self) -> list[Samples]:
        return self.decoder.release()


def count_antennas(
    url: str, datatype: str, socket: str, key: str | None, timeout_s: float | None
) -> int | None:
    """From how far the offsets of a tagged stream advance, or None if it has no tags."""
    step_bytes, last, counts = Datatype(datatype).sample_bytes, None, list[float]()
    for parts in filter(None, Listener(url, socket, key=key, timeout_s=timeout_s)):
        if not has_header(parts[-1]):
            return None
        offset, tags, payload = split_header(parts[-1])
        if stated := [
            tag.value for tag in tags if isinstance(tag.key, str) and tag.key == "antennas"
        ]:
            return stated[0] if isinstance(stated[0], int) else None
        if last and offset > last[0]:
            counts.append(last[1] / step_bytes / (offset - last[0]))
        if len(counts) == 4:
            break
        last = offset, len(payload)
    return round(max(counts, default=0)) or None  # a loss only lowers a count


class ZmqPduSource(_SocketSource):
    """Payloads, each in a list of its own, from the PDUs of GNU Radio's message sinks."""

    def _read(self, parts: list[memoryview]) -> list[list[bytes]]:
        match pmt.Reader(parts[-1]).value():
            case pmt.Pair(_, np.ndarray() as data) if data.itemsize == 1:
                return [[data.tobytes()]]
        raise ArgandError("a message is not a PDU of bytes: a pair of metadata and a u8vector")


class ZmqFrameSource(_SocketSource):
    """`Frames` or `Symbols`, from frame messages. Each must `carry` these kinds."""

    def __init__(self, listener: Listener, waveform: Waveform, carry: set[str]) -> None:
        super().__init__(listener)
        self._waveform, self._carry, self._frames = waveform, carry, 0

    def _read(self, parts: list[memoryview]) -> list[Frames | Symbols]:
        item = unpack_frames(parts, self._waveform, self._frames)
        if isinstance(item, Symbols):
            carried = {"symbols"}
        else:
            carried = {"frames"} if item.channel is None else {"frames", "estimates"}
        if missing := self._carry - carried:
            needed = {"frames": "grid", "estimates": "channel", "symbols": "llr"}[min(missing)]
            raise Misfit(f"a message from {self.url} has no {needed}, which the next block needs")
        self._frames += len(item.sample)
        return [item]
