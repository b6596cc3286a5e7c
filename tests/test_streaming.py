"""The runtime, and our ends of real sockets."""

import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice, pairwise

import numpy as np
import pytest
import zmq

from argand.errors import ArgandError
from argand.io.zeromq.sinks import ZmqSampleSink
from argand.io.zeromq.sources import ZmqSource
from argand.stream import Block, Flowgraph, Samples, Source
from argand.stream.meters import SampleMeter
from argand.stream.receiving import synchroniser_for
from argand.waveform import BurstWaveform
from support import ANY_PORT, DEADLINE_S, joined, simulate

RAMP = np.arange(3_000_000, dtype=np.float32).view(np.complex64).reshape(-1, 2)


class Collector(Block):
    def __init__(self, fail_at=None):
        self.items, self.fail_at, self.closed = [], fail_at, None

    def process(self, item):
        if item == self.fail_at:
            raise ArgandError("broken")
        self.items.append(item)
        return [item]

    def close(self, failed=False):
        self.closed = "failed" if failed else "clean"


def run(source, *blocks):
    graph = Flowgraph(source, latency_s=0)
    graph.connect(source, *blocks)
    graph.run()


def test_every_branch_gets_every_item_in_order():
    source, trunk, left, right = Source(range(500)), Collector(), Collector(), Collector()
    graph = Flowgraph(source)
    graph.connect(source, trunk, left)
    graph.connect(trunk, right)
    graph.run()
    assert left.items == right.items == list(range(500))
    assert left.closed == right.closed == "clean"


def test_a_source_never_gets_far_ahead_of_a_slow_block():
    sink, leads = Collector(), []
    run(Source(leads.append(n - len(sink.items)) or n for n in range(2000)), Collector(), sink)
    assert max(leads) <= 12


def test_an_error_stops_an_endless_source_and_closes_every_block():
    middle, sink = Collector(fail_at=50), Collector()
    with pytest.raises(ArgandError, match="broken"):
        run(Source(count()), middle, sink)
    assert sink.items == list(range(50))
    assert middle.closed == sink.closed == "failed"


def test_a_quiet_live_source_gets_its_held_items_flushed():
    flushed = threading.Event()

    class Hoarder(Collector):
        def flush(self):
            flushed.set()
            return ()

    def items():
        yield 1
        assert flushed.wait(DEADLINE_S)

    run(Source(items(), live=True), Hoarder())


def read(source, samples):
    runs = []
    for item in source:
        runs += [item] * (item is not None)
        if sum(len(r.values) for r in runs) >= samples:
            break
    return runs


@pytest.mark.parametrize(("sender", "reader"), [("pub", "sub"), ("push", "pull")])
def test_a_late_reader_gets_everything_and_the_gap_is_counted(sender, reader):
    sink, meter = ZmqSampleSink(ANY_PORT, sender), SampleMeter()
    sent = [Samples(RAMP[:700_000], 0, 1e6), Samples(RAMP[700_000:], 700_123, 1e6)]
    with ThreadPoolExecutor() as pool:
        done = pool.submit(list, sink.run(sent))
        runs = read(ZmqSource(sink.url, 2, socket=reader, timeout_s=DEADLINE_S), len(RAMP))
        done.result()
    list(meter.run(runs))
    assert (joined(runs) == RAMP).all()
    assert (meter.lost_samples, runs[0].sample_rate_hz) == (123, 1e6)


def test_a_sink_without_a_reader_can_be_interrupted():
    def items():
        yield Samples(RAMP)
        raise KeyboardInterrupt

    meter = SampleMeter()
    with pytest.raises(KeyboardInterrupt):
        run(Source(items()), ZmqSampleSink(ANY_PORT), meter)
    assert meter.samples == 0


@pytest.fixture
def bound():
    context = zmq.Context()

    def bind(kind):
        socket = context.socket(kind)
        socket.rcvtimeo = 1000 * DEADLINE_S
        socket.bind(ANY_PORT)
        return socket, socket.getsockopt_string(zmq.LAST_ENDPOINT)

    yield bind
    context.destroy(linger=0)


def test_a_key_is_matched_whole_and_mixed_keys_need_one(bound):
    publisher, url = bound(zmq.XPUB)
    publisher.xpub_verbose = 1

    def publish():
        while not publisher.recv().startswith(b"\x01"):
            pass
        for key, row in ((b"rx10", 0), (b"rx1", 1)):
            publisher.send_multipart([key, RAMP[row].tobytes()])

    with ThreadPoolExecutor() as pool:
        pool.submit(publish)
        assert (
            joined(read(ZmqSource(url, 2, key="rx1", timeout_s=DEADLINE_S), 1)) == RAMP[1:2]
        ).all()
        pool.submit(publish)
        with pytest.raises(ArgandError, match="--key"):
            read(ZmqSource(url, 2, timeout_s=DEADLINE_S), 2)


def test_a_rep_sender_is_asked_for_items(bound):
    replier, url = bound(zmq.REP)
    with ThreadPoolExecutor() as pool:
        runs = pool.submit(read, ZmqSource(url, 2, socket="req", timeout_s=DEADLINE_S), 20)
        for first in (0, 10):
            assert struct.unpack("<I", replier.recv())[0] >= 10
            replier.send(RAMP[first : first + 10].tobytes())
        assert (joined(runs.result()) == RAMP[:20]).all()


def test_a_silent_sender_ends_the_source_after_its_timeout(bound):
    _socket, url = bound(zmq.PUB)
    with pytest.raises(ArgandError, match="nothing came"):
        list(islice(ZmqSource(url, 2, timeout_s=0.1), 1000))


@pytest.mark.parametrize("gap", [0, 256])
def test_a_pause_lets_out_a_short_frame_and_spoils_none_that_it_cuts(gap):
    keys = {"fft_size": 64, "prefix_samples": 8, "data_symbols": 20}
    waveform = BurstWaveform(streams=2, modulation="qam16", sample_rate_hz=1e6, **keys)
    air = simulate(waveform, 12, snr_db=20, gap=gap).astype(np.complex64)
    period, synchroniser = waveform.period_samples + gap, synchroniser_for(waveform)
    ends = sorted({*range(period + 40, len(air), period), *range(0, len(air), 613), len(air)})
    starts = []
    for first, end in pairwise(ends):
        found = [*synchroniser.process(Samples(air[first:end], first))]
        found += [*synchroniser.flush(), *synchroniser.flush()]  # the second shows the pause
        starts += [sample for frames in found for sample in frames.sample]
        assert len(starts) >= (end - 40) // period
    starts += [sample for frames in synchroniser.finish() for sample in frames.sample]
    assert np.diff(starts) == pytest.approx([period] * 11, abs=2)
