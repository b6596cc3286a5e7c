"""Broken links and odd files."""

import json
import os
import resource
import struct
import subprocess
import sys
import tarfile
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

from argand.errors import ArgandError
from argand.graphs import Graph
from argand.io.file_sinks import PacketLogSink
from argand.io.sigmf.source import SigmfSource
from argand.io.zeromq.alignment import aligned
from argand.io.zeromq.sources import ZmqSource
from argand.io.zeromq.wire import Message, Tag, pack_message
from argand.stream import Flowgraph, Packet, Source
from argand.waveform import load_waveform
from support import (
    ANY_PORT,
    DEADLINE_S,
    ROOT,
    argand,
    assert_refused,
    background,
    joined,
    read_packets,
    sending,
    simulate,
)

RAMP = np.arange(80_000, dtype=np.float32).view(np.complex64).reshape(-1, 2)
W = ("-w", "burst-2x2")


@contextmanager
def pushing(*streams):
    """A PUSH socket for each list of messages, which then says that it has ended."""
    with zmq.Context() as context:
        sockets = [context.socket(zmq.PUSH) for _ in streams]
        for socket in sockets:
            socket.linger, socket.sndtimeo = 0, 50
            socket.bind(ANY_PORT)

        def send(socket, messages):
            for message in [*messages, b""]:
                while not has_read.is_set():  # a reader that refuses a stream leaves before its end
                    with suppress(zmq.Again):
                        socket.send(message)
                        break

        has_read = threading.Event()
        urls = [socket.getsockopt_string(zmq.LAST_ENDPOINT) for socket in sockets]
        threads = [
            threading.Thread(target=send, args=pair) for pair in zip(sockets, streams, strict=True)
        ]
        for thread in threads:
            thread.start()
        try:
            yield urls
        finally:
            has_read.set()
            for thread, socket in zip(threads, sockets, strict=True):
                thread.join()
                socket.close()


def read(urls, antennas=2, tags=None):
    source = ZmqSource(urls, antennas, tags=tags, socket="pull", ends=True, timeout_s=DEADLINE_S)
    return source, [run for run in source if run]


def messages(values, size, first=0):
    return [pack_message(values[n : n + size], first + n, []) for n in range(0, len(values), size)]


def test_malformed_messages_in_mid_stream_are_counted_and_skipped():
    sent = messages(RAMP, 1000)
    sent[5] = sent[5][:-3]
    sent[9:9] = [
        b"noise",
        sent[0][:3] + struct.pack("<QQ", 0, 2**60),
        sent[0][:11] + b"\x01" + bytes(15) + b"\x07" * 999,
    ]
    with pushing(sent) as urls:
        source, runs = read(urls)
    assert source.malformed == 4
    assert (joined(runs) == np.delete(RAMP, range(5000, 6000), 0)).all()
    assert runs[-1].end_sample == len(RAMP)


@pytest.mark.parametrize(
    "sent",
    [
        messages(RAMP[:, :1], 1000),
        [RAMP[:8].tobytes(), RAMP[:7, 0].tobytes()] * 99,
        [*messages(RAMP, 999)[:5], pack_message(RAMP[:4], 0, [Tag(0, "antennas", 4)])],
    ],
    ids=["offsets", "lengths", "tag"],
)
def test_a_stream_that_does_not_fit_stops_with_the_setting_to_change(sent):
    with pushing(sent) as urls, pytest.raises(ArgandError, match="--antennas"):
        read(urls)


def test_one_socket_per_antenna_is_aligned_by_offset():
    first, second = messages(RAMP[700:, :1], 1000, 700), messages(RAMP[:, 1:], 333)
    del first[4], second[40]
    with pushing(first, second) as urls:
        _, runs = read(urls)
    for run in runs:
        assert (run.values == RAMP[700 + run.first_sample : 700 + run.end_sample]).all()
    assert len(joined(runs)) == len(RAMP) - 700 - 1000 - 333
    with pushing([RAMP[:9, 0].tobytes()]) as urls, pytest.raises(ArgandError, match="Pass Tags"):
        read([*urls, "ipc://nobody"], tags=True)


