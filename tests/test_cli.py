"""The commands, as separate processes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import sigmf

from argand.io.sigmf.source import SigmfSource
from support import (
    ANY_PORT,
    DATA,
    DEADLINE_S,
    RECIPES,
    argand,
    assert_refused,
    background,
    joined,
    read_packets,
    sending,
)

W = ("--waveform", "burst-2x2")
CAPTURES = Path(
    os.environ.get("ARGAND_CAPTURES", Path(__file__).parents[2] / "shared" / "captures")
)


@pytest.fixture(scope="module")
def air(tmp_path_factory):
    path = tmp_path_factory.mktemp("air") / "air.sigmf-meta"
    argand(
        "simulate",
        *W,
        "-o",
        path,
        "--frames",
        12,
        "--antennas",
        4,
        "--cfo-hz",
        5e4,
        "--message",
        "größe",
    )
    fast = 'kind = "burst"\nstreams = 4\nmodulation = "qpsk"\nsample_rate_hz = 20e6'
    path.with_name("FAST").write_text(fast)
    return path


def named(words, air):
    return [{"AIR": air, "FAST": air.with_name("FAST")}.get(word, word) for word in words.split()]


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "argand", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(
        name in result.stdout
        for name in ("demo", "receive", "record", "replay", "simulate", "transmit")
    )
    assert "torch" not in result.stderr


def test_the_shipped_recording_gives_its_message():
    result = argand("receive", RECIPES / "hello.sigmf-meta", *W, "--payloads", "-")
    assert result.stdout == "Hello from the complex plane.\n"


def test_an_empty_recording_leaves_an_old_log_as_it_was(tmp_path):
    (tmp_path / "air.cf32").touch()
    (log := tmp_path / "p.jsonl").write_text("kept")
    words = "--antennas=2", "--packets", log, "--force"
    argand("receive", tmp_path / "air.cf32", *W, *words, check=False)
    assert log.read_text() == "kept"


def test_the_demo_delivers_its_message_and_a_plot(tmp_path):
    lines = argand("demo", "--message", "-[bold]é", cwd=tmp_path).stdout.splitlines()
    rows = {
        line.split()[0]: line.split()[1:] for line in lines if line.startswith(("neural", "ls-"))
    }
    assert "Received: -[bold]é" in lines
    assert rows["neural"][0] == rows["ls-lmmse"][0] == "300"
    assert float(rows["neural"][1][:-1]) < float(rows["ls-lmmse"][1][:-1])
    assert (tmp_path / "argand-demo.png").read_bytes().startswith(b"\x89PNG")


def test_a_file_survives_transmit_and_receive(tmp_path):
    content = np.random.default_rng(0).bytes(20_001)
    (tmp_path / "in.bin").write_bytes(content)
    argand("transmit", "in.bin", *W, "-o", "tx.sigmf-meta", cwd=tmp_path)
    result = argand(
        "receive",
        "tx.sigmf-meta",
        *W,
        "--payloads",
        "out.bin",
        "--packets",
        "p.jsonl",
        cwd=tmp_path,
    )
    assert (tmp_path / "out.bin").read_bytes() == content
    packets = read_packets(tmp_path / "p.jsonl")
    assert packets[0].keys() >= {"payload", "crc_ok", "sample", "user", "snr_db", "cfo_hz"}
    assert "".join(packet["payload"] for packet in packets) == content.hex()
    assert "11 frames" in result.stderr and "CRC ok 11 (100.0%)" in result.stderr


def symbols_from_file_and_socket(recording, waveform, folder):
    source = SigmfSource([recording])
    argand("receive", recording, "-w", waveform, "--symbols", folder / "file.sigmf-meta")
    with sending("replay", recording, ANY_PORT) as url:
        limits = "--antennas", source.antennas, "--samples", source.samples
        argand("receive", url, *limits, "-w", waveform, "--symbols", folder / "socket.sigmf-meta")
    return [joined(SigmfSource([folder / name])) for name in ("file", "socket")]


def test_a_replay_gives_the_same_symbols_as_its_file(air, tmp_path):
    from_file, from_socket = symbols_from_file_and_socket(air, "burst-2x2", tmp_path)
    assert from_file.shape == (12 * 4000, 2)
    np.testing.assert_allclose(from_socket, from_file, atol=1e-4)


@pytest.mark.skipif(
    not CAPTURES.is_dir(), reason="set ARGAND_CAPTURES to the folder of RENEW captures"
)
@pytest.mark.parametrize(
    ("name", "most_errors"),
    [
        ("mimo_60_145_try_3", 0.055 / 4),
        ("mimo_60_145_try_5", 0.051 / 4),
        ("rx_mimo_data_08_02", 0),
        ("simo_103_180_145", 0.0009),
    ],
)
def test_real_radio_captures(name, most_errors, tmp_path):
    """The limits are least squares with zero forcing's error rates, or a share of them."""
    folder = CAPTURES / name
    from_file, from_socket = symbols_from_file_and_socket(
        folder / "air.sigmf-meta", folder / "waveform.toml", tmp_path
    )
    sent = np.load(folder / "sent.npy")
    points = np.unique(sent)
    assert np.mean(points[abs(from_file[..., None] - points).argmin(-1)] != sent) <= most_errors
    assert (from_socket == from_file).all()


