"""Flowgraphs of named blocks, whole and split over sockets."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from argand.errors import ArgandError
from argand.graphs import Graph, block_type, load_graph
from argand.io.zeromq.frame_messages import pack_frames, unpack_frames
from argand.stream import Frames, Samples, Source
from argand.stream.receiving import synchroniser_for
from argand.waveform import load_waveform
from argand_sim.channels import ChannelModel
from argand_sim.stream import Channel
from support import (
    ANY_PORT,
    DEADLINE_S,
    ROOT,
    Keep,
    add,
    argand,
    assert_refused,
    background,
    cut,
    detect,
    joined,
    nr_waveform,
    packets_of,
    payload_of,
    read_packets,
    simulate,
)

BURST = load_waveform("burst-2x2")


def air(waveform, *stages, snr_db=11):
    graph = Graph(waveform).add("payloads", frames=24, seed=7).add("transmitter")
    graph.add("channel", snr_db=snr_db, redraw=True, cfo_hz=2e3)
    return add(graph, "synchroniser", *stages)


def test_the_shipped_files_load_and_the_link_runs():
    assert len([load_graph(path) for path in ROOT.glob("flowgraphs/*.toml")]) >= 3
    result = argand("run", ROOT / "flowgraphs" / "link.toml")
    assert result.stdout == "Hello from the complex plane.\n" * 20
    assert "CRC ok 20" in result.stderr


@pytest.mark.parametrize("waveform", [BURST, nr_waveform()], ids=["burst", "nr"])
@pytest.mark.parametrize(
    "chain",
    [
        "| equaliser",
        "equaliser |",
        "| estimator detector",
        "estimator | detector",
        "estimator detector |",
    ],
)
def test_any_edge_can_be_a_socket(waveform, chain):
    before, after = (part.split() for part in chain.split("|"))
    front = air(waveform, *before).add("frames-out", url=ANY_PORT)
    front.prepare()
    back = Graph(waveform).add("frames-in", url=front.urls["frames-out"], timeout_s=DEADLINE_S)
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(front.run)
        split = packets_of(add(back, *after, "decoder"))
        sent.result()
    whole = air(waveform, *before, *after, "decoder")
    if chain == "equaliser |":  # whose symbols are wanted, and so come from the same detector
        whole.add("symbols-out", url=ANY_PORT, lossless=False)
    assert split == packets_of(whole)
    assert len(split) == 24 > sum(p.crc_ok for p in split) * 0.99 > 5


def test_separate_stages_decode_as_the_equaliser_does_in_one_pass():
    apart = packets_of(air(BURST, "estimator", "detector", "decoder"))
    together = packets_of(air(BURST).add("equaliser", rounds=0).add("decoder"))
    assert [p.crc_ok for p in apart] == [p.crc_ok for p in together]
    np.testing.assert_allclose([p.snr_db for p in apart], [p.snr_db for p in together], atol=0.1)


def test_a_graph_in_two_processes_gives_what_receive_gives(tmp_path):
    words = "-w", "burst-2x2", "--frames", 30, "--snr-db", 10, "--redraw"
    argand("simulate", *words, "-o", tmp_path / "air.sigmf-meta")
    argand("receive", tmp_path / "air", *words[:2], "--packets", tmp_path / "whole.jsonl")
    front, back = (
        (ROOT / "flowgraphs" / f"split_{name}.toml").read_text() for name in ("front", "back")
    )
    front = front.replace('"samples-in"\nurl = "tcp://127.0.0.1:5555', '"recording"\npath = "air')
    (tmp_path / "front.toml").write_text(front.replace(":5570", ":0"))
    with background("run", tmp_path / "front.toml") as process:
        back = back.replace("tcp://127.0.0.1:5570", process.stderr.readline().split()[-1])
        (tmp_path / "back.toml").write_text(back.replace('"-"', '"split.jsonl"'))
        argand("run", tmp_path / "back.toml")
        assert process.wait(DEADLINE_S) == 0
    whole = read_packets(tmp_path / "whole.jsonl")
    assert read_packets(tmp_path / "split.jsonl") == whole
    assert len(whole) == 30 and any(p["rounds"] for p in whole)


def foreign(waveform, rng, snr_db, frames=4):
    """Frames that our transmitter made, and that somebody else's FFT of every bin has received."""
    layout = waveform.layout
    x = layout.fill(waveform.encode([payload_of(waveform)(n) for n in range(frames)]))
    if waveform.schedule:
        x[..., layout.band] *= waveform.schedule.rotations[:frames, None]
    h = np.array([[1, 0.3j], [0.2, -1], [1j, 0.5]], np.complex64)[None, :, :, None, None] * 40
    noise = torch.randn(frames, 3, *x.shape[2:], dtype=torch.cfloat, generator=rng).numpy()
    return (h * x[:, None]).sum(2) + 40 * 10 ** (-snr_db / 20) * noise, h


