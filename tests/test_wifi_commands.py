"""Wi-Fi through the commands: files, captures, the simulator and data sets."""

import json
import subprocess

import numpy as np
import pytest
import torch
from scipy.signal import resample

from argand.errors import ArgandError
from argand.graphs import Graph
from argand.stream import Samples
from argand.stream.headers.receiving import HeaderSynchroniser
from argand.waveform import load_waveform
from argand_sim.cli.recipes import dataset
from argand_sim.datasets.shards import DataSet
from header_support import (
    WIFI,
    Listener,
    Propagation,
    delivered,
    on_air,
    receiver_named,
    wifi_frame,
)
from support import (
    ARGAND,
    add,
    argand,
    assert_refused,
    packets_of,
    read_packets,
    tshark,
    write_recipe,
)

CHAIN = "synchroniser", "equaliser", "decoder"
BEACON = (
    bytes.fromhex("80000000" + "ff" * 6 + "020000000001" * 2 + "00" * 10 + "64000100")
    + b"\0\5Argan"
)


def write_wifi(folder, **keys):
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    (path := folder / "wifi.toml").write_text('kind = "wifi"\n' + "".join(lines))
    return path


def test_a_file_comes_back_whole_and_every_output_is_written(tmp_path):
    (sent := tmp_path / "sent").write_bytes(np.random.default_rng(0).bytes(20_001))
    link, air = write_wifi(tmp_path, mcs=11, mpdus=3, ldpc=True), tmp_path / "air.sigmf-meta"
    argand("simulate", "-w", link, "--input", sent, "-o", air, "--delay-spread-ns", 50)
    outputs = ["--payloads", "got", "--packets", "log.jsonl", "--symbols", "soft.sigmf-meta"]
    outputs += ["--report", "report.png", "--annotate"]
    result = argand("receive", air, "-w", "wifi", *outputs, cwd=tmp_path)
    assert (tmp_path / "got").read_bytes() == sent.read_bytes()
    assert "5 frames" in result.stderr and "CRC ok 14 " in result.stderr
    log = read_packets(tmp_path / "log.jsonl")
    assert {(p["format"], p["mcs"], p["streams"], p["ldpc"]) for p in log} == {("ht", 11, 2, True)}
    assert [p["part"] for p in log[:4]] == [0, 1, 2, 0] and len(log[0]["payload"]) == 2 * 1504
    soft = np.fromfile(tmp_path / "soft.sigmf-data", np.complex64)
    assert np.mean(abs(soft) ** 2) == pytest.approx(1, abs=0.05)
    marks = json.loads((tmp_path / "air.annotated.sigmf-meta").read_text())["annotations"]
    assert [mark["core:sample_count"] for mark in marks] == [p["sample_count"] for p in log]


def test_wireshark_reads_the_capture_from_a_pipe(tmp_path):
    rng = np.random.default_rng(0)
    kinds = [
        {"format": "legacy", "mcs": 4},
        {"mcs": 9, "short_guard": True},
        {"stbc": 1, "ldpc": True},
    ]
    frames = [wifi_frame(BEACON, **keys) for keys in kinds]
    frames.append(wifi_frame(2 * BEACON, mcs=7, mpdus=2, mpdu_bytes=len(BEACON)))
    on_air([Propagation()(frame, rng) for frame in frames], rng).tofile(tmp_path / "air.sigmf-data")
    about = {"core:datatype": "cf32_le", "core:num_channels": 2, "core:sample_rate": 20e6}
    captures = [{"core:sample_start": 0, "core:frequency": 5.18e9}]
    (tmp_path / "air.sigmf-meta").write_text(json.dumps({"global": about, "captures": captures}))
    command = [*ARGAND, "receive", tmp_path / "air.sigmf-meta", "-w", "wifi", "--pcap", "-"]
    (tmp_path / "air.pcap").write_bytes(
        subprocess.run(command, capture_output=True, check=True).stdout
    )
    names = "data_rate", "channel", "11n.mcs_index", "11n.stbc_streams", "11n.fec"
    fields = "wlan.fcs.status", "wlan.ta", *(f"wlan_radio.{name}" for name in names)
    rows = tshark(tmp_path / "air.pcap", *fields, "radiotap.ampdu.reference")
    assert {(row[0], row[1], row[3]) for row in rows} == {("1", "02:00:00:00:00:01", "36")}
    assert [float(row[2]) for row in rows] == pytest.approx([24, 28.9, 6.5, 65, 65], abs=0.1)
    assert [row[4:7] for row in rows[1:4]] == [["9", "0", "0"], ["0", "1", "1"], ["7", "0", "0"]]
    assert rows[2][7] == "" != rows[3][7] == rows[4][7]