def test_alignment_recovers_when_one_socket_misses_the_start_of_a_restart():
    def stream(again):
        for offset in [*range(200), *range(again, 2000)]:
            yield Message(offset, [], memoryview(b"x"))

    assert [*aligned([stream(0), stream(300)], 1)][-1].offset == 1999


@given(st.data())
def test_aligned_antennas_never_mix_offsets_or_runs(data):
    def stream():
        for run in range(2):
            offset = 0
            while offset < 60:
                size = data.draw(st.integers(1, 9))
                if not 20 < offset < 40 or data.draw(st.booleans()):
                    yield Message(
                        offset, [], memoryview(bytes(128 * run + offset + n for n in range(size)))
                    )
                offset += size

    out = [
        np.frombuffer(message.payload, "u1").reshape(-1, 3)
        for message in aligned([stream() for _ in range(3)], 1)
    ]
    rows = np.concatenate(out)
    assert (rows == rows[:, :1]).all()
    assert {*range(20), *range(128, 148)} <= {*rows[:, 0]}


@pytest.mark.parametrize(
    ("sender", "reader"), [(zmq.PUB, "sub"), (zmq.PUSH, "pull"), (zmq.REP, "req")]
)
def test_a_reader_outlives_senders_that_start_late_die_and_restart(tmp_path, sender, reader):
    url = f"ipc://{tmp_path}/air"
    runs = iter(ZmqSource(url, 2, socket=reader, timeout_s=DEADLINE_S))
    assert next(runs) is None
    for life in range(3):
        with zmq.Context() as context, context.socket(sender) as socket:
            socket.linger = 0
            socket.bind(url)
            offset, run = 1000 * (3 - life) * 10**6, None
            deadline_s = time.monotonic() + DEADLINE_S
            while not (run and run.values[0, 0] == life):
                assert time.monotonic() < deadline_s
                if socket.poll(20, zmq.POLLIN if sender == zmq.REP else zmq.POLLOUT):
                    if sender == zmq.REP:
                        socket.recv()
                    socket.send(pack_message(np.full((10, 2), life), offset := offset + 10, []))
                run = next(runs)
            assert run.restarted == bool(life)
            if sender == zmq.REP:  # it dies with a request unanswered
                while next(runs) or not socket.poll(20):
                    pass


