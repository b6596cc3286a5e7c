"""A Companion block's link to an Argand process. It runs under GNU Radio's Python, 3.8 or later.

A block connects to an Argand that has an address. For one that it starts itself, it binds loopback
ports that the system picks. Any user of the machine can reach those, so they ask for a password,
which Argand is told on its standard input.
"""

from __future__ import annotations

import json
import secrets
import subprocess
import sys
import threading
import time
from functools import lru_cache
from typing import Any

import zmq

PYTHON = "@PYTHON@"  # the one that has Argand, filled in by `argand gnuradio install`
PROTOCOL = 2
_SOCKETS = {
    "input": zmq.PUSH,
    "stream": zmq.PULL,
    "packets": zmq.PULL,
    "measurements": zmq.PULL,
    "log": zmq.SUB,
    "channel": zmq.PULL,
    "llrs": zmq.PULL,
}
_CONNECT_S = 10


def addresses(url: str) -> dict[str, str]:
    """Each socket's URL: ports count up from the one given, and paths get a suffix."""
    head, _, port = url.rpartition(":")
    if url.startswith("ipc://"):
        return {name: f"{url}-{name}" for name in _SOCKETS}
    if not (url.startswith("tcp://") and port.isdigit() and 0 < int(port) <= 2**16 - len(_SOCKETS)):
        raise ValueError(f"the address must be like tcp://127.0.0.1:5560, got {url!r}")
    return {name: f"{head}:{int(port) + n}" for n, name in enumerate(_SOCKETS)}


@lru_cache(None)
def _guarded_context() -> tuple[zmq.Context[zmq.Socket[bytes]], str]:
    """A context, and the password that its PLAIN servers ask for."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    password = secrets.token_hex()
    requests = context.socket(zmq.REP)
    requests.bind("inproc://zeromq.zap.01")  # where ZeroMQ asks whether to let a peer in

    def answer() -> None:
        while True:
            version, number, *_, given = requests.recv_multipart()
            status = b"200" if secrets.compare_digest(given, password.encode()) else b"400"
            requests.send_multipart([version, number, status, b"", b"", b""])

    threading.Thread(target=answer, daemon=True).start()
    return context, password


class Link:
    """Starts Argand with `words` unless it has an `address`, and waits until that is ready.

    Attributes:
        facts: what Argand serves.
        error: why it has stopped, if it has.
    """

    def __init__(self, role: str, address: str, words: list[str]) -> None:
        self.role = role
        self.error = ""
        self.facts: dict[str, Any] = {"live": "--live" in words}
        self._address = address
        self._words = words
        self._lock = threading.Lock()
        self._sockets: dict[str, zmq.Socket[bytes]] = {}
        self._process: subprocess.Popen[str] | None = None
        self._log: zmq.Socket[bytes] | None = None
        self._last_line = ""
        self.open()

    def open(self) -> None:
        """Start or connect to Argand, wait for its greeting, and check its protocol and role."""
        with self._lock:
            if self._log is not None:
                return
            self.error = ""
            began = time.monotonic()
            if not self._address:
                self._start()
            log = self.socket("log")
            while not (log.poll(100) and self._takes_input()):
                if self._has_exited():
                    raise RuntimeError(f"Argand's {self.role} did not start: {self._last_line}")
                if self._address and time.monotonic() - began > _CONNECT_S:
                    raise RuntimeError(
                        f"no Argand answers at {self._address}; start it there with: "
                        f"argand gnuradio serve {self.role} ADDRESS --waveform W"
                    )
            self.facts = json.loads(log.recv())
            self._log = log
        if self.facts.get("protocol") != PROTOCOL:
            self.refuse("the blocks are from another Argand; run argand gnuradio install again")
        if self.facts["role"] != self.role:
            self.refuse(f"{self._address} serves a {self.facts['role']}")

    def close(self) -> None:
        """Disconnect, and end the Argand process if this link started it."""
        with self._lock:
            if self._log is not None:
                self._sockets.pop("log").close()  # only a new one is greeted
            if self._process and self._process.stdin:
                self._process.stdin.close()  # which ends it, as our own death would
                self._process.wait()
            self._log = self._process = None

    def expect(self, **wanted: int) -> None:
        """Refuse the link unless Argand's counts, such as `antennas`, are those given."""
        for name, count in wanted.items():
            if self.facts[name] != count:
                self.refuse(f"the block has {count} {name}, but Argand has {self.facts[name]}")

    def refuse(self, cause: str) -> None:
        """Close the link, and raise a RuntimeError that gives the cause."""
        self.close()
        raise RuntimeError(f"Argand's {self.role}: {cause}")

    def socket(self, name: str) -> zmq.Socket[bytes]:
        """This end of the socket that has one of the names in `addresses`."""
        if name not in self._sockets:
            socket = _guarded_context()[0].socket(_SOCKETS[name])
            socket.linger = 0
            socket.rcvhwm, socket.maxmsgsize = 64, 2**26
            # A transmitter's queue has no limit, as GNU Radio's messages cannot be held up.
            socket.sndhwm = 0 if self.role == "transmitter" else 512 if self.facts["live"] else 16
            if name == "log":
                socket.subscribe(b"")
            if self._address:
                socket.connect(addresses(self._address)[name])
            else:
                socket.plain_server = True
                socket.bind("tcp://127.0.0.1:0")
            self._sockets[name] = socket
        return self._sockets[name]

    def check(self) -> None:
        """Print the messages of a remote Argand, and set `error` if Argand has stopped."""
        while self._log is not None and self._log.poll(0):
            said = json.loads(self._log.recv())
            if self._address and "text" in said:
                print(f"argand at {self._address}: {said['text']}", file=sys.stderr, flush=True)
                self.error = said["text"] if said["fatal"] else self.error
        if not self.error and self._has_exited():
            self.error = self._last_line or "it was killed"
            print(f"Argand's {self.role} has stopped.", file=sys.stderr, flush=True)

    def _takes_input(self) -> bool:
        """A connecting socket queues at once, but a bound one only when its peer has come."""
        return bool(self._address or self.socket("input").poll(100, zmq.POLLOUT))

    def _start(self) -> None:
        command = [PYTHON, "-E", "-P", "-m", "argand", "gnuradio", "serve", self.role, "-"]
        urls = {name: self.socket(name).getsockopt_string(zmq.LAST_ENDPOINT) for name in _SOCKETS}
        print(f"Starting Argand's {self.role}. A first start takes a minute or two.", flush=True)
        try:
            # -E, as a PYTHONPATH for GNU Radio would hand it another Python's packages.
            self._process = subprocess.Popen(
                [*command, "--attached", *self._words],
                stdin=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
            invitation = json.dumps({"urls": urls, "password": _guarded_context()[1]})
            print(invitation, file=self._process.stdin, flush=True)
        except OSError as error:
            raise RuntimeError(f"{error}; run argand gnuradio install again") from None
        self._relay = threading.Thread(target=self._show, args=[self._process.stderr], daemon=True)
        self._relay.start()

    def _show(self, lines: Any) -> None:
        for line in lines:
            self._last_line = line.strip()
            print(line, end="", file=sys.stderr, flush=True)

    def _has_exited(self) -> bool:
        if self._process is None or self._process.poll() is None:
            return False
        self._relay.join()
        return True
