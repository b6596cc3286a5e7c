import json
import os
import re
import select
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest

from argand import receive
from argand.gnuradio.argand_link import addresses
from argand.models.networks import Design, Networks
from argand.models.user_code import load_classes
from argand.models.weights import save_weights
from argand.waveform import load_waveform
from header_support import Propagation, on_air, wifi_frame
from support import (
    ANY_PORT,
    DEADLINE_S,
    ROOT,
    SYSTEM_PYTHON,
    argand,
    background,
    needs_gnuradio,
    payload_of,
    read_packets,
    simulate,
)

PEER = [SYSTEM_PYTHON, Path(__file__).with_name("gnuradio_peer.py")]
pytestmark = needs_gnuradio


def test_we_decode_what_a_stock_sink_sends(tmp_path):
    waveform = load_waveform("burst-2x2")
    samples = simulate(waveform, 10, snr_db=30, cfo_hz=1e5)
    samples.tofile(tmp_path / "air.cf32")
    command = [*PEER, "send", tmp_path / "air.cf32", "2"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        try:
            source = peer.stdout.readline().strip(), "--socket", "pull", "--samples", len(samples)
            argand("receive", *source, "-w", "burst-2x2", "--packets", tmp_path / "p.jsonl")
        finally:
            peer.kill()
    assert [p["payload"] for p in read_packets(tmp_path / "p.jsonl")] == [
        payload_of(waveform)(n).hex() for n in range(10)
    ]


def test_stock_sources_read_our_symbols_tags_and_pdus(tmp_path):
    air = tmp_path / "air.sigmf-meta"
    argand(
        "simulate",
        "-w",
        "burst-2x2",
        "-o",
        air,
        "--frames",
        5,
        "--channel",
        "awgn",
        "--message",
        "hi",
    )
    with background(
        "receive", air, "-w", "burst-2x2", "--symbols", ANY_PORT, "--packets", ANY_PORT
    ) as receiver:
        urls = [receiver.stderr.readline().split()[-1] for _ in range(2)]
        peer = subprocess.run(
            [*PEER, "listen", *urls, "5"], capture_output=True, timeout=DEADLINE_S, check=True
        )
    assert json.loads(peer.stdout) == {
        "is_pdu": True,
        "texts": ["hi"] * 5,
        "frames": [0, 1, 2, 3, 4],
        "starts": [0, 4000, 8000, 12000, 16000],
        "power": pytest.approx(1, abs=0.1),
    }


def test_a_stock_sink_gives_the_same_20_mhz_packets_as_the_file(tmp_path):
    """16-bit samples on four antennas, with the waveform of the yardstick's speed case."""
    case = (ROOT / "benchmarks/yardstick/cases/speed-20mhz.toml").read_text()
    (waveform := tmp_path / "w.toml").write_text(
        case.split("[waveform]")[1].replace("waveform.user", "user")
    )
    samples = simulate(load_waveform(waveform), 40, "tdl-b", antennas=4, snr_db=16, cfo_hz=4100)
    (4000 * samples).view(np.float32).astype("<i2").tofile(tmp_path / "air.sigmf-data")
    about = {"core:datatype": "ci16_le", "core:num_channels": 4}
    (tmp_path / "air.sigmf-meta").write_text(json.dumps({"global": about}))
    argand("receive", tmp_path / "air", "-w", waveform, "--packets", tmp_path / "file.jsonl")
    command = [*PEER, "send", tmp_path / "air.sigmf-data", "4", "4"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        try:
            words = ["--socket=pull", "--antennas=4", "--datatype=ci16_le"]
            words += ["--samples", len(samples), "--packets", tmp_path / "socket.jsonl"]
            argand("receive", peer.stdout.readline().strip(), "-w", waveform, *words)
        finally:
            peer.kill()
    from_file, from_socket = (
        [(p["sample"], p["payload"], p["crc_ok"]) for p in read_packets(tmp_path / name)]
        for name in ("file.jsonl", "socket.jsonl")
    )
    assert [ok for *_, ok in from_file] == [True] * 80
    assert sum(map(tuple.__eq__, from_file, from_socket)) == len(from_socket) == 80


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The environment of a user who has installed the blocks."""
    folder = tmp_path_factory.mktemp("a user's höme")
    unset = ("XDG_", "GRC_", "PYTHON")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(unset)}
    environment |= {"HOME": str(folder), "QT_QPA_PLATFORM": "offscreen"}
    argand("gnuradio", "install", env=environment)
    return environment


def peer(home, *words, check=True, script=PEER[1]):
    environment = home | {"PYTHONPATH": f"{home['HOME']}/.grc_gnuradio/argand"}
    result = subprocess.run(
        [PEER[0], script, *map(str, words)],
        capture_output=True,
        text=True,
        timeout=DEADLINE_S,
        env=environment,
    )
    if not check:
        return result
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("through", ["stock", "ours"])
def test_bytes_pass_intact_from_our_transmitter_block_to_our_receiver_block(home, through):
    sizes = [1, 1885, *range(7, 1800, 47)]
    result, period = peer(home, "link", through, sizes), 6768 + 256
    assert result["intact"]
    assert result["bursts"] == [[n * period, period] for n in range(len(sizes))]
    assert result["symbols"] == [4000 * n for n in range(len(sizes) + 1)]
    measured = result["measured"]
    assert [(m["frame"], m["crc_ok"]) for m in measured] == [(n, True) for n in range(len(sizes))]
    assert np.median([m["cfo_hz"] for m in measured]) == pytest.approx(3e4, abs=500)


def test_our_block_receives_wifi_on_two_antennas(home, tmp_path):
    rng = np.random.default_rng(0)
    frames = [Propagation()(wifi_frame(bytes(99), mcs=mcs), rng) for mcs in range(0, 16, 3)]
    on_air(frames, rng).tofile(tmp_path / "air")
    assert peer(home, "replay", tmp_path / "air", json.dumps({"waveform": "wifi"})) == 12


@pytest.mark.parametrize("streams", [0, 2])
def test_our_block_gives_the_channel_and_soft_bits_of_a_users_network(home, streams, tmp_path):
    settings = {"code": str(ROOT / "examples" / "grid_network.py")} if streams else {}
    if settings:
        weights = tmp_path / "my weights.safetensors"
        networks = Networks(Design(network="GridCnn"), load_classes(Path(settings["code"])))
        save_weights(networks, weights, {})
        settings["receiver"] = str(weights)
    (air := simulate(load_waveform("burst-2x2"), 5, "tdl-b", snr_db=30)).tofile(tmp_path / "air")
    words = tmp_path / "air", tmp_path / "out.npz", json.dumps(settings | {"streams": streams})
    starts = [[n * length for n in range(5)] for length in (47 * 105, 32_000)]
    assert peer(home, "inside", *words) == {"starts": starts, "packets": 5}
    expected = receive(air, "burst-2x2", channel=True, llrs=True, **settings)
    with np.load(tmp_path / "out.npz") as found:
        by_link = np.moveaxis(expected.channel, 0, 2).reshape(4, -1)
        np.testing.assert_allclose(found["channel"], by_link, atol=1e-3)
        np.testing.assert_allclose(found["llrs"], expected.llrs.ravel(), rtol=0.01, atol=0.05)


def test_an_error_in_mid_run_is_shown_and_ends_the_flowgraph(home):
    assert "between 0 and 1885, got 1886" in peer(home, "link", "stock", [9, 1886])["error"]


def test_an_error_at_the_start_is_raised_with_argands_words(home):
    result = peer(home, "replay", "unread", '{"waveform": "burst-9x9"}', check=False)
    assert "did not start: argand: waveform burst-9x9 is neither" in result.stderr.splitlines()[-1]


def test_a_live_block_loses_nothing_while_its_argand_starts_for_run_after_run(home, tmp_path):
    simulate(load_waveform("burst-2x2"), 7, snr_db=30).tofile(tmp_path / "air")
    assert peer(home, "replay", tmp_path / "air", json.dumps({"live": True})) == 14


def test_a_block_connects_to_an_argand_elsewhere_for_run_after_run(home, tmp_path):
    simulate(load_waveform("burst-2x2"), 7, snr_db=30).tofile(tmp_path / "air")
    url = f"ipc://{tmp_path}/rx"
    with background("gnuradio", "serve", "receiver", url, "-w", "burst-2x2") as server:
        assert "ready" in server.stdout.readline()
        assert peer(home, "replay", tmp_path / "air", json.dumps({"address": url})) == 14
        settings = json.dumps({"address": url, "antennas": 3})
        assert (
            "3 antennas, but Argand has 2" in peer(home, "replay", "", settings, check=False).stderr
        )
    assert addresses("tcp://far:5560")["log"] == "tcp://far:5564"


def pasted(driver, folder):
    """Both flowgraphs in one. Companion renames a block whose name is taken, but not its uses."""
    first, second = (
        re.split(r"^(?:blocks|connections|metadata):\n", path.read_text(), flags=re.MULTILINE)
        for path in sorted(ROOT.glob(f"flowgraphs/{driver}_*.grc"))
    )
    blocks, connections = first[1] + second[1], first[2] + second[2]
    names = re.findall(r"^- name: (.*)", blocks, flags=re.MULTILINE)
    assert len(set(names)) == len(names)
    options = first[0].replace(f"{driver}_receive", f"{driver}_both")
    (path := folder / f"{driver}_both.grc").write_text(
        f"{options}blocks:\n{blocks}connections:\n{connections}metadata:\n{first[3]}"
    )
    return path


@pytest.fixture(scope="module")
def scripts(home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    graphs = sorted(ROOT.glob("flowgraphs/*.grc"))
    assert len(graphs) == 10
    graphs += [pasted(driver, folder) for driver in ("uhd", "soapy")]
    graphs.append(folder / "wifi_zeromq.grc")
    text = (ROOT / "flowgraphs/wifi_uhd.grc").read_text().replace("wifi_uhd", "wifi_zeromq")
    graphs[-1].write_text(text.replace("state: disabled", "state: enabled"))
    subprocess.run(["grcc", "-o", folder, *graphs], env=home, check=True, timeout=DEADLINE_S)
    return {graph.stem: folder / f"{graph.stem}.py" for graph in graphs}


def test_every_grc_file_compiles(scripts):
    for script in scripts.values():
        compile(script.read_text(), script.name, "exec")
        assert "argand_blocks." in script.read_text()
    assert "zeromq.pub_sink" in scripts["wifi_zeromq"].read_text()


@pytest.fixture(scope="module")
def radios(home, scripts):
    """What the radio flowgraphs do to stand-ins for their radios."""
    chosen = [script for name, script in scripts.items() if name.startswith(("uhd", "soapy"))]
    return peer(home, *chosen, script=Path(__file__).with_name("radio_peer.py"))


def test_a_usrps_bursts_are_timed_on_its_own_clock(radios):
    first, second = radios["uhd_transmit"]["sent"]
    assert (first["values"], second["values"]) == ([1], [2])
    assert sorted(first["tags"]) == sorted(second["tags"])
    lengths = {at: value for key, at, value in first["tags"] if key == "packet_len"}
    times_s = {at: sum(value) for key, at, value in first["tags"] if key == "tx_time"}
    assert times_s.keys() == lengths.keys() == {0, 7000, 14000, 21000}
    # 50 ms after the clock, but the second waits for the first's 0.7 ms, and 0.1 ms more.
    expected_s = [1.8e9 + 0.05, 1.8e9 + 0.0508, 1.8e9 + 7.05, 20.05]
    assert [times_s[at] for at in sorted(times_s)] == pytest.approx(expected_s, rel=0, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "way", "most_gain_db"), [("soapy_receive", "rx", 61), ("soapy_transmit", "tx", 64)]
)
def test_both_channels_of_a_limesdr_are_set_up(radios, name, way, most_gain_db):
    radio = radios[name][way]
    for setter, value in {"set_iq_balance": 1, "set_bandwidth": 10e6}.items():
        assert [call[1:] for call in radio["start"] if call[0] == setter] == [
            [0, value],
            [1, value],
        ]
    assert radio["most_gain_db"] == most_gain_db
    assert (["set_length_tag_name", "packet_len"] in radio["start"]) == (way == "tx")


@pytest.mark.parametrize(
    ("name", "calls"), [("uhd_both", [[17, 0], [17, 1]]), ("soapy_both", [[0, 17], [1, 17]])]
)
def test_in_one_flowgraph_each_radio_keeps_its_own_gain_slider(radios, name, calls):
    for way, other in (("rx", "tx"), ("tx", "rx")):
        assert radios[name][way]["slid"] == {way: [["set_gain", *c] for c in calls], other: []}


def test_the_replay_flowgraph_prints_its_packets_and_ends(home, scripts, tmp_path):
    argand("simulate", "-w", "burst-2x2", "-o", tmp_path / "air.sigmf-meta", "--frames", 5)
    command = [PEER[0], scripts["replay"]]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=DEADLINE_S, env=home, cwd=tmp_path
    )
    assert (result.returncode, result.stdout.count("(crc_ok . #t)")) == (0, 5), result.stderr


def test_the_loopback_decodes_and_leaves_no_process_even_when_killed(home, scripts):
    command, quiet = [PEER[0], scripts["loopback"]], subprocess.DEVNULL
    with subprocess.Popen(
        command, stdout=quiet, stderr=subprocess.PIPE, text=True, env=home
    ) as run:
        try:
            assert any("CRC ok" in line for line in run.stderr)
            pids = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
            children = [os.pidfd_open(int(pid)) for pid in pids]
        finally:
            run.kill()
    assert len(children) == 3
    assert all(select.select([child], [], [], DEADLINE_S)[0] for child in children)


def test_the_sounder_shows_four_different_links(home, scripts):
    levels_db = np.array(peer(home, "sound", scripts["sounder"]))
    gain_db = 20 * np.log10(load_waveform("burst-2x2").gain)
    assert 10 * np.log10(np.mean(10 ** (levels_db / 10))) == pytest.approx(gain_db, abs=3)
    assert np.median(abs(np.diff(levels_db))) < 0.5 < np.median(abs(np.diff(levels_db, axis=0)))


def test_udp_datagrams_cross_the_simulated_link_one_at_a_time(home, scripts):
    with socket.socket(type=socket.SOCK_DGRAM) as far:
        far.bind(("127.0.0.1", 0))
        with socket.socket(type=socket.SOCK_DGRAM) as free:
            free.bind(("127.0.0.1", 0))
            near = free.getsockname()
        ports = f"--in-port={near[1]}", f"--out-port={far.getsockname()[1]}"
        command = [PEER[0], scripts["udp_link"], *ports]
        with subprocess.Popen(command, env=home) as run:
            try:
                for _ in range(DEADLINE_S):  # until the flowgraph listens
                    far.sendto(b"hello?", near)
                    if select.select([far], [], [], 1)[0]:
                        break
                far.settimeout(DEADLINE_S)
                answers = (each for each in iter(lambda: far.recv(9999), b"") if each != b"hello?")
                for size in (1, 1885, 1472, 64, 700):
                    far.sendto(datagram := os.urandom(size), near)
                    assert next(answers) == datagram
            finally:
                run.kill()


def test_uninstall_removes_only_what_install_wrote(tmp_path):
    argand("gnuradio", "install", "--folder", tmp_path)
    (tmp_path / "argand" / "mine.block.yml").write_text("")
    argand("gnuradio", "uninstall", "--folder", tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["argand", "mine.block.yml"]
