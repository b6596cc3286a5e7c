"""Argand's blocks for GNU Radio. They run under its Python, and only move data to and from Argand.

GNU Radio's own ZeroMQ blocks would carry the same messages, but a flowgraph with one of its sources
never ends. Here an empty message ends each stream, so a recording runs to completion.
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
import pmt
import zmq
from argand_link import Link
from gnuradio import analog, blocks, gr

_HEADER = struct.Struct("<3sQQ")
_MAGIC = b"\xf0\x5f\x01"
_RADIO_TAGS = ("rx_time", "rx_rate", "rx_freq")
_HIDDEN_TAGS = ("antennas", "sender_waits")
_STREAM_FACTS = {"stream": "symbols", "channel": "channel", "llrs": "llrs"}  # which say it is sent
_POLL_MS = 50
_ITEM = gr.sizeof_gr_complex
_DONE = -1


class _Input:
    """The socket into Argand. Its sender sets `ended`, and `_Reader` then sends the end marker."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.socket = link.socket("input")
        self.ended = False


class _SampleSender(gr.sync_block):
    """One block takes all antennas, which is what keeps them aligned."""

    def __init__(self, feed: _Input, antennas: int) -> None:
        gr.sync_block.__init__(self, "argand_input", [np.complex64] * antennas, None)
        self._feed = feed
        self._announced = -1

    def start(self) -> bool:
        self._feed.ended = False
        self._announced = -1
        return True

    def stop(self) -> bool:
        self._feed.ended = True
        return True

    def work(self, inputs: list[np.ndarray], _: Any) -> int:
        link = self._feed.link
        socket = self._feed.socket
        count = len(inputs[0])
        if link.error:
            return _DONE
        if not socket.poll(0 if link.facts["live"] else _POLL_MS, zmq.POLLOUT):
            return count if link.facts["live"] else 0  # the offsets show what is dropped
        offset = self.nitems_read(0)
        tags = [
            (tag.offset, tag.key, tag.value)
            for tag in self.get_tags_in_window(0, 0, count)
            if str(tag.key) in _RADIO_TAGS
        ]
        if self._announced != offset >> 20:
            self._announced = offset >> 20
            tags.append((offset, pmt.intern("sender_waits"), pmt.from_bool(not link.facts["live"])))
        parts = [_HEADER.pack(_MAGIC, offset, len(tags))]
        for at, key, value in tags:
            parts += [struct.pack("<Q", at), *map(pmt.serialize_str, (key, value, pmt.PMT_F))]
        socket.send(b"".join([*parts, np.stack(inputs, 1).data]), copy=False)
        return count


class _PduSender(gr.basic_block):
    def __init__(self, feed: _Input) -> None:
        gr.basic_block.__init__(self, "argand_input", None, None)
        self._feed = feed
        self.message_port_register_in(pmt.intern("in"))
        self.set_msg_handler(pmt.intern("in"), self.send)

    def start(self) -> bool:
        self._feed.ended = False
        return True

    def stop(self) -> bool:
        self._feed.ended = True
        return True

    def send(self, pdu: Any) -> None:
        # The queue has no limit, so only a socket whose Argand has gone would wait.
        if not self._feed.link.error and self._feed.socket.poll(0, zmq.POLLOUT):
            self._feed.socket.send(pmt.serialize_str(pdu))


class _Stream:
    """One of Argand's tagged streams, whose vectors are spread over a reader's `ports`.

    With a `width` of zero, it has one port that stays empty, and what comes is thrown away.
    """

    def __init__(self, first_port: int, width: int, dtype: type) -> None:
        self.ports, self.dtype = range(first_port, first_port + max(1, width)), dtype
        self.width = width
        self.waiting: np.ndarray = np.empty((0, width), dtype)


