"""Live grants, and the sockets of srsRAN's and OCUDU's virtual radios, with plain ZeroMQ peers."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
import zmq

from argand.errors import ArgandError
from argand.graphs import Graph, block_type
from argand.io.zeromq.sources import ZmqSource
from argand.stream import Samples, Source
from cell_support import blocks_of, cell_of, delivered, grant, on_air, random_grants, write_cell
from support import (
    ANY_PORT,
    DEADLINE_S,
    add,
    argand,
    assert_refused,
    background,
    joined,
    packets_of,
)


@pytest.fixture
def context():
    with zmq.Context() as made:
        made.rcvtimeo = 1000 * DEADLINE_S
        yield made
        made.destroy(linger=0)


def bound(context, kind):
    socket = context.socket(kind)
    socket.bind(ANY_PORT)
    return socket, socket.last_endpoint.decode()


class Transmitter:
    """A virtual radio's: any request gets the next samples of one antenna."""

    def __init__(self, context, antennas):
        self._sockets, self.urls = zip(
            *(bound(context, zmq.REP) for _ in range(antennas)), strict=True
        )

    def send(self, values):
        for socket, column in zip(self._sockets, values.T, strict=True):
            socket.recv()
            socket.send(column.astype("<c8").tobytes())

    def send_unevenly(self, values):
        def serve(antenna):
            for first in range(0, len(values), size := 1000 + 777 * antenna):
                self._sockets[antenna].recv()
                self._sockets[antenna].send(values[first : first + size, antenna].tobytes())

        with ThreadPoolExecutor() as pool:
            list(pool.map(serve, range(len(self._sockets))))


class Receiver:
    """The other end, which asks with one byte."""

    def __init__(self, context, urls):
        self._sockets = [context.socket(zmq.REQ) for _ in urls]
        for socket, url in zip(self._sockets, urls, strict=True):
            socket.connect(url)

    def receive(self, count):
        columns = []
        for socket in self._sockets:
            data = b""
            while len(data) < 8 * count:
                socket.send(b"\xff")
                data += socket.recv()
            columns.append(np.frombuffer(data, "<c8"))
        return np.stack(columns, 1)


def random_samples(count, antennas):
    return np.random.default_rng(0).standard_normal((count, 2 * antennas), np.float32).view("<c8")


def test_untagged_antennas_are_lined_up_by_counting(context):
    radio, values = Transmitter(context, 3), random_samples(50_000, 3)
    threading.Thread(target=radio.send_unevenly, args=[values], daemon=True).start()
    source = ZmqSource(radio.urls, 3, socket="req").limit(len(values))
    np.testing.assert_array_equal(joined(source), values)


def test_untagged_antennas_that_may_lose_samples_are_refused(context):
    publisher, url = bound(context, zmq.XPUB)
    threading.Thread(
        target=lambda: publisher.recv() and publisher.send(bytes(80)), daemon=True
    ).start()
    with pytest.raises(ArgandError, match="Pass Tags"):
        joined(ZmqSource([url, url], 2, timeout_s=DEADLINE_S))


def relay(radio, antennas, *words):
    targets = [word for _ in range(antennas) for word in ("--to", ANY_PORT)]
    return background("relay", *radio.urls, *targets, "--sample-rate-hz", 15.36e6, *words)


def test_a_relay_keeps_both_ends_in_step_and_copies_everything(context, tmp_path):
    radio, values = Transmitter(context, 2), random_samples(40 * 3840, 2)
    with relay(radio, 2, "--copy", tmp_path / "copy.sigmf-meta") as process:
        base_station = Receiver(context, process.stdout.readline().split()[3:])
        for number, slot in enumerate(np.split(values, 40)):  # each waits for the last to arrive
            time.sleep(1.2 * (number == 20))
            radio.send(slot)
            np.testing.assert_array_equal(base_station.receive(len(slot)), slot)
        process.send_signal(signal.SIGINT)
        assert process.wait(DEADLINE_S) == 0
    assert (tmp_path / "copy.sigmf-data").read_bytes() == values.tobytes()


