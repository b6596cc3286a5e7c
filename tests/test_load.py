"""What is given up under load. Lateness is written into the items, so no test times anything."""

import math
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from argand.graphs import Graph
from argand.io.zeromq.sinks import ZmqSampleSink
from argand.io.zeromq.sources import ZmqSource
from argand.receivers import load_receiver
from argand.runtime.load import LoadShedder
from argand.runtime.parallel import in_parallel
from argand.runtime.scheduler import _Inbox
from argand.stream import Block, Flowgraph, Samples, Source
from argand.stream.receiving import Deframer, Equaliser, synchroniser_for
from argand.stream.sync.synchroniser import Synchroniser
from argand.waveform import load_waveform
from support import ANY_PORT, DEADLINE_S, argand, cut, receive, simulate

BURST, LIMIT_S = load_waveform("burst-2x2"), 1000
PERIOD = BURST.layout.frame_samples + 256


class Keep(Block):
    def __init__(self):
        self.items = []

    def process(self, item):
        self.items += item
        return ()


@pytest.fixture(scope="module")
def marginal():
    """Some of these frames need turbo iterations."""
    return simulate(BURST, 24, "tdl-a", snr_db=8, redraw=True)


def test_rounds_are_given_up_first_and_frames_second(marginal):
    (frames,) = synchroniser_for(BURST).run([Samples(marginal)])

    def run(share):
        load, arrived_s = LoadShedder(LIMIT_S), [time.monotonic() - share * LIMIT_S] * 24
        symbols = Equaliser(load_receiver("neural", BURST), load).run(
            [replace(frames, arrived_s=arrived_s)]
        )
        packets = [packet for batch in Deframer(BURST).run(symbols) for packet in batch]
        return packets, (load.hurried_frames, load.dropped_frames)

    (prompt, none), (hurried, some), (dropped, every) = map(run, (0, 0.5, 1.1))
    assert none == (0, 0)
    assert sum(p.crc_ok for p in prompt) > sum(p.crc_ok for p in hurried) > 0
    assert not any(p.rounds for p in hurried)
    assert some == (sum(not p.crc_ok for p in hurried), 0)
    assert hurried[0].latency_ms == pytest.approx(500 * LIMIT_S, rel=0.2)
    assert (dropped, every) == ([], (0, 24))


def test_the_least_promising_frames_lose_their_turbo_iterations_first():
    load, promise = LoadShedder(LIMIT_S), np.array([0, 0.002, 0.05, 1])
    allowed = [
        load.allows_round(time.monotonic() - share * LIMIT_S, promise).tolist()
        for share in (0, 0.3, 0.6)
    ]
    assert allowed == [[True] * 4, [False, False, True, True], [False] * 4]
    assert load.hurried_frames == 6
    assert load.allows_round(None, promise).all()


def test_the_frames_that_decode_are_the_promising_ones():
    samples = simulate(BURST, 60, "tdl-a", snr_db=6, redraw=True)
    y = torch.cat([frames.grid for frames in synchroniser_for(BURST).run([Samples(samples)])])
    receiver = load_receiver("neural", BURST, packets_only=True)
    one_pass, triaged, unhurried = (
        receiver(y, lambda promise, least=least: promise >= least) for least in (2, 0.003, 0)
    )
    passed = [result.decoded[0].crc_ok.all(1).sum() for result in (one_pass, triaged, unhurried)]
    assert passed[0] + 5 < passed[1] >= passed[2] - 2
    assert triaged.rounds.sum() < 0.7 * unhurried.rounds.sum()


