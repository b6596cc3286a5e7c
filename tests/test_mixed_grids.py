"""Grids that have a modulation for each symbol."""

import numpy as np
import pytest
import torch

from argand.errors import ArgandError
from argand.graphs import Graph
from argand.receivers import load_receiver
from argand.waveform import GridWaveform, load_waveform
from support import add, packets_of, qam_error_rate, wifi_like

NAMES = ["bpsk"] * 2 + ["qpsk"] * 8 + ["qam64"] * 12 + ["qam16"] * 7 + ["bpsk"]
MIXED = GridWaveform(layout=wifi_like().layout, modulation=NAMES, sample_rate_hz=5e6)


def grids(snr_db, frames, rng):
    """Through orthogonal flat channels, and the symbols that were sent."""
    payloads = [rng.bytes(MIXED.payload_bytes) for _ in range(frames)]
    x = MIXED.layout.fill(sent := MIXED.encode(payloads))[..., MIXED.layout.band]
    y = np.einsum("rs,fstb->frtb", [[1, 1j], [1j, 1]], x) / 2**0.5
    noise = rng.standard_normal((*y.shape, 2)).view(complex)[..., 0] / 2**0.5
    return torch.from_numpy(y + 10 ** (-snr_db / 20) * noise).cfloat(), sent


def test_bits_fill_the_symbols_in_order():
    assert MIXED.payload_bytes == 2 * 48 * (3 + 2 * 8 + 6 * 12 + 4 * 7) // 8
    (symbols,) = MIXED.encode([b"\xff" * 24]).reshape(1, 30, -1)
    assert (symbols[:2] == -1).all() and (symbols[-1] == 1).all()
    np.testing.assert_allclose(symbols[2:10], (1 + 1j) / 2**0.5, rtol=1e-6)


@pytest.mark.parametrize("name", ["neural", "ls-lmmse", "kernel-kbest"])
def test_each_symbol_is_detected_under_its_own_constellation(name, device):
    y, sent = grids(20, 16, np.random.default_rng(0))
    receiver = load_receiver(name, MIXED, device, rounds=2)
    result = receiver(y.to(receiver.device))
    by_symbol = (MIXED.nearest(result.symbols.numpy()) != sent).reshape(16, 30, -1).mean((0, 2))
    most = 1.6 if name == "neural" else 4
    assert 0.9 < by_symbol[10:22].mean() / qam_error_rate(6, 100) < most
    assert by_symbol[22:].max() < 0.01 and not by_symbol[:10].any()
    used_bits = (result.llr != 0).sum(3).reshape(16, 30, -1).float().mean((0, 2)).round()
    assert used_bits.tolist() == [1] * 2 + [2] * 8 + [6] * 12 + [4] * 7 + [1]


def test_the_cpu_keeps_its_compiled_loop():
    plan = load_receiver("neural", MIXED).backend.plan(MIXED.format, 2)
    assert plan.describe()["estimation"].startswith("compiled")


@pytest.mark.parametrize("stages", [["equaliser"], ["estimator", "detector"]], ids="+".join)
def test_a_file_of_them_carries_payloads(stages, tmp_path):
    layout = MIXED.layout
    np.savez(
        tmp_path / "l.npz",
        known=layout.known,
        data=layout.data,
        prefix_samples=layout.prefix_samples,
    )
    keys = f'kind = "grid"\nsample_rate_hz = 5e6\nlayout = "l.npz"\nmodulation = {NAMES}'
    (tmp_path / "w.toml").write_text(keys)
    (tmp_path / "sent").write_bytes(sent := np.random.default_rng(0).bytes(3 * MIXED.payload_bytes))
    graph = Graph(load_waveform(tmp_path / "w.toml")).add("file", path=str(tmp_path / "sent"))
    graph.add("transmitter").add("channel", antennas=4, snr_db=40, cfo_hz=2e4)
    add(graph, "synchroniser", *stages, "decoder").add("payload-file", path=str(tmp_path / "got"))
    assert len(packets_of(graph)) == 3 and (tmp_path / "got").read_bytes() == sent


def test_a_list_of_the_wrong_length_is_refused():
    with pytest.raises(ArgandError, match="lists 2 names, but the layout has 30 symbols with data"):
        GridWaveform(layout=MIXED.layout, modulation=["bpsk", "qpsk"], sample_rate_hz=1e6)
