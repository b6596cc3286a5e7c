"""Samples, payloads and frames from ZeroMQ sockets."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from argand.errors import ArgandError, Misfit, check_range
from argand.io.datatypes import Datatype
from argand.io.zeromq import pmt
from argand.io.zeromq.alignment import aligned
from argand.io.zeromq.frame_messages import unpack_frames
from argand.io.zeromq.hangups import MAX_MESSAGE_BYTES, TOO_LARGE
from argand.io.zeromq.sockets import Listener
from argand.io.zeromq.wire import Message, StreamDecoder, has_header, split_header
from argand.runtime.block import SampleSource
from argand.stream import Frames, Samples, Source, Symbols
from argand.waveform import Waveform
from argand.waveform.layout import MAX_ANTENNAS

_PATIENCE = 50  # bad messages, of which each good one forgives an eighth


def _check_size(parts: list[memoryview]) -> None:
    """ZeroMQ holds each part to the limit, but not their sum."""
    if sum(map(len, parts)) > MAX_MESSAGE_BYTES:
        raise ArgandError(TOO_LARGE)


class _SocketSource(Source):
    """Skips a bad message among good ones. If they are bad from the start, or stay so, it stops."""

    live = True

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.url = listener.url
        self.silence = listener.silence()
        self._messages: Iterable[list[memoryview] | ArgandError | None] = listener

    def __iter__(self) -> Iterator[Any]:
        return self.runs()

    def runs(self) -> Iterator[Any]:
        return self._guarded(self._messages, self._read)

    def _read(self, parts: list[memoryview]) -> Iterable[Any]:
        raise NotImplementedError

    def _guarded(self, messages: Iterable[Any], read: Callable[[Any], Iterable]) -> Iterator[Any]:
        good = 0
        doubt = 0.0
        for message in messages:
            try:
                if isinstance(message, ArgandError):
                    raise message
                items = [None] if message is None else read(message)
            except ArgandError as error:
                self.malformed += 1
                doubt += 1
                if isinstance(error, Misfit) or not good or doubt > _PATIENCE:
                    raise
                continue
            if message is not None:
                good += 1
                doubt = max(0, doubt - 1 / 8)
            yield from items


class ZmqSource(_SocketSource, SampleSource):
    """`Samples`, as GNU Radio's stream sinks send them. Without a key, any single one is accepted.

    Args:
        urls: one that carries all antennas, or one for each. Several are lined up by the offsets
            in their tag headers or, if they lose nothing and have none, by counting.
        tags: whether messages have a tag header; None recognises it.
        listening: the arguments of `Listener`.
    """

    def __init__(
        self,
        urls: str | Sequence[str],
        antennas: int,
        *,
        datatype: str = "cf32_le",
        tags: bool | None = None,
        **listening: Any,
    ) -> None:
        urls = [urls] if isinstance(urls, str) else urls
        check_range("the number of antennas", antennas, 1, MAX_ANTENNAS)
        if len(urls) not in (1, antennas):
            raise ArgandError(f"--antennas is {antennas}, but there are {len(urls)} URLs")
        self.antennas = antennas
        self._decoder = StreamDecoder(antennas, Datatype(datatype), len(urls) > 1 or tags)
        self._listeners = [Listener(url, **listening) for url in urls]
        self._keys: dict[Listener, list[memoryview]] = {}
        self._tags = tags
        super().__init__(self._listeners[0])
        self.holds_back = self.listener.holds_back

    __iter__ = SampleSource.__iter__

    def keep_integers(self) -> None:
        self._decoder.datatype.keep_integers()

    def runs(self) -> Iterator[Samples | None]:
        decoder = self._decoder
        ending = None
        if len(self._listeners) == 1:
            runs = self._guarded(self._messages, self._read)
        else:
            streams = [
                self._guarded(listener, self._antenna_reader(listener))
                for listener in self._listeners
            ]
            runs = self._guarded(aligned(streams, decoder.datatype.sample_bytes), decoder.take)
        try:
            for run in runs:
                yield from [run] if run else [*decoder.release(), None]
        except ArgandError as error:
            ending = error
        yield from decoder.release()
        if ending:
            raise ending

    def _read(self, parts: list[memoryview]) -> list[Samples]:
        return self._decoder.feed(self._body(self.listener, parts))

    def _antenna_reader(self, listener: Listener) -> Callable[[list[memoryview]], list[Message]]:
        datatype, samples = self._decoder.datatype, 0
        parser = StreamDecoder(1, datatype, self._tags)

        def read(parts: list[memoryview]) -> list[Message]:
            nonlocal samples
            if not len(body := self._body(listener, parts)):
                return []
            message = parser.parse(body)
            if parser.has_header:
                return [message]
            if not listener.holds_back:
                raise ArgandError(
                    f"{listener.url} sends no tag header, whose offsets would line the antennas "
                    "up; turn Pass Tags on at the sender, or use --socket req or pull"
                )
            first, samples = samples, samples + len(body) // datatype.sample_bytes
            return [message._replace(offset=first)]

        return read

    def _body(self, listener: Listener, parts: list[memoryview]) -> memoryview:
        _check_size(parts)
        *keys, body = parts or [memoryview(b"")]
        if listener not in self._keys:
            self._keys[listener] = keys
            self.shows_loss = has_header(body)
            header = "with a tag header" if self.shows_loss else "no tag header"
            self.format = f"ZeroMQ, {self._decoder.datatype.name}, {header}"
            self.format += "".join(f", key {str(key, 'utf-8', 'replace')!r}" for key in keys)
        if keys != self._keys[listener]:
            kind = Misfit if len(keys) == len(self._keys[listener]) else ArgandError
            raise kind(f"{listener.url} carries several keys; choose one with --key")
        return body


class UnknownSource(ZmqSource):
    """A `ZmqSource` that infers the number of antennas from its first messages.

    Making one waits for those messages. If they have no tag header, it assumes one antenna.
    """

    def __init__(self, url: str, **settings: Any) -> None:
        super().__init__(url, 1, **settings)
        messages = iter(self.listener)
        first = list[list[memoryview]]()
        counts = list[float]()
        step_bytes = self._decoder.datatype.sample_bytes
        for parts in filter(None, messages):
            if isinstance(parts, ArgandError):
                raise parts
            first.append(parts)
            if not has_header(parts[-1]) or len(first) > 4:
                break
        read = [split_header(parts[-1]) for parts in first if has_header(parts[-1])]
        for one, two in pairwise(read):  # a loss only lowers a count
            if two.offset > one.offset:
                counts.append(len(one.payload) / step_bytes / (two.offset - one.offset))
        stated = [
            tag.value for message in read for tag in message.tags if str(tag.key) == "antennas"
        ]
        self.antennas = (
            stated[0] if stated and isinstance(stated[0], int) else round(max(counts, default=1))
        )
        check_range("the number of antennas", self.antennas, 1, MAX_ANTENNAS)
        self._decoder = StreamDecoder(
            self.antennas, self._decoder.datatype, self._decoder.has_header
        )
        self._messages = chain(first, messages)


class ZmqPduSource(_SocketSource):
    """Payloads, each in a list of its own, from the PDUs of GNU Radio's message sinks."""

    def _read(self, parts: list[memoryview]) -> list[list[bytes]]:
        _check_size(parts)
        match pmt.Reader(parts[-1] if parts else b"").value():
            case pmt.Pair(_, np.ndarray() as data) if data.itemsize == 1:
                return [[data.tobytes()]]
        raise ArgandError("a message is not a PDU of bytes: a pair of metadata and a u8vector")


class ZmqFrameSource(_SocketSource):
    """`Frames` or `Symbols`, from frame messages. Each must hold every kind named in `carry`."""

    def __init__(self, listener: Listener, waveform: Waveform, carry: set[str]) -> None:
        super().__init__(listener)
        self._waveform = waveform
        self._carry = carry
        self._frames = 0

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