def test_late_samples_are_skipped_until_the_stream_has_caught_up(marginal):
    load, shares = LoadShedder(LIMIT_S), [0, 0.5, 0.9, 0.5, 0.1, 0.5]
    runs = [
        Samples(
            marginal[4 * n * PERIOD :][: 4 * PERIOD],
            4 * n * PERIOD,
            arrived_s=time.monotonic() - share * LIMIT_S,
        )
        for n, share in enumerate(shares)
    ]
    found = [
        round(start / PERIOD)
        for frames in synchroniser_for(BURST, "cpu", load).run(runs)
        for start in frames.sample
    ]
    assert found == [*range(8), *range(16, 24)]
    assert load.dropped_samples == 8 * PERIOD


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("live", [False, True])
def test_a_source_that_can_wait_or_is_on_time_loses_nothing(marginal, threads, live):
    runs = cut([Samples(marginal, arrived_s=time.monotonic() if live else None)], 20_000)
    graph, load, kept = (
        Flowgraph(Source(runs, live)),
        LoadShedder(LIMIT_S if live else 1e-9),
        Keep(),
    )
    receiver = load_receiver("neural", BURST, packets_only=True)
    chain = (
        synchroniser_for(BURST, "cpu", load),
        *in_parallel(Equaliser(receiver, load), threads - 1),
    )
    graph.connect(graph.source, *chain, Deframer(BURST), kept)
    graph.run()
    assert [(p.frame, p.crc_ok) for p in kept.items] == [
        (p.frame, p.crc_ok) for p in receive(BURST, marginal)
    ]
    assert (load.hurried_frames, load.dropped_frames, load.dropped_samples) == (0, 0, 0)


@pytest.mark.parametrize(("late", "waits"), [(1.5, False), (2.5, True)])
def test_a_live_queue_is_bounded_once_its_reader_is_stuck(late, waits):
    inbox = _Inbox(synchroniser_for(BURST, "cpu", LoadShedder(LIMIT_S)))
    for _ in range(Synchroniser.backlog):
        inbox.deliver(Samples(None, arrived_s=time.monotonic() - late * LIMIT_S))
    assert inbox.full() == waits


def test_an_exit_inside_a_block_ends_the_run():
    class Quits(Block):
        def process(self, item):
            raise SystemExit(3)

    graph = Flowgraph(Source(range(99)))
    graph.connect(graph.source, Quits(), Keep())
    with pytest.raises(SystemExit):
        graph.run()


def test_parallel_work_overlaps_keeps_its_order_and_passes_errors_on():
    second_is_done = threading.Event()

    class Overtaken(Block):
        def process(self, item):
            assert item or second_is_done.wait(DEADLINE_S)
            second_is_done.set()
            return [[6 // (9 - item)]]

    graph, kept = Flowgraph(Source([0, 6, 8, 9])), Keep()
    graph.connect(graph.source, *in_parallel(Overtaken(), 2), kept)
    with pytest.raises(ZeroDivisionError):
        graph.run()
    assert kept.items == [0, 2, 6]


@pytest.mark.parametrize(("paced", "arrived_s"), [(False, None), (True, None), (False, 1.0)])
def test_only_a_sender_that_keeps_time_or_relays_one_counts_as_live(marginal, paced, arrived_s):
    sender, sent = ZmqSampleSink(ANY_PORT, paced=paced), Samples(marginal[:99], arrived_s=arrived_s)
    threading.Thread(target=lambda: list(sender.run([sent])), daemon=True).start()
    run = next(filter(None, ZmqSource(sender.url, 2, timeout_s=DEADLINE_S)))
    assert (run.arrived_s is not None) == bool(paced or arrived_s)


@pytest.mark.parametrize(
    ("socket", "asked_ms", "limit_s"),
    [("sub", None, 0.25), ("pull", None, math.inf), ("req", None, math.inf), ("pull", 90, 0.09)],
)
def test_nothing_is_given_up_for_a_sender_that_waits_unless_asked(socket, asked_ms, limit_s):
    graph = Graph(BURST, max_delay_ms=asked_ms).add("samples-in", url=ANY_PORT, socket=socket)
    graph.add("synchroniser").add("equaliser", receiver="ls-zf").add("decoder").build()
    assert graph.load.max_delay_s == graph["synchroniser"].max_delay_s == limit_s


def test_bench_reports_stages_rates_and_latency(tmp_path):
    (tmp_path / "w.toml").write_text(
        'kind = "burst"\nstreams = 2\nmodulation = "qam16"\nsample_rate_hz = 2e5'
    )
    report = argand("bench", "-w", tmp_path / "w.toml", "--seconds", 0.3).stdout
    for word in (
        "synchronise",
        "From memory",
        "the waveform's rate",
        "99th percentile",
        "of which 0 failed",
    ):
        assert word in report