def test_a_stuck_reader_of_a_pipe_does_not_stall_a_live_input(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    facts = {
        "payload": bytes(999),
        "crc_ok": True,
        "user": 0,
        "frame": 0,
        "snr_db": 0.0,
        "cfo_hz": 0.0,
    }
    sink, lines = PacketLogSink(pipe), []

    def items():
        yield from ([Packet(**facts, sample=n, latency_ms=1.0)] for n in range(2000))
        reader.start()

    reader = threading.Thread(target=lambda: lines.extend(pipe.read_text().splitlines()))
    graph = Flowgraph(Source(items(), live=True))
    graph.connect(graph.source, sink)
    graph.run()
    reader.join()
    assert 0 < len(lines) == 2000 - sink.unread < 300


def test_absent_readers_of_sockets_do_not_stall_a_live_input():
    with pushing(messages(simulate(load_waveform("burst-2x2"), 30, snr_db=30), 8000)) as (url,):
        graph = Graph("burst-2x2").add("samples-in", url=url, socket="pull", ends=True)
        graph.add("synchroniser").add("equaliser").add("decoder").add("symbols-out", url=ANY_PORT)
        graph.add("pdus-out", url=ANY_PORT, socket="push").run()
    assert graph.packets.passed == 30
    assert {name: sink.unread for name, sink in graph.slowly_read.items()} == {"pdus-out": 30}


def test_overload_and_restarts_give_no_wrong_or_repeated_packet_and_the_counts_add_up():
    command = [sys.executable, ROOT / "benchmarks" / "soak.py", "6", "3"]
    result = json.loads(
        subprocess.run(command, capture_output=True, timeout=2 * DEADLINE_S, check=True).stdout
    )
    assert result["packets"] > 0
    assert (result["wrong"], result["repeated_or_misplaced"], result["restarts"]) == (0, 0, 2)
    assert 0 <= result["frames_searched_but_not_found"] <= 4 * result["breaks"]


@pytest.mark.parametrize("form", ["cf32", "sc16", "pair", "named"])
def test_raw_files_work(tmp_path, form):
    x = simulate(load_waveform("burst-2x2"), 3, snr_db=30)
    counts = (x.view(np.float32) * 2**14).astype("<i2")
    files, words = {
        "cf32": ({"air.cf32": x}, ["--antennas", 2, "--sample-rate-hz", 1e7]),
        "sc16": ({"AIR.SC16": counts}, ["--antennas", 2]),
        "pair": ({"a.cfile": x[:, 0], "b.cfile": x[:, 1]}, []),
        "named": ({"usrp_samples.dat": counts}, ["--antennas", 2, "--datatype", "ci16_le"]),
    }[form]
    for name, values in files.items():
        values.tofile(tmp_path / name)
    argand("record", *files, *words, "-o", "copy.sigmf-meta", cwd=tmp_path)
    copy = SigmfSource([tmp_path / "copy"])
    np.testing.assert_allclose(joined(copy) * (2 if counts is values else 1), x, atol=1e-4)
    assert copy.sample_rate_hz == (1e7 if form == "cf32" else None)


def test_a_raw_file_of_unknown_type_or_a_contradicted_rate_is_refused(tmp_path):
    RAMP.tofile(tmp_path / "air.bin")
    assert_refused(argand("probe", tmp_path / "air.bin", check=False), "--datatype")
    recording = ROOT / "tests/data/sigmf/cf32_le.sigmf-meta"
    assert_refused(
        argand("probe", recording, "--sample-rate-hz", 5, check=False), "the source says"
    )


def test_a_full_disk_leaves_whole_lines_and_samples(tmp_path):
    simulate(load_waveform("burst-2x2"), 300, snr_db=30).tofile(tmp_path / "air.cf32")

    def run(*words):
        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit_bytes, limit_bytes))

        return argand(
            *words, "air.cf32", "--antennas", 2, check=False, cwd=tmp_path, preexec_fn=limit
        )

    limit_bytes = 3_000_001
    assert_refused(run("record", "-o", "copy.sigmf-meta"), "copy.sigmf-data: File too large")
    copy = SigmfSource([tmp_path / "copy"])
    assert copy.samples > 0 and not copy.warnings
    argand("receive", "copy", *W, cwd=tmp_path)  # so that nothing is left to compile
    limit_bytes = 500_001
    assert_refused(run("receive", *W, "--packets", "p.jsonl"), "p.jsonl: File too large")
    assert 0 < len(read_packets(tmp_path / "p.jsonl")) < 300


def test_a_killed_recorder_leaves_a_recording(tmp_path):
    with (
        sending("transmit", "/dev/zero", *W, "-o", ANY_PORT) as url,
        background("record", url, "--antennas", 2, "-o", tmp_path / "r.sigmf-meta") as recorder,
    ):
        data = tmp_path / "r.sigmf-data"
        while recorder.poll() is None and not (data.exists() and data.stat().st_size > 10**6):
            time.sleep(0.01)
    assert len(joined(SigmfSource([tmp_path / "r"]))) >= 10**6 // 16


@pytest.mark.parametrize("name", ["../x.sigmf-data", "/x.sigmf-data"])
def test_an_archive_member_cannot_point_outside(tmp_path, name):
    with tarfile.open(tmp_path / "a.sigmf", "w") as tar:
        tar.addfile(tarfile.TarInfo(name))
    with pytest.raises(ArgandError, match="outside its folder"):
        SigmfSource([tmp_path / "a.sigmf"])


def test_a_mistyped_key_in_a_table_is_named_with_the_nearest_in_a_file_from_windows(tmp_path):
    text = 'kind = "nr-pusch"\ncarrier_frequency_hz = 3e9\nsubcarrier_spacing_hz = 30_000\n'
    text += "resource_blocks = 4\ncell_id = 1\n[[user]]\nrnti = 1\nmcs = 1\ndmrs_port = [0]\n"
    (tmp_path / "w.toml").write_text(text, "utf-8-sig", newline="\r\n")
    with pytest.raises(ArgandError, match="did you mean dmrs_ports"):
        load_waveform(tmp_path / "w.toml")