def test_a_source_at_another_rate_and_off_centre_is_resampled():
    rng = np.random.default_rng(0)
    air = on_air([Propagation()(wifi_frame(bytes([n] * 99), mcs=13), rng) for n in range(9)], rng)
    wide = resample(air, 2 * len(air)) * np.exp(2j * np.pi * 0.2 * np.arange(2 * len(air)))[:, None]
    finder = HeaderSynchroniser(WIFI, receiver_named().backend, offset_hz=8e6)
    packets = Listener().packets(finder.run([Samples(wide.astype(np.complex64), 0, 40e6)]))
    assert delivered(packets) == [bytes([n] * 99) for n in range(9)]
    assert packets[0].sample == pytest.approx(600, abs=8)


def test_a_channel_is_redrawn_only_between_frames_even_if_they_are_short():
    graph = Graph("wifi").add("payloads", message="short " * 20, frames=30).add("transmitter")
    graph.add("channel", antennas=2, redraw=True, delay_spread_ns=50)
    packets = packets_of(add(graph, *CHAIN))
    assert delivered(packets) == [b"short " * 20] * 30
    assert np.diff([p.sample for p in packets]) == pytest.approx(
        graph["transmitter"].period_samples, abs=9
    )


@pytest.mark.parametrize("kind", ["wifi", "gr-ofdm"])
def test_a_data_set_obeys_its_model_and_decodes(kind, tmp_path):
    link = (
        write_wifi(tmp_path, mcs=10, mpdu_bytes=200, short_guard=True).name
        if kind == "wifi"
        else kind
    )
    settings = "frames = 6\nantennas = 3"
    recipe = write_recipe(
        tmp_path, link, settings, 'model = "tdl-a"\ndelay_spread_ns = 30', snr_db=30
    )
    dataset(recipe, tmp_path / "set")
    y, x, h, noise_power = DataSet(tmp_path / "set").read([*range(6)])
    misfit = (y - (h * x[:, None]).sum(2)).abs().square().mean((1, 2, 3))
    torch.testing.assert_close(misfit, noise_power, rtol=0.15, atol=0)
    graph = Graph(kind).add("recording", path=str(tmp_path / "set" / "shard-00000.sigmf-meta"))
    assert [packet.crc_ok for packet in packets_of(add(graph, *CHAIN))] == [True] * 6


def test_antennas_out_of_step_are_reported_and_repeat_no_packet(caplog):
    graph = (
        Graph("wifi")
        .add("payloads", message="once", frames=20)
        .add("transmitter", gap_samples=3000)
    )
    graph.add("channel", antennas=2, model="awgn").add("radio", faults={"skew_samples": [0, 700]})
    assert delivered(packets_of(add(graph, *CHAIN))) == [b"once"] * 20
    assert "700 samples apart: the antennas are out of step" in caplog.text


def test_payloads_say_that_they_lack_a_frame_that_cannot_be_received(tmp_path):
    rng = np.random.default_rng(0)
    frames = [Propagation(antennas=1)(wifi_frame(b"abc", mcs=mcs), rng) for mcs in (0, 8, 0)]
    on_air(frames, rng).tofile(tmp_path / "air.cf32")
    graph = Graph("wifi").add("recording", path=str(tmp_path / "air.cf32"), antennas=1)
    with pytest.raises(ArgandError, match="1 in frames that cannot be received; at byte 3"):
        add(graph, *CHAIN).add("payload-file", path=str(tmp_path / "got")).run()


def test_noise_is_diagnosed(tmp_path):
    on_air([np.zeros((50_000, 1))], np.random.default_rng(0)).tofile(tmp_path / "air.cf32")
    result = argand("receive", tmp_path / "air.cf32", "--antennas", 1, "-w", "wifi")
    assert "No preamble" in result.stderr and "0 frames" in result.stderr


def test_a_source_that_is_too_slow_is_refused(tmp_path):
    np.zeros(99, np.complex64).tofile(tmp_path / "air.cf32")
    words = tmp_path / "air.cf32", "--antennas", 1, "--sample-rate-hz", 10e6, "-w", "wifi"
    assert_refused(argand("receive", *words, check=False), "this waveform needs 18125000 to")


@pytest.mark.parametrize("stage", ["estimator", "fan-out"])
def test_blocks_that_need_fixed_frames_say_so(stage):
    graph = add(Graph("wifi"), "payloads", "transmitter", "synchroniser")
    with pytest.raises(ArgandError, match="not one with headers"):
        if stage == "estimator":
            add(graph, "estimator", "detector", "decoder").build()
        graph.add(stage, url="inproc://work").build()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"mcs": 32}, "mcs"),
        ({"format": "vht"}, "format"),
        ({"format": "legacy", "ldpc": True}, 'need format = "ht"'),
        ({"mcs": 24, "stbc": 1}, "stbc"),
        ({"mpdus": 8}, "would last 14.89 ms"),
        ({"mcs": 15, "mpdus": 64}, "length in bytes"),
        ({"sample_rate_hz": 40e6}, "unknown key"),
    ],
    ids=str,
)
def test_bad_keys_are_named(keys, cause, tmp_path):
    with pytest.raises(ArgandError, match=cause):
        load_waveform(write_wifi(tmp_path, **keys))