def message(header=None, **arrays):
    shapes = {name: array.shape for name, array in arrays.items()}
    head = json.dumps({"argand_frames": 1, "arrays": shapes} | (header or {}))
    return [head.encode(), *(array.tobytes() for array in arrays.values())]


@pytest.mark.parametrize("waveform", [BURST, nr_waveform()], ids=["burst", "nr"])
@pytest.mark.parametrize("told", ["", "channel", "channel noise_cov"])
def test_frames_that_somebody_else_synchronised_decode(waveform, told, rng):
    y, h = foreign(waveform, rng, 20)
    known = {"channel": h, "noise_cov": np.full((1, 1, 1), 16, np.complex64)}
    parts = message(
        {"number": [0, 1, 2, 3]}, grid=y, **{name: known[name] for name in told.split()}
    )
    for stages in [["equaliser"]] + [["detector"]] * bool(told):
        source = block_type(gives="estimates")(lambda: Source([unpack_frames(parts, waveform)]))
        packets = packets_of(add(Graph(waveform).add(source), *stages, "decoder"))
        assert [p.payload for p in packets] == [payload_of(waveform)(n) for n in range(4)]
        assert packets[0].snr_db == pytest.approx(20 + 10 * np.log10(3.38 / 6), abs=1)


def test_a_given_channel_is_used_and_not_estimated_again(rng):
    y, h = foreign(BURST, rng, 20)
    item = unpack_frames(message(grid=y, channel=h[:, :, ::-1]), BURST)
    source = block_type(gives="estimates")(lambda: Source([item]))
    assert not any(
        p.crc_ok for p in packets_of(add(Graph(BURST).add(source), "equaliser", "decoder"))
    )


def test_the_example_client_needs_only_numpy_and_pyzmq(tmp_path, rng):
    y, h = foreign(BURST, rng, 25)
    np.savez(tmp_path / "frames.npz", grid=y, channel=h)
    graph = Graph(BURST).add("frames-in", url=ANY_PORT, bind=True, timeout_s=DEADLINE_S)
    add(graph, "detector", "decoder", Keep).prepare()
    script = ROOT / "examples" / "send_frames.py"
    assert "argand import" not in script.read_text()
    with subprocess.Popen([sys.executable, script, tmp_path / "frames.npz", graph.source.url]):
        graph.run()
    assert [p.crc_ok for p in graph["Keep"].packets] == [True] * 4


GRID = np.ones((1, 2, 47, 105), np.complex64)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([b"{}"], "argand_frames"),
        (message({"argand_frames": 2}, grid=GRID), "version 2"),
        (message(grid=GRID)[:1], "lists 1 arrays"),
        (message(grid=GRID.astype(complex)), "not complex64"),
        (message(grid=GRID[..., 1:]), r"needs \[1, 2, 47, 105\]"),
        (message(grid=GRID[:, :1]), "1 antennas"),
        (message(grid=GRID * np.nan), "NaN"),
        (message({"sample": [1, 2]}, grid=GRID), "2 in sample"),
        (message(grids=GRID), "'grids'"),
    ],
)
def test_bad_frame_messages_are_refused_with_their_cause(parts, cause):
    with pytest.raises(ArgandError, match=cause):
        unpack_frames(parts, BURST)


@pytest.fixture(scope="module")
def messages():
    samples = simulate(BURST, 2, snr_db=20)
    items = (*synchroniser_for(BURST).run([Samples(samples)]), *detect(BURST, samples))
    return [[bytes(part) for part in parts] for item in items for parts in pack_frames(item)]


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 130) | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=5)
        | st.dictionaries(st.sampled_from(["grid", "llr", "channel", "right"]), inner)
    ),
    max_leaves=6,
)


@given(st.data(), st.sampled_from(["arrays", "sample", "number", "decoded", "live", "x"]), _JSON)
def test_odd_or_damaged_frame_messages_are_read_or_refused_cleanly(messages, data, key, value):
    head, *arrays = data.draw(st.sampled_from(messages))
    head = bytearray(json.dumps(json.loads(head) | {key: value}).encode())
    for place in data.draw(st.lists(st.integers(0, 99), max_size=2)):
        head[place] = data.draw(st.integers(0, 255))
    with suppress(ArgandError):
        item = unpack_frames([head, *data.draw(st.permutations(arrays))], BURST)
        assert len(item.grid if isinstance(item, Frames) else item.llr) == len(item.sample) == 2


