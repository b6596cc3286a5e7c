import json
import os
import subprocess
from pathlib import Path

import pytest

from argand.waveform import load_waveform
from support import ANY_PORT, DEADLINE_S, argand, background, payload_of, read_packets, simulate

PEER = ["/usr/bin/python3", Path(__file__).with_name("gnuradio_peer.py")]


@pytest.fixture(autouse=True)
def gnuradio():
    found = (
        Path(PEER[0]).exists()
        and not subprocess.run([PEER[0], "-c", "import gnuradio.zeromq"]).returncode
    )
    if not found and not os.environ.get("CI"):
        pytest.skip("GNU Radio is not installed for the system's Python")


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
