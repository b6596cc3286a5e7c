"""What a stream's earlier frames teach its later ones."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from argand.graphs import Graph, block_type
from argand.phy.hardware.fitting import Fault, Lesson
from argand.stream import Samples, Source
from argand.stream.memory import Memory, runs_of, taught_before
from argand_sim.radio.amplifiers import TransmitterFaults
from hardware_support import (
    BURST,
    HOT,
    LINEAR,
    NR,
    delivered,
    frames_of,
    packets_from,
    radiated,
    through_air,
)
from support import add, cut, packets_of

HOT_LESSON = Lesson(Fault.TRANSMITTER)
OTHER = TransmitterFaults(amplifier="saleh", backoff_db=-1, am_pm_deg=-30, seed=5)


@cache
def near_threshold(waveform):
    return through_air(waveform, radiated(waveform, 64, replace(HOT, backoff_db=3)), 21, "tdl-b")


def one_at_a_time(waveform, frames):
    """Each frame by a receiver that has seen no other."""
    alone = (batch.take(slice(n, n + 1)) for batch in frames for n in range(len(batch.sample)))
    return [packet for frame in alone for packet in packets_from(waveform, [frame])]


def test_memory_halves_the_iterations_and_loses_no_frame():
    frames = frames_of(NR, near_threshold(NR))
    with_memory, afresh = packets_from(NR, frames), one_at_a_time(NR, frames)
    assert delivered(NR, with_memory) >= delivered(NR, afresh)
    assert 20 < len(delivered(NR, afresh)) < 60
    pairs = [(a.rounds, b.rounds) for a, b in zip(with_memory, afresh, strict=True) if b.crc_ok]
    remembering, forgetting = np.sum(pairs[8:], 0)
    assert remembering < forgetting / 2


@pytest.mark.parametrize("then", [LINEAR, OTHER], ids=["linear", "another amplifier"])
def test_a_change_of_transmitter_loses_no_frame_and_is_soon_learnt(then):
    first, second = (radiated(BURST, 140, each) for each in (HOT, then))
    change = len(first) * 24 // 140
    air = through_air(BURST, np.r_[first[:change], second[change:]], 22)
    packets = packets_from(BURST, frames_of(BURST, air))
    assert len(delivered(BURST, packets)) == 140
    rounds = np.array([packet.rounds for packet in packets])
    assert rounds[:4].min() > 1 and rounds[16:24].mean() < 1 and rounds[-24:].mean() < 1


@pytest.mark.parametrize("waveform", [NR, BURST], ids=["nr", "burst"])
def test_packets_do_not_depend_on_cuts_or_threads(waveform):
    results = []
    for longest, threads in ((10**9, 1), (30_000, 4), (200_000, 3)):
        runs = cut([Samples(near_threshold(waveform))], longest, seed=threads)
        source = block_type(gives="samples")(lambda runs=runs: Source(runs))
        graph = Graph(waveform, device="cpu", threads=threads).add(source)
        packets = packets_of(add(graph, "synchroniser", "equaliser", "decoder"))
        results.append([(p.sample, p.crc_ok, p.rounds, p.payload) for p in packets])
    assert results[0] == results[1] == results[2]
    assert {crc_ok for _, crc_ok, *_ in results[0]} == {True, False}


def test_a_frame_is_taught_only_by_earlier_ones_whatever_its_batch():
    assert all(0 <= taught_before(n) <= n for n in range(300))
    runs = list(runs_of(range(5, 300)))
    assert [n for run in runs for n in run] == [*range(5, 300)]
    assert all(len({*map(taught_before, run)}) == 1 for run in runs)


def teach(memory, link, lesson):
    batch = memory.count(16)
    recalled = memory.recall(batch.start, link)
    memory.report(batch, link, [(n, lesson) for n in batch] if lesson else [])
    memory.close(batch)
    return recalled


def test_memory_is_bounded_however_many_links_there_are():
    memory = Memory()
    for link in range(2000):
        teach(memory, link, HOT_LESSON)
    assert len(memory._lessons) < 150


def test_a_lesson_is_for_its_own_link_and_expires():
    memory = Memory()
    teach(memory, "a", HOT_LESSON)
    recalled = [teach(memory, "a", None) for _ in range(80)]
    assert recalled[:60] == [HOT_LESSON] * 60 and recalled[-1] is None
    teach(memory, "a", HOT_LESSON)
    assert not any(teach(memory, "b", None) for _ in range(10))


def test_a_batch_that_is_dropped_holds_no_other_up():
    memory = Memory()
    dropped, later = memory.count(100), memory.count(8)
    memory.close(dropped)
    assert memory.recall(later.start, "a") is None
