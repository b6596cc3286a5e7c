"""`argand.receive` and `argand.transmit`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy import signal

import argand
from argand import ArgandError, receivers
from argand.io.sigmf.source import SigmfSource
from argand.phy.sync.bursts import FrameSearch
from argand.waveform import load_waveform
from cell_support import blocks_of, cell_of, grant
from header_support import noise
from support import argand as command
from support import joined, nr_waveform, read_packets

MIXING = np.array([[1, 0.4j], [-0.3, 0.9], [0.5, 0.5j]])


def through_air(sent, level=3e-3):
    clean = np.pad(sent, [(200, 200), (0, 0)]) @ MIXING[:, : sent.shape[1]].T
    return clean + level * noise(np.random.default_rng(0), *clean.shape)


@pytest.mark.parametrize("waveform", ["burst-1x1", "burst-2x2", "gr-ofdm"])
def test_payloads_come_back(waveform):
    payloads = [b"one", b"two" * 99, bytes(range(256))]
    sent = argand.transmit(payloads, waveform)
    assert (sent.dtype, sent.shape[1]) == (np.complex64, load_waveform(waveform).streams)
    found = argand.receive(through_air(sent), waveform)
    assert found.payloads == payloads
    assert found.symbols is found.llrs is found.channel is None


def test_a_cell_is_received_again_and_again(tmp_path):
    cell = cell_of(tmp_path, [grant(n, rb_start=n) for n in range(6)])
    air = through_air(argand.transmit(blocks_of(cell), tmp_path / "cell.toml"))
    for _ in range(2):
        assert argand.receive(air, tmp_path / "cell.toml").payloads == blocks_of(cell)


def test_the_calls_give_what_the_commands_do(tmp_path):
    (tmp_path / "in").write_bytes(data := np.random.default_rng(0).bytes(4000))
    command("transmit", tmp_path / "in", "-w", "burst-2x2", "-o", tmp_path / "sent")
    sent = argand.transmit(data, "burst-2x2")
    np.testing.assert_array_equal(sent, joined(SigmfSource([tmp_path / "sent"])))
    np.save(tmp_path / "air.npy", air := through_air(sent, 0.05))
    command("receive", tmp_path / "air.npy", "-w", "burst-2x2", "--packets", tmp_path / "p.jsonl")
    found = argand.receive(air, "burst-2x2")
    assert b"".join(found.payloads) == data
    for packet, logged in zip(found.packets, read_packets(tmp_path / "p.jsonl"), strict=True):
        fields = packet.fields() | {"payload": packet.payload.hex()}
        assert fields == pytest.approx(logged, abs=0.006)


def read_only(values):
    values = values.astype(np.complex64)
    values.flags.writeable = False
    return values


@pytest.mark.parametrize(
    "form",
    [np.asfortranarray, torch.from_numpy, np.ndarray.tolist, read_only, lambda air: air[:, 0]],
)
def test_samples_may_come_in_any_usual_form_and_are_left_as_they_were(form):
    air = through_air(argand.transmit([b"hi"], "burst-1x1")) + 0.2
    given, before = form(air), np.asarray(form(air)).copy()
    assert argand.receive(given, "burst-1x1").payloads == [b"hi"]
    np.testing.assert_array_equal(given, before)


def test_another_rate_and_centre_are_taken():
    air = signal.resample_poly(through_air(argand.transmit([b"hi"], "burst-2x2")), 2, 1)
    air *= np.exp(2j * np.pi * 0.1 * np.arange(len(air)))[:, None]
    assert argand.receive(
        air, "burst-2x2", sample_rate_hz=20e6, offset_hz=np.float64(2e6)
    ).payloads == [b"hi"]


def test_nothing_gives_empty_results_of_the_right_shapes(caplog):
    assert (
        argand.transmit([], "burst-2x2").shape == argand.transmit(b"", "burst-2x2").shape == (0, 2)
    )
    for length in (0, 3, 30_000):
        air = noise(np.random.default_rng(0), length, 3)
        found = argand.receive(air, "burst-2x2", symbols=True, llrs=True, channel=True)
        assert found.packets == [] and found.channel.shape == (0, 3, 2, 47, 105)
        assert (found.symbols.shape, found.llrs.shape) == ((0, 4000, 2), (0, 4000, 2, 4))
    assert not caplog.text
    argand.receive(air, "burst-2x2", diagnose=True)
    assert "No signal" in caplog.text


@pytest.mark.parametrize("waveform", ["burst-2x2", "wifi", nr_waveform()])
def test_a_second_call_sets_nothing_up_and_remembers_no_signal(waveform, monkeypatch):
    air = through_air(argand.transmit([b"again" * 9] * 3, waveform))
    first = argand.receive(air, waveform)
    argand.receive(air[::-1] * 1e3, waveform)
    monkeypatch.setattr(receivers, "load_weights", None)
    monkeypatch.setattr("argand.api.load_waveform", None)
    monkeypatch.setattr("argand.stream.sync.slots.SlotSearch", None)
    monkeypatch.setattr(FrameSearch, "__init__", None)
    monkeypatch.setattr("argand.phy.ofdm.demodulator.Demodulator.__init__", None)
    assert argand.receive(air, waveform).packets == first.packets
    assert len(first.payloads) == 3


def test_loading_leaves_pytorchs_random_numbers_alone():
    before = torch.get_rng_state()
    argand.receive(np.zeros((9, 2), complex), load_waveform("burst-2x2"))
    assert torch.equal(torch.get_rng_state(), before)


def test_an_edited_waveform_file_is_read_again(tmp_path):
    path = tmp_path / "w.toml"
    for streams in (1, 2):
        path.write_text(f'kind="burst"\nmodulation="qpsk"\nsample_rate_hz=1e6\nstreams={streams}')
        assert argand.transmit([b""], path).shape[1] == streams


def test_threads_may_call_at_once_and_pytorchs_own_are_put_back():
    payloads = [[bytes([n]) * 99] * 4 for n in range(6)]
    airs = [through_air(argand.transmit(each, "burst-2x2")) for each in payloads]
    torch.set_num_threads(2)
    try:
        with ThreadPoolExecutor(3) as pool:
            found = [*pool.map(lambda air: argand.receive(air, "burst-2x2").payloads, airs)]
        with ThreadPoolExecutor(1) as pool:
            assert (found, pool.submit(torch.get_num_threads).result()) == (payloads, 2)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("samples", "options", "cause"),
    [
        (np.zeros((999, 2)), {}, "complex I/Q, got float64"),
        ("air.sigmf-meta", {}, "complex I/Q, got str"),
        ([[1j], [1j, 2j]], {}, "not an array"),
        (np.zeros((2, 999), complex), {}, r"got \[2, 999\]; transpose"),
        (np.zeros((9, 2, 2), complex), {}, r"\[time, antenna\]"),
        (np.zeros(999, complex), {}, "needs 2 to 16 antennas"),
        (np.zeros((999, 2), complex), {"waveform": "burst-9"}, "neither a file nor a preset"),
        (np.zeros((999, 2), complex), {"waveform": 2}, "got int"),
        (np.zeros((999, 2), complex), {"receiver": "absent.safetensors"}, "cannot read"),
        (np.zeros((999, 2), complex), {"code": "absent.py"}, "does not exist"),
        (np.zeros((999, 2), complex), {"rounds": "many"}, "rounds"),
        (np.zeros((999, 2), complex), {"sample_rate_hz": 1e3}, "sample rate"),
        (np.zeros((999, 2), complex), {"sample_rate_hz": "1e7"}, "must be a number"),
    ],
)
def test_wrong_samples_and_options_are_named(samples, options, cause):
    with pytest.raises(ArgandError, match=cause):
        argand.receive(samples, **{"waveform": "burst-2x2"} | options)


@pytest.mark.parametrize(
    ("payloads", "cause"),
    [
        ("text", "got str; encode"),
        (["text"], "got str; encode"),
        ([7], "got int"),
        (np.arange(9), r"got int64 \[9\]"),
        ([bytes(1886)], "between 0 and 1885"),
    ],
)
def test_wrong_payloads_are_named(payloads, cause):
    with pytest.raises(ArgandError, match=cause):
        argand.transmit(payloads, "burst-2x2")


def test_help_and_transmitting_import_no_pytorch():
    code = """import sys, argand
argand.transmit(b"hi", "burst-1x1")
from argand.cli import main
sys.argv[1:] = ["--help"]
try:
    main()
finally:
    print("torch" in sys.modules)"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout.split()[-1]) == (0, "False")