def test_a_relays_channel_gives_sample_for_sample_and_its_copy_decodes(context, tmp_path):
    cell = cell_of(tmp_path, [grant(n) for n in range(6)])
    sent = np.pad(on_air(cell, "awgn", antennas=1, snr_db=np.inf), [(0, 5000), (0, 0)])
    radio, words = Transmitter(context, 1), ["--channel", "tdl-a", "--noise-dbfs", -40]
    with relay(radio, 2, *words, "--copy", ANY_PORT, "--samples", len(sent)) as process:
        copy_url = process.stdout.readline().split()[-1]
        base_station = Receiver(context, process.stdout.readline().split()[3:])
        graph = Graph(cell).add("samples-in", url=copy_url, antennas=2, samples=len(sent))
        with ThreadPoolExecutor() as pool:
            packets = pool.submit(packets_of, add(graph, "synchroniser", "equaliser", "decoder"))
            for number, piece in enumerate(np.array_split(sent, 9)):
                radio.send(piece)
                heard = base_station.receive(len(piece))
                assert heard.shape == (len(piece), 2) or number == 8  # the echoes follow the last
            assert delivered(packets.result(DEADLINE_S)) == blocks_of(cell)
    assert np.mean(abs(heard[-2000:]) ** 2) == pytest.approx(1e-4, rel=0.1)


def test_a_relay_refuses_ends_that_do_not_match():
    words = "relay", ANY_PORT, "--to", ANY_PORT, "--sample-rate-hz", 1e6
    assert_refused(argand(*words, "--to", ANY_PORT, check=False), "needs --channel")


def receive_live(context, folder, script, **keys):
    """`script` gives samples to pass on and grants to publish, in their order."""
    publisher, url = bound(context, zmq.XPUB)

    def runs():
        publisher.recv()  # the subscription
        for step in script:
            if isinstance(step, Samples):
                yield step
            elif isinstance(step, float):
                time.sleep(step)
            else:
                publisher.send_multipart([b"key", msgspec.json.Encoder().encode_lines(step)])

    (source := Source(runs(), live=True)).antennas = 2
    graph = Graph(live_cell(folder, url, keys))
    graph.add(block_type(gives="samples")(lambda: source))
    return packets_of(add(graph, "synchroniser", "equaliser", "decoder")), graph.counts


def live_cell(folder, url, keys):
    path = write_cell(folder / "live", **keys)
    path.write_text(path.read_text().replace("grants.jsonl", url))
    return path


def in_frames(cell, grants, first_sample=0):
    """Each ten milliseconds' samples, and their grants, for a cell with one user."""
    y, size = on_air(cell).astype(np.complex64), 20 * cell.period_samples
    runs = [Samples(y[n : n + size], first_sample + n) for n in range(0, len(y), size)]
    return runs, [grants[n : n + 20] for n in range(0, 20 * len(runs), 20)]


@pytest.mark.parametrize("lag_frames", [-8, 0, 8])
def test_live_grants_may_come_before_or_after_their_samples(lag_frames, context, tmp_path):
    cell = cell_of(tmp_path, grants := random_grants(tmp_path, 300, users=1, features=["harq"]))
    runs, batches = in_frames(cell, grants)
    steps = [*enumerate(runs), *enumerate(batches, lag_frames)]
    script = [step for _, step in sorted(steps, key=lambda pair: pair[0])]
    packets, counts = receive_live(context, tmp_path, script, grants_delay_ms=1500)
    assert delivered(packets) == blocks_of(cell)
    assert counts == {"bad grants": 0, "late grants": 0}


def test_grants_that_come_too_late_are_counted_and_hold_nothing_up(context, tmp_path, caplog):
    cell = cell_of(tmp_path, grants := random_grants(tmp_path, 200, users=1))
    runs, batches = in_frames(cell, grants)
    script = [*batches[:4], *batches[5:], 0.2, *runs, 4.0, batches[4], [{"sfn": 1}], 0.5]
    packets, counts = receive_live(context, tmp_path, script)
    assert delivered(packets) == blocks_of(cell)[:80] + blocks_of(cell)[100:]
    assert counts == {"bad grants": 1, "late grants": 20}
    assert any("grants_delay_ms" in message for message in caplog.messages)


@pytest.mark.parametrize("jump_frames", [-200, 300])
def test_a_cell_that_restarts_is_found_again(jump_frames, context, tmp_path, caplog):
    script, blocks, sample = [], [], 0
    for first in (500, 500 + jump_frames):
        grants = [grant(20 * first + n, mcs=n % 13, rb_count=4 + n % 9) for n in range(200)]
        cell = cell_of(tmp_path / str(first), grants)
        runs, batches = in_frames(cell, grants, sample)
        silence = Samples(np.zeros((10**6, 2), np.complex64), runs[-1].end_sample)
        script += [*batches, 0.1, *runs, silence, 4.0]
        blocks, sample = blocks + blocks_of(cell), silence.end_sample
    packets, counts = receive_live(context, tmp_path, script)
    assert delivered(packets) == blocks
    assert not counts["late grants"]
    assert "jumped" in caplog.text