def test_record_converts_and_keeps_gaps_through_a_socket(tmp_path):
    original = DATA / "sigmf" / "gap.sigmf-meta"
    with sending("replay", original, ANY_PORT, "--socket", "push") as url:
        result = argand(
            "record",
            url,
            "--socket",
            "pull",
            "--antennas",
            2,
            "--samples",
            256,
            "-o",
            tmp_path / "r.sigmf-meta",
        )
    copy, source = (list(SigmfSource([path])) for path in (tmp_path / "r", original))
    assert [(r.first_sample, r.frequency_hz) for r in copy] == [
        (r.first_sample, r.frequency_hz) for r in source
    ]
    assert (joined(copy) == joined(source)).all()
    assert "500 samples lost" in result.stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_closes_every_output_whole(tmp_path, stop):
    log, symbols = tmp_path / "p.jsonl", tmp_path / "s.sigmf-meta"
    with (
        sending("simulate", *W, "-o", ANY_PORT, "--channel", "awgn") as url,
        background("receive", url, *W, "--packets", log, "--symbols", symbols) as receiver,
    ):
        deadline = time.monotonic() + DEADLINE_S
        while not log.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        receiver.send_signal(stop)
        assert "Traceback" not in receiver.communicate(timeout=DEADLINE_S)[1]
        assert receiver.returncode == 0
    packets, recording = read_packets(log), sigmf.fromfile(symbols)
    recording.validate()
    assert [(p["frame"], p["crc_ok"]) for p in packets] == [(n, True) for n in range(len(packets))]
    assert recording.sample_count == 4000 * len(packets) > 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("receive nowhere.sigmf-meta -w burst-2x2", "nowhere.sigmf-meta does not exist"),
        ("receive AIR -w burst-3x3", "neither a file nor a preset"),
        ("receive AIR -w FAST", "sample rate is 10000000 Hz, but this waveform needs 16562500"),
        ("receive AIR -w burst-2x2 --antennas 2", "the recording has 4"),
        ("receive tcp://127.0.0.1:1 -w burst-2x2 --antennas 1", "needs 2 to 16 antennas"),
        ("receive AIR -w burst-2x2 --receiver best", "as in ls-lmmse"),
        ("receive AIR -w burst-2x2 --symbols AIR --force", "is an input"),
        ("receive AIR -w burst-2x2 --packets no/p.jsonl", "folder no does not exist"),
        ("record AIR -o kept.sigmf-meta", "--force"),
        ("replay AIR ipc://kept.sigmf-data", "kept.sigmf-data exists"),
        ("record tcp://127.0.0.1:1 -o r.sigmf-meta", "--antennas"),
        (
            "record ipc://nobody --antennas 1 -o kept.sigmf-meta --force --timeout 0.1",
            "nothing came",
        ),
        ("record tcp://nonsense --antennas 1 -o r.sigmf-meta", "cannot connect"),
        ("transmit absent.bin -w burst-1x1 -o t.sigmf-meta", "absent.bin"),
        ("simulate -w burst-1x1 -o t.sigmf-meta --channel tdl-z", "tdl-a"),
    ],
)
def test_mistakes_get_one_clear_line_and_change_nothing(air, tmp_path, words, cause):
    (tmp_path / "kept.sigmf-data").write_text("precious")
    assert_refused(argand(*named(words, air), check=False, cwd=tmp_path), cause)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [
        ("kept.sigmf-data", "precious")
    ]


@pytest.mark.parametrize(
    ("words", "cause"), [("-w burst-2x2", "--antennas 4"), ("-w FAST", "sample rate")]
)
def test_a_socket_that_does_not_fit_is_refused(air, tmp_path, words, cause):
    with sending("replay", air, ANY_PORT) as url:
        assert_refused(
            argand("receive", url, *named(words, air), "--symbols", tmp_path / "s", check=False),
            cause,
        )
    assert not list(tmp_path.iterdir())


def test_a_live_run_does_not_replace_an_earlier_log(tmp_path):
    (tmp_path / "p.jsonl").write_text("{}\n")
    words = "receive", "ipc://nobody", *W, "--packets", "p.jsonl"
    assert_refused(argand(*words, check=False, cwd=tmp_path), "--force")
