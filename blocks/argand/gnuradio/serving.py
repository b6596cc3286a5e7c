"""The graph behind each Companion block, and the socket on which it introduces itself."""

import json
import logging
import math
import sys
from typing import Any, Self

import msgspec
import zmq

from argand.errors import ArgandError
from argand.gnuradio.argand_link import PROTOCOL, addresses
from argand.graphs import Graph
from argand.io.zeromq.sockets import attach
from argand.waveform import Waveform


class Endpoints(msgspec.Struct):
    """Each socket's URL. With a password, the block has bound them, and Argand logs in."""

    urls: dict[str, str]
    password: str | None = None

    @classmethod
    def at(cls, url: str) -> Self:
        """Those to bind from `url` on or, for "-", those that standard input names."""
        try:
            if url == "-":
                return msgspec.json.decode(sys.stdin.readline(), type=cls)
            return cls(addresses(url))
        except (ValueError, msgspec.DecodeError) as error:
            raise ArgandError(str(error)) from None

    def log_in(self, target: zmq.Socket[bytes] | zmq.Context[Any]) -> None:
        """Give the password, if there is one, to a socket or to a context's later sockets."""
        if self.password:
            target.setsockopt(zmq.PLAIN_USERNAME, b"argand")
            target.setsockopt(zmq.PLAIN_PASSWORD, self.password.encode())

    def attach(self, socket: zmq.Socket[bytes], name: str) -> None:
        """Bind the socket of this name, or connect it to the block's."""
        self.log_in(socket)
        attach(socket, self.urls[name], bind=not self.password)


def build_graph(
    role: str,
    endpoints: Endpoints,
    graph: Graph,
    antennas: int,
    live: bool,
    symbols: bool,
    channel: bool,
    llrs: bool,
    settings: dict[str, Any],
) -> None:
    """Build in `graph` the blocks that serve one Companion block.

    `settings` are those of the graph's equaliser, transmitter or channel.
    """
    listening = {"url": endpoints.urls["input"], "socket": "pull", "ends": True}
    listening["bind"] = not endpoints.password
    outputs: list[str] = []

    def send(kind: str, name: str, **sending: Any) -> None:
        # A sink takes no password, so it is attached later and starts where nobody can reach it.
        graph.add(kind, name, url=f"inproc://{name}", socket="push", ends=True, **sending)
        outputs.append(name)

    if role == "transmitter":
        graph.add("pdus-in", **listening).add("transmitter", **settings)
        send("samples-out", "stream", bursts=True)
    elif role == "channel":
        graph.add("samples-in", **listening)  # the block adds the noise itself
        graph.add("channel", **settings | {"antennas": antennas, "snr_db": math.inf})
        send("samples-out", "stream")
    else:
        graph.add("samples-in", antennas=antennas, **listening).add("synchroniser")
        graph.add("equaliser", **settings).add("decoder").add("diagnosis")
        if symbols:
            send("symbols-out", "stream", lossless=not live)
        for content in ["channel"] * channel + ["llrs"] * llrs:
            send("symbols-out", content, content=content, lossless=not live)
        send("pdus-out", "packets", lossless=not live)
        send("pdus-out", "measurements", measurements=True, lossless=not live)
    endpoints.log_in(zmq.Context.instance())  # which makes the source's socket
    graph.build()
    for name in outputs:
        endpoints.attach(graph[name]._socket, name)


class Announcer(logging.Handler):
    """Greets each block that connects with what is served, and then sends it Argand's messages."""

    def __init__(self, endpoints: Endpoints, role: str, waveform: Waveform, **facts: Any) -> None:
        super().__init__()
        streams = waveform.symbol_channels if role == "receiver" else waveform.streams
        facts["channel outputs"] = 1 if waveform.varies_by else facts["antennas"] * streams
        facts |= {"role": role, "streams": streams, "gain": waveform.gain}
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.XPUB)
        self._socket.xpub_welcome_msg = json.dumps({"protocol": PROTOCOL, **facts}).encode()
        endpoints.attach(self._socket, "log")

    def greet(self) -> None:
        """Send the greeting to new subscribers. Call it often: ZeroMQ does so only in a poll."""
        assert self.lock
        with self.lock:
            while not self._socket.closed and self._socket.poll(0):
                self._socket.recv()

    def emit(self, record: logging.LogRecord) -> None:
        self._socket.send_json(
            {"text": record.getMessage(), "fatal": record.levelno > logging.WARNING}
        )

    def close(self) -> None:
        assert self.lock
        with self.lock:
            self._context.destroy(linger=500)
        super().close()