START = 'waveform = "burst-2x2"\n[blocks.air]\ntype = "samples-in"\nurl = "ipc://nobody"\n'
LOG = '[blocks.out]\ntype = "sigmf"\npath = "out.sigmf-meta"\n'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version = 2", "version is 2"),
        ('wavefrom = "x"', "did you mean waveform?"),
        ("threads = 0\n" + START + LOG, "threads must be"),
        ("", "no blocks"),
        (START.replace('"burst-2x2"', "false") + LOG, "waveform: expected quoted text"),
        (START + LOG.replace('"out', '"~out/x'), "~out does not exist"),
        (START, "at least one more"),
        (START + "antenas = 2\n" + LOG, "block air: unknown key 'antenas'; did you mean antennas?"),
        (START + 'antennas = "2"\n' + LOG, "antennas: expected a whole number, got quoted text"),
        (START + 'socket = "pub"\n' + LOG, "block air: the socket must be one of sub"),
        (START + '[blocks.s]\ntype = "synchronizer"', "did you mean synchroniser?"),
        (START + '[blocks.s]\ninput = "air"', "block s: the key type is missing"),
        (START + LOG + 'input = "ari"', "did you mean air?"),
        (START + LOG + 'input = "out"', "not a block before it"),
        (
            START + '[blocks.d]\ntype = "decoder"\ninput = "air"',
            "takes symbols, but air gives samples",
        ),
        (
            START + '[blocks.s]\ntype = "synchroniser"\n[blocks.d]\ntype = "detector"',
            "takes estimates",
        ),
        (START + LOG + '[blocks.s]\ntype = "synchroniser"', "nothing reads its frames"),
        (START + LOG + '[blocks.b]\ntype = "pdus-in"\nurl = "ipc://x"', "a graph has one"),
        (START + LOG + LOG.replace("blocks.out", "blocks.again"), "two outputs"),
        (START + '[blocks.o]\ntype = "sigmf"', "the key path is missing"),
        (
            '[blocks.p]\ntype = "file"\npath = "g.toml"\n[blocks.t]\ntype = "transmitter"\n' + LOG,
            "needs a waveform",
        ),
    ],
)
def test_wiring_mistakes_are_named_before_anything_starts(tmp_path, text, cause):
    (tmp_path / "g.toml").write_text(text)
    with pytest.raises(ArgandError) as caught:
        load_graph(tmp_path / "g.toml").build()
    assert cause in str(caught.value)
    assert [path.name for path in tmp_path.iterdir()] == ["g.toml"]


def test_a_third_party_block_is_found_through_its_entry_point(tmp_path, monkeypatch):
    (info := tmp_path / "gain-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: gain\nVersion: 1.0")
    (info / "entry_points.txt").write_text("[argand.blocks]\ngain = own_block:Gain")
    text = (ROOT / "flowgraphs" / "link.toml").read_text()
    gain = '[blocks.gain]\ntype = "gain"\ngain_db = {}\n[blocks.air]'
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT / 'examples'}")
    (tmp_path / "g.toml").write_text(text.replace("[blocks.air]", gain.format(-5)))
    assert "SNR 20." in argand("run", tmp_path / "g.toml").stderr
    (tmp_path / "g.toml").write_text(text.replace("[blocks.air]", gain.format('"loud"')))
    assert_refused(
        argand("run", tmp_path / "g.toml", check=False), "gain_db: expected a real number"
    )


@pytest.mark.parametrize("redraw_samples", [None, 5000])
def test_flushing_the_channel_gives_its_samples_sooner_and_changes_none(redraw_samples):
    sent = Samples(simulate(BURST, 11))
    whole, flushed = (
        Channel(
            BURST,
            ChannelModel(doppler_hz=300),
            antennas=2,
            snr_db=20,
            redraw_samples=redraw_samples,
        )
        for _ in range(2)
    )
    runs = [
        output for run in cut([sent], 9000) for output in (*flushed.process(run), *flushed.flush())
    ]
    assert runs[-1].end_sample == len(sent.values) - 24
    np.testing.assert_allclose(
        joined([*runs, *flushed.finish()]), joined(whole.run([sent])), atol=1e-5
    )