class _Reader(gr.basic_block):
    """Gives out all that Argand sends: `streams` by their sockets' names, and then messages."""

    def __init__(self, feed: _Input, widths: dict[str, int], ports: tuple[str, ...] = ()) -> None:
        self.streams: dict[str, _Stream] = {}
        dtypes: list[type] = []
        for name, width in widths.items():
            stream = _Stream(len(dtypes), width, np.float32 if name == "llrs" else np.complex64)
            self.streams[name] = stream
            dtypes += [stream.dtype] * len(stream.ports)
        gr.basic_block.__init__(self, "argand_output", None, dtypes)
        self._feed = feed
        sent = [name for name, fact in _STREAM_FACTS.items() if feed.link.facts[fact]]
        self._sockets = {feed.link.socket(name): name for name in (*sent, *ports)}
        for name in ports:
            self.message_port_register_out(pmt.intern(name))
        self.message_port_register_in(pmt.intern("wake"))
        self.set_msg_handler(pmt.intern("wake"), self.wake)

    def wake(self, _: Any) -> None:
        """A source that gives nothing is put to sleep for 250 ms, unless it has a message."""

    def start(self) -> bool:
        self._feed.link.open()
        self._open = list(self._sockets)
        return True

    def stop(self) -> bool:
        self._feed.link.close()
        return True

    def general_work(self, _: Any, outputs: list[np.ndarray]) -> int:
        feed = self._feed
        if feed.ended and feed.socket.poll(0, zmq.POLLOUT):
            feed.socket.send(b"")
            feed.ended = False
        feed.link.check()
        has_come = self._receive()
        if not (has_come or self._is_holding()) and (feed.link.error or not self._open):
            return _DONE
        if not self._is_holding():
            self.to_basic_block()._post(pmt.intern("wake"), pmt.PMT_NIL)
        for stream in self.streams.values():
            values = stream.waiting[: min(len(outputs[port]) for port in stream.ports)]
            stream.waiting = stream.waiting[len(values) :]
            for port, column in zip(stream.ports, values.T):  # noqa: B905 (Python 3.8)
                outputs[port][: len(values)] = column
                self.produce(port, len(values))
        return gr.WORK_CALLED_PRODUCE

    def _is_holding(self) -> bool:
        return any(len(stream.waiting) for stream in self.streams.values())

    def _receive(self) -> bool:
        """Returns whether anything came. It waits even at the end, so that readers catch up."""
        wait_s = 0 if self._is_holding() else _POLL_MS / 1e3
        ready = zmq.select(list(self._sockets), [], [], wait_s)[0]
        for socket in ready:
            name = self._sockets[socket]
            stream = self.streams.get(name)
            while socket.poll(0) and not (stream and len(stream.waiting)):
                if not (message := socket.recv()):
                    # A live Argand may drop a slow stream's end marker, but not that of packets.
                    is_last = name == "packets" and self._feed.link.facts["live"]
                    self._open = [each for each in self._open if not (each is socket or is_last)]
                elif name not in _STREAM_FACTS:
                    self.message_port_pub(pmt.intern(name), pmt.deserialize_str(message))
                elif stream and stream.width:
                    self._unpack(message, stream)
        return bool(ready)

    def _unpack(self, message: bytes, stream: _Stream) -> None:
        _, offset, count = _HEADER.unpack_from(message)
        at = _HEADER.size
        for _ in range(count):
            (place,) = struct.unpack_from("<Q", message, at)
            at += 8
            fields = []
            for _ in range(3):  # a PMT's length is known only by reading it
                fields.append(pmt.deserialize_str(message[at : at + 256]))
                at += len(pmt.serialize_str(fields[-1]))
            key, value, _source = fields
            for port in stream.ports if str(key) not in _HIDDEN_TAGS else ():
                self.add_item_tag(port, self.nitems_written(port) + place - offset, key, value)
        stream.waiting = np.frombuffer(message, stream.dtype, offset=at).reshape(-1, stream.width)


class _Adapter(gr.hier_block2):
    def __init__(
        self, role: str, inputs: int, output_sizes: list[int], address: str, words: list[str]
    ) -> None:
        signatures = (
            gr.io_signaturev(len(sizes), len(sizes), sizes or [0])
            for sizes in ([_ITEM] * inputs, output_sizes)
        )
        gr.hier_block2.__init__(self, f"argand_{role}", *signatures)
        self.link = Link(role, address, words)

    def _take_samples(self, antennas: int) -> _Input:
        feed = _Input(self.link)
        self._sender = _SampleSender(feed, antennas)
        for port in range(antennas):
            self.connect((self, port), (self._sender, port))
        return feed


