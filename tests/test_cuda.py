"""The CUDA backend from samples to packets: its results, its launches and its waits."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from argand import devices
from argand.graphs import Graph
from argand.kernels.cuda import driver, workspace
from argand.phy.packed import PackedSamples
from argand.phy.turbo import Receiver
from argand.receivers import load_receiver
from argand.stream import Samples
from argand.stream.receiving import Deframer, Equaliser, synchroniser_for
from argand.waveform import BurstWaveform, NrUser, load_waveform
from gpu_simulator import DEVICE
from scenes import WAVEFORMS, Scene
from support import Keep, cut, nr_waveform, packets_of, simulate, wifi_like
from twin_support import format_of, received, transmitted

USERS = [NrUser(1, [0], 14), NrUser(2, [2], 9)]
NR = nr_waveform(resource_blocks=8, user=USERS)
SHORT_BURST = BurstWaveform(streams=2, modulation="qam16", sample_rate_hz=1e7, data_symbols=12)


def in_16_bits(samples):
    parts = samples.astype(np.complex64).view(np.float32).reshape(*samples.shape, 2)
    return PackedSamples((parts * 2**13).round().astype(np.int16))


def chain(waveform, device, receiver="neural", packets_only=True):
    receiver = load_receiver(receiver, waveform, device, packets_only=packets_only)
    return synchroniser_for(waveform, device, raw=True), Equaliser(receiver), Deframer(waveform)


def packets(waveform, samples, device, *receiver):
    items = cut([Samples(samples)], 100_000)
    for block in chain(waveform, device, *receiver):
        items = block.run(items)
    return [packet for batch in items for packet in batch]


def assert_same(ours, theirs, may_differ=0):
    """Frames on the very edge of decoding may go either way, or pass after a different refit."""
    assert [(p.sample, p.user) for p in ours] == [(p.sample, p.user) for p in theirs]
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if a.crc_ok == b.crc_ok]
    other_snrs = [a for a, b in pairs if a.crc_ok is not False and abs(a.snr_db - b.snr_db) > 0.3]
    assert len(ours) - len(pairs) + len(other_snrs) <= may_differ
    assert all(a.rounds > 1 for a in other_snrs)
    for a, b in pairs:
        assert a.crc_ok is False or (a.payload, a.frame) == (b.payload, b.frame)
        assert a.cfo_hz == pytest.approx(b.cfo_hz, abs=1)


@pytest.mark.parametrize(
    ("waveform", "frames", "snr_db"),
    [(NR, 20, 6), (SHORT_BURST, 20, 9), (nr_waveform(), 24, 6)],
    ids=["users", "burst", "cover codes"],
)
def test_a_gpu_gives_the_cpus_packets_at_the_threshold(waveform, frames, snr_db, gpu):
    air = simulate(waveform, frames, "tdl-a", snr_db=snr_db, redraw=True, cfo_hz=2e4)
    ours = packets(waveform, in_16_bits(air), gpu)
    # On the very edge the CPU differs from itself, if the input's scale changes by a millionth.
    runs = [packets(waveform, in_16_bits(air * (1 + n * 1e-6)), "cpu") for n in range(3)]
    theirs = runs[0]
    nearest = [
        min(readings, key=lambda b: (a.crc_ok != b.crc_ok, abs(a.snr_db - b.snr_db)))
        for a, *readings in zip(ours, *runs, strict=True)
    ]
    assert_same(ours, nearest, may_differ=1)
    assert any(p.rounds and p.crc_ok for p in ours) and not all(p.crc_ok for p in ours)
    assert np.mean([a.rounds == b.rounds for a, b in zip(ours, theirs, strict=True)]) > 0.8


@pytest.mark.parametrize(
    ("waveform", "receiver"),
    [(wifi_like(), "neural"), (NR, "ls-lmmse"), (NR, "kernel-ep"), (NR, "neural-kbest")],
)
@pytest.mark.parametrize("packets_only", [True, False])
def test_so_do_uncoded_frames_and_other_receivers(waveform, receiver, packets_only, gpu):
    air = simulate(waveform, 4, snr_db=30, antennas=3, cfo_hz=-5e3)
    ours, theirs = (packets(waveform, air, on, receiver, packets_only) for on in (gpu, "cpu"))
    assert_same(ours, theirs)
    assert len(ours) >= 4 and not any(p.crc_ok is False for p in ours)


def users_apart(scene):
    return scene.air(scene.x * np.hstack([scene.turning(0), scene.turning(2500)]))


def silent_user(scene):
    return scene.air(scene.x * np.c_[scene.frame >= 0, scene.frame % 2])


def loud_head(scene):
    y = scene.through() * np.where(scene.within < 300, 4, 1)[:, None]
    return scene.noisy(y).view(float).clip(-0.8, 0.8).view(complex)


def tone_and_skew(scene):
    y = scene.through() + 0.3 * scene.turning(1.1e6)
    return scene.noisy(np.c_[y[:, 0], np.roll(y[:, 1], 90)])


def no_symbol_phases(scene):
    symbols = np.searchsorted(np.cumsum([556, *[548] * 13]), scene.within, "right")
    return scene.air(scene.x * scene.waveform.symbol_phases[scene.frame, symbols].conj()[:, None])


@pytest.mark.parametrize(
    ("kind", "spoil"),
    [
        ("nr", users_apart),
        ("nr", silent_user),
        ("nr", no_symbol_phases),
        ("burst", loud_head),
        ("burst", tone_and_skew),
        ("grid", Scene.air),
    ],
)
def test_so_do_signals_with_faults(kind, spoil, gpu):
    air = in_16_bits(spoil(Scene(kind, frames=6)))
    ours, theirs = (packets(WAVEFORMS[kind], air, device) for device in (gpu, "cpu"))
    assert_same(ours, theirs)
    assert len(ours) >= 6 and not any(p.crc_ok is False for p in ours)


def test_no_result_depends_on_the_order_of_the_threads(simulated, rng):
    """A race between them would."""
    results = []
    for waveform in (NR, SHORT_BURST):
        air = simulate(waveform, 2, "tdl-a", snr_db=3, cfo_hz=2e3)
        air += 0.1 * np.exp(0.3j * np.cumsum(1 + np.sin(np.arange(len(air)) / 99) / 9))[:, None]
        for simulated.reverse in (False, True):
            synchroniser, equaliser, _ = chain(waveform, DEVICE, packets_only=False)
            (symbols,) = equaliser.run(synchroniser.run([Samples(air)]))
            results.append(symbols)
        assert all(symbols.rounds)
        assert np.array_equal(results[-2].llr, symbols.llr)
        assert (results[-2].cfo_hz, results[-2].snr_db) == (symbols.cfo_hz, symbols.snr_db)


def steady_batch(waveform, simulated, snr_db=30):
    """Count the work of one live batch, once the stream has settled. Gives it, and its packets."""
    period = waveform.period_samples if waveform.schedule else 7024
    air = in_16_bits(simulate(waveform, 52, snr_db=snr_db, delay_samples=100, antennas=4))
    synchroniser, equaliser, deframer = chain(waveform, DEVICE)
    for first, end in pairwise([0, *(n * period + 3000 for n in (32, 40, 48))]):
        simulated.forget()
        raw = [*synchroniser.process(Samples(air[first:end], first)), *synchroniser.flush()]
        found = [packet for batch in deframer.run(equaliser.run(raw)) for packet in batch]
    return air[first:end], found


@pytest.mark.parametrize("waveform", [NR, load_waveform("burst-2x2")], ids=["nr", "burst"])
def test_a_first_pass_takes_at_most_60_kernels_and_two_waits(waveform, simulated):
    samples, found = steady_batch(waveform, simulated)
    counts = simulated.counts
    assert len(found) >= 7 and all(p.crc_ok and not p.rounds for p in found)
    assert len(simulated.kernels) <= 60
    assert counts["waits"] <= 2
    assert counts["replays"] == 2 + bool(waveform.schedule)  # tracking, demodulation and the pass
    assert counts["graphs"] == counts["pinned"] == 0
    assert counts["up"] < 1.05 * samples.parts.nbytes
    assert counts["down"] < 0.25 * samples.parts.nbytes


def grids(frame_format, snrs_db, rng):
    payloads, symbols = transmitted(frame_format, len(snrs_db))
    by_frame = (received(NR, symbols[[n]], snr_db, rng) for n, snr_db in enumerate(snrs_db))
    return payloads, torch.cat([*by_frame]).to(DEVICE)


def test_an_iteration_takes_at_most_40_kernels_and_one_wait_for_just_the_failed_frames(
    simulated, rng, monkeypatch
):
    backend = load_receiver("neural", NR, DEVICE).backend
    frame_format, work = format_of(NR.layout, (4,)), []
    _, y = grids(frame_format, [30, -3, 30, -3], rng)
    listed, set_list = [], workspace.Arena.set_list
    monkeypatch.setattr(
        workspace.Arena, "set_list", lambda *call: (listed.append(call[1:]), set_list(*call))
    )
    for rounds in (1, 1, 2):
        simulated.forget()
        result = Receiver(NR, backend, rounds, packets_only=True)(y, frame_format=frame_format)
        assert result.rounds.tolist() == [0, rounds, 0, rounds]
        work.append(
            [len(simulated.kernels), simulated.counts["waits"], simulated.counts["replays"]]
        )
    kernels, waits, replays = np.subtract(work[2], work[1])
    assert kernels <= 40 and waits == replays == 1
    assert all(set(frames) <= {1, 3} for _, frames in listed[-8:])


def test_a_new_format_needs_no_new_graph(simulated, rng):
    receiver = load_receiver("neural", NR, DEVICE, packets_only=True)
    receiver.warm_up(4)
    simulated.forget()
    for bits, frames in (((2,), 1), ((6, 1), 3), ((8, 4), 2)):
        payloads, y = grids(frame_format := format_of(NR.layout, bits), [35] * frames, rng)
        assert [
            user.payloads for user in receiver(y, frame_format=frame_format).decoded
        ] == payloads
    narrow = nr_waveform(resource_blocks=3, dmrs_additional_position=2, user=USERS)
    assert len(packets(narrow, simulate(narrow, 3, antennas=3), DEVICE)) == 6
    assert simulated.counts["graphs"] <= 2  # for tracking and demodulation, if they are the first


@pytest.fixture
def recording(tmp_path, monkeypatch):
    """A graph on 40 slots in 16 bits, for a machine whose GPU is the simulated one."""
    monkeypatch.setattr(devices, "first_gpu", lambda: DEVICE)
    driver.report_full_memory.cache_clear()
    in_16_bits(simulate(NR, 40, snr_db=25)).parts.tofile(tmp_path / "air.sc16")

    def graph(device):
        made = Graph(NR, device=device).add(
            "recording", path=str(tmp_path / "air.sc16"), antennas=2
        )
        return made.add("synchroniser").add("equaliser").add("decoder").add("diagnosis")

    return graph


def test_a_recording_goes_up_in_its_own_integers(recording, gpu, monkeypatch):
    monkeypatch.setattr(devices, "first_gpu", lambda: torch.device(gpu))
    graph = recording("cuda")
    assert_same(packets_of(graph), packets_of(recording("cpu")))
    assert type(next(iter(graph.source)).values) is PackedSamples


@pytest.mark.parametrize("limit_bytes", [10_000, 2_000_000])
def test_when_the_gpus_memory_runs_out_the_cpu_takes_over(
    limit_bytes, recording, simulated, caplog, monkeypatch
):
    """At the lesser limit the samples do not fit, and at the greater only the workspace fails."""
    prepare = Graph.prepare

    def and_then_fill_the_gpu(graph):
        prepared = prepare(graph)
        monkeypatch.setattr("argand.kernels.cuda.memory._SPARE", {})
        simulated.memory_limit = limit_bytes
        return prepared

    monkeypatch.setattr(Graph, "prepare", and_then_fill_the_gpu)
    assert [p.crc_ok for p in packets_of(recording("cuda"))] == [True] * 80
    assert caplog.text.count("the GPU has run out of memory") == 1


def test_so_it_does_when_the_driver_is_what_says_so(recording, simulated, monkeypatch):
    def refuse(size):
        raise torch.AcceleratorError("CUDA error: out of memory")

    monkeypatch.setattr("argand.kernels.cuda.memory._SPARE", {})
    graph = recording("cuda").add(Keep)
    graph.prepare()
    monkeypatch.setattr(simulated, "pinned", refuse)
    graph.run()
    assert [p.crc_ok for p in graph["Keep"].packets] == [True] * 80


def test_a_slot_is_not_cut_from_samples_that_had_yet_to_come(simulated):
    air, period = simulate(NR, 20, snr_db=30, delay_samples=8), NR.period_samples
    grids = []
    for device in (DEVICE, "cpu"):
        synchroniser, found = synchroniser_for(NR, device), []
        for first in range(0, len(air), period):
            found += synchroniser.process(Samples(air[first : first + period], first))
            found += synchroniser.flush()
        grids.append(torch.cat([frames.grid.cpu() for frames in found]))
    assert len(grids[0]) > 16
    torch.testing.assert_close(*grids, atol=1e-3, rtol=0)


def timed_as(monkeypatch, gpu_s, cpu_s):
    def seconds(trial, equaliser, threads):
        return cpu_s if equaliser.receiver.device == torch.device("cpu") else gpu_s

    monkeypatch.setattr(devices._Trial, "_seconds_per_batch", seconds)


@pytest.mark.parametrize("waveform", [NR, WAVEFORMS["burst"], wifi_like()])
def test_auto_takes_a_gpu_that_is_right_and_faster(waveform, gpu, monkeypatch):
    monkeypatch.setattr(devices, "first_gpu", lambda: torch.device(gpu))
    timed_as(monkeypatch, gpu_s=1, cpu_s=2)
    assert devices.choose_device("auto", waveform, antennas=4) == torch.device(gpu)


def test_auto_times_both(recording, simulated, monkeypatch, caplog):
    """By a clock that only the GPU's replays and the trial's own readings move."""
    readings = iter(range(1000))
    monkeypatch.setattr(
        devices.time, "perf_counter", lambda: next(readings) + simulated.counts["replays"]
    )
    assert devices.choose_device("auto", NR, batch_s=1e-3, cpu_threads=2) == torch.device("cpu")
    assert "using the CPU, as the GPU took 5.0 times as long" in caplog.text


@pytest.mark.parametrize("skipped", ["fill_spectra", "sum_slots", "decode_blocks", "step_channel"])
def test_auto_leaves_a_gpu_that_is_wrong(skipped, recording, simulated, monkeypatch, caplog):
    timed_as(monkeypatch, gpu_s=1, cpu_s=2)
    monkeypatch.setattr("argand.kernels.cuda.memory._SPARE", {})
    graph = simulated.graph
    monkeypatch.setattr(
        simulated, "graph", lambda sources, at: graph([s for s in sources if s.name != skipped], at)
    )
    assert [p.crc_ok for p in packets_of(recording("auto"))] == [True] * 80
    assert "using the CPU, as the GPU has decoded a known frame wrongly" in caplog.text


def test_auto_leaves_a_gpu_that_fails(recording, simulated, caplog):
    simulated.memory_limit = 0
    assert len(packets_of(recording("auto"))) == 80
    assert "using the CPU, as the GPU has failed: CUDA out of memory" in caplog.text
