"""The graph behind each Companion block, and the socket on which it introduces itself."""

import json
import logging
import math
from typing import Any

import zmq

from argand.errors import ArgandError
from argand.gnuradio.argand_link import PROTOCOL, addresses
from argand.graphs import Graph
from argand.io.zeromq.sockets import attach
from argand.waveform import Waveform


def serving_graph(
    role: str,
    url: str,
    graph: Graph,
    antennas: int,
    live: bool,
    symbols: bool,
    settings: dict[str, Any],
) -> Graph:
    """Add to `graph` the blocks that serve one Companion block, with sockets from `url` on.

    `settings` are those of the graph's equaliser, transmitter or channel.
    """
    try:
        at = addresses(url)
    except ValueError as error:
        raise ArgandError(str(error)) from None
    listening = {"url": at["input"], "socket": "pull", "bind": True, "ends": True}
    sending: dict[str, Any] = {"socket": "push", "ends": True}
    if role == "transmitter":
        graph.add("pdus-in", **listening).add("transmitter", **settings)
        return graph.add("samples-out", url=at["stream"], bursts=True, **sending)
    if role == "channel":
        graph.add("samples-in", **listening)  # the block adds the noise itself
        graph.add("channel", **settings | {"antennas": antennas, "snr_db": math.inf})
        return graph.add("samples-out", url=at["stream"], **sending)
    graph.add("samples-in", antennas=antennas, **listening).add("synchroniser")
    graph.add("equaliser", **settings).add("decoder").add("diagnosis")
    sending["lossless"] = not live
    if symbols:
        graph.add("symbols-out", url=at["stream"], **sending)
    graph.add("pdus-out", url=at["packets"], **sending)
    return graph.add("pdus-out", "measured", url=at["measurements"], measurements=True, **sending)


class Announcer(logging.Handler):
    """Greets each block that connects with what is served, and then sends it Argand's messages."""

    def __init__(self, url: str, role: str, waveform: Waveform, **facts: Any) -> None:
        super().__init__()
        facts |= {"role": role, "streams": waveform.layout.streams, "gain": waveform.gain}
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.XPUB)
        self._socket.xpub_welcome_msg = json.dumps({"protocol": PROTOCOL, **facts}).encode()
        attach(self._socket, addresses(url)["log"], bind=True)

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