def _words(waveform: str, **settings: Any) -> list[str]:
    given = {key: value for key, value in settings.items() if value is not None}
    return [f"--waveform={waveform}", *(f"--set={key}={value}" for key, value in given.items())]


class Receiver(_Adapter):
    """Antennas in; `packets` and `measurements` messages out, and three kinds of stream.

    Those are soft symbols on `streams` outputs, the channel on `links`, and then any soft bits. As
    in Companion, each kind keeps one port even if it is switched off.
    """

    def __init__(
        self,
        waveform: str = "burst-2x2",
        antennas: int = 2,
        streams: int = 2,
        live: bool = False,
        receiver: str = "neural",
        device: str = "auto",
        address: str = "",
        links: int = 0,
        llrs: bool = False,
        code: str = "",
    ) -> None:
        words = [
            *_words(waveform, receiver=receiver, code=code or None),
            f"--antennas={antennas}",
            f"--device={device}",
        ]
        words += ["--live"] * live + ["--no-symbols"] * (not streams)
        words += ["--channel"] * bool(links) + ["--llrs"] * llrs
        sizes = [_ITEM] * (max(1, streams) + max(1, links)) + [gr.sizeof_float]
        _Adapter.__init__(self, "receiver", antennas, sizes, address, words)
        self.link.expect(antennas=antennas)
        widths = {"stream": streams, "channel": links, "llrs": int(llrs)}
        for name, fact in _STREAM_FACTS.items():
            if widths[name] and not self.link.facts[fact]:
                self.link.refuse(f"it sends no {fact}; serve it with --{fact}, or turn those off")
        counts = {"streams": streams, "channel outputs": links}
        self.link.expect(**{name: count for name, count in counts.items() if count})
        ports = ("packets", "measurements")
        self._reader = _Reader(self._take_samples(antennas), widths, ports)
        for port, size in enumerate(sizes):
            self.connect((self._reader, port), (self, port))
            self.connect((self._reader, port), blocks.null_sink(size))  # so it may be left open
        for name in ports:
            self.message_port_register_hier_out(name)
            self.msg_connect(self._reader, name, self, name)


class Transmitter(_Adapter):
    """PDUs on `in`; a burst for each on every output, with its length in a `packet_len` tag."""

    def __init__(
        self,
        waveform: str = "burst-2x2",
        streams: int = 2,
        gap_samples: int = -1,
        address: str = "",
    ) -> None:
        words = _words(waveform, gap_samples=None if gap_samples < 0 else gap_samples)
        _Adapter.__init__(self, "transmitter", 0, [_ITEM] * streams, address, words)
        self.link.expect(streams=streams)
        feed = _Input(self.link)
        self._sender = _PduSender(feed)
        self._reader = _Reader(feed, {"stream": streams})
        self.message_port_register_hier_in("in")
        self.msg_connect(self, "in", self._sender, "in")
        for stream in range(streams):
            self.connect((self._reader, stream), (self, stream))


class Channel(_Adapter):
    """Streams in, antennas out. The noise is added here, so that it can change during a run."""

    def __init__(
        self,
        waveform: str = "burst-2x2",
        streams: int = 2,
        antennas: int = 2,
        snr_db: float = 25.0,
        seed: int = 0,
        address: str = "",
        **model: Any,
    ) -> None:
        words = [*_words(waveform, seed=seed, **model), f"--antennas={antennas}"]
        _Adapter.__init__(self, "channel", streams, [_ITEM] * antennas, address, words)
        self.link.expect(streams=streams, antennas=antennas)
        self._reader = _Reader(self._take_samples(streams), {"stream": antennas})
        self._noises = []
        for port in range(antennas):
            noise = analog.noise_source_c(analog.GR_GAUSSIAN, 0, 1 + 16 * seed + port)
            add = blocks.add_cc()
            self.connect((self._reader, port), add, (self, port))
            self.connect(noise, (add, 1))
            self._noises.append(noise)
        self.set_snr_db(snr_db)

    def set_snr_db(self, snr_db: float) -> None:
        """Set the noise level. It may be called while the flowgraph runs."""
        for noise in self._noises:
            noise.set_amplitude(self.link.facts["gain"] * 10 ** (-snr_db / 20))
