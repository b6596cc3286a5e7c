"""What sockets refuse, and what they count."""

import socket as unix
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zmq

from argand.errors import ArgandError
from argand.graphs import Graph
from argand.io.zeromq.hangups import MAX_MESSAGE_BYTES
from argand.io.zeromq.sinks import ZmqPacketSink
from argand.io.zeromq.sockets import Listener
from argand.io.zeromq.sources import ZmqSource
from argand.stream import Packet
from support import ANY_PORT, DEADLINE_S

GOOD, HUGE = np.ones(8, np.complex64), np.zeros(MAX_MESSAGE_BYTES + 8, np.uint8)
PACKET = Packet(payload=bytes(9999), crc_ok=True, sample=0, user=0, frame=0, snr_db=0, cfo_hz=0)


@pytest.fixture
def context():
    context = zmq.Context()
    context.linger = 0
    context.rcvtimeo = context.sndtimeo = 1000 * DEADLINE_S
    yield context
    context.destroy()


def bound(context, kind):
    (socket := context.socket(kind)).bind(ANY_PORT)
    if kind == zmq.XPUB:
        socket.xpub_verbose = 1
    return socket, socket.last_endpoint.decode()


def await_reader(socket):
    if socket.type == zmq.XPUB:
        while socket.recv() != b"\x01":
            pass


@pytest.mark.parametrize(("sender", "reader"), [(zmq.XPUB, "sub"), (zmq.PUSH, "pull")])
def test_a_huge_message_is_refused_unread_and_the_stream_goes_on(context, sender, reader):
    socket, url = bound(context, sender)
    source = ZmqSource(url, 1, socket=reader, timeout_s=DEADLINE_S)
    runs = iter(source)
    next(runs)
    await_reader(socket)
    socket.send(GOOD)
    socket.send(HUGE, copy=False)
    next(filter(None, runs))
    while not source.malformed:
        assert next(runs) is None
    await_reader(socket)
    socket.send(2 * GOOD)
    assert (next(filter(None, runs)).values == 2).all()
    assert source.malformed == 1


@pytest.mark.parametrize("parts", [[HUGE], [HUGE[:-8], GOOD]], ids=["whole", "in parts"])
def test_a_huge_first_message_is_an_error(context, parts):
    socket, url = bound(context, zmq.PUSH)
    with ThreadPoolExecutor() as pool, pytest.raises(ArgandError, match="limit of 64 MiB"):
        pool.submit(socket.send_multipart, parts, copy=False)
        list(ZmqSource(url, 1, socket="pull", timeout_s=DEADLINE_S))


def test_a_listener_that_binds_warns_of_a_huge_message(context, caplog):
    source = ZmqSource(ANY_PORT, 1, socket="pull", bind=True, timeout_s=DEADLINE_S)
    (socket := context.socket(zmq.PUSH)).connect(source.url)
    socket.send(HUGE, copy=False)
    runs = iter(source)
    while not caplog.messages:
        assert next(runs) is None
    assert "limit of 64 MiB" in caplog.text


def test_a_sender_that_dies_is_not_taken_for_a_huge_message(context):
    socket, url = bound(context, zmq.PUSH)
    runs = iter(source := ZmqSource(url, 1, socket="pull", timeout_s=DEADLINE_S))
    next(runs)
    socket.send(GOOD)
    next(filter(None, runs))
    socket.close()
    assert [next(runs) for _ in range(16)] == [None] * 16
    assert not source.malformed


def reader_of(context, sink, kind):
    reader = context.socket(kind)
    reader.rcvhwm = 1
    reader.connect(sink.url)
    if kind == zmq.SUB:
        reader.subscribe(b"")
    while not reader.poll(10):
        sink.send(b"", units=0)
    return reader


def packets_in(reader):
    count = 0
    while reader.poll(500):
        count += bool(reader.recv())
    return count


@pytest.mark.parametrize(("sender", "reader"), [("pub", zmq.SUB), ("push", zmq.PULL)])
def test_what_a_slow_reader_loses_is_counted_in_packets(context, sender, reader):
    sink = ZmqPacketSink(ANY_PORT, sender, lossless=False)
    socket = reader_of(context, sink, reader)
    sink.process([PACKET] * 3000)
    taken = packets_in(socket)
    assert sink.unread_is_exact
    assert 0 < sink.unread == 3000 - taken
    list(sink.run([[PACKET] * 3000]))
    # ZeroMQ does not say whether the one that it was writing at the close got through.
    assert sink.unread - (6000 - taken - packets_in(socket)) in (0, 1)


def test_a_slow_subscriber_costs_the_others_nothing(context):
    sink = ZmqPacketSink(ANY_PORT, lossless=False)
    slow, quick = (reader_of(context, sink, zmq.SUB) for _ in range(2))
    for _ in range(2500):
        sink.process([PACKET])
        while not quick.recv():
            pass
    sink.close()
    assert not sink.unread_is_exact
    assert 0 < sink.unread <= 2500 - packets_in(slow)


def binding(url, how):
    graph = Graph("burst-1x1")
    if how == "samples-in":
        return graph.add(how, url=url, bind=True).add("samples-out", url=ANY_PORT)
    graph.add("payloads").add("transmitter")
    return (graph.add("synchroniser") if how == "fan-out" else graph).add(how, url=url)


@pytest.mark.parametrize("how", ["samples-out", "samples-in", "fan-out"])
def test_an_ipc_path_replaces_a_file_only_by_force(tmp_path, how):
    (path := tmp_path / "mine").write_text("mine")
    with pytest.raises(ArgandError, match="--force"):
        binding(f"ipc://{path}", how).build()
    assert path.read_text() == "mine"
    binding(f"ipc://{path}", how).build(force=True)
    assert path.is_socket()


def test_an_ipc_path_never_replaces_an_input(tmp_path):
    GOOD.tofile(path := tmp_path / "air.cf32")
    graph = Graph().add("recording", path=path).add("samples-out", url=f"ipc://{path}")
    with pytest.raises(ArgandError, match="is an input"):
        graph.build(force=True)


def test_a_socket_is_taken_over_only_once_its_owner_has_gone(tmp_path):
    with unix.socket(unix.AF_UNIX) as owner:
        owner.bind(str(tmp_path / "air"))
        owner.listen()
        with pytest.raises(ArgandError, match="listens there"):
            binding(f"ipc://{tmp_path}/air", "samples-out").build(force=True)
    binding(f"ipc://{tmp_path}/air", "samples-out").build()


@pytest.mark.parametrize("scheme", ["ipc", "tcp"])
def test_a_listeners_address_is_free_as_soon_as_it_ends(scheme, tmp_path):
    url = f"ipc://{tmp_path}/air" if scheme == "ipc" else "tcp://127.0.0.1:0"
    for _ in range(200):
        listener = Listener(url, "pull", bind=True)
        url, messages = listener.url, iter(listener)
        assert next(messages) is None
        messages.close()


ABANDONED = """
import gc
from argand.io.zeromq.sockets import Listener, Sender
url = "tcp://127.0.0.1:0"
cycle = [Sender(url), Listener(url, bind=True), iter(Listener(url, bind=True))]
next(cycle[-1])
cycle.append(cycle)
del cycle
print(gc.collect() > 0)
"""


def test_abandoned_sockets_are_collected_without_hanging():
    command = [sys.executable, "-c", ABANDONED]
    result = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S)
    assert (result.stdout, result.stderr) == ("True\n", "")
