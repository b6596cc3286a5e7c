import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sionna.phy.mapping import pam, qam
from sionna.phy.nr.utils import generate_prng_seq

from argand.errors import ArgandError
from argand.phy.estimation.design import PilotDesign
from argand.receivers import decoding_backend
from argand.waveform import BurstWaveform, Constellation, FrameLayout, load_waveform
from argand.waveform.base import PEAK_LEVEL, RMS_LEVEL
from argand.waveform.constellation import MODULATIONS
from argand.waveform.sequences import gold_bits
from support import BURST_PRESETS

BACKEND = decoding_backend("cpu")


def certain_llr(waveform, symbols):
    constellation = waveform.constellation
    labels = abs(symbols[..., None] - constellation.points).argmin(-1)
    return 1.0 - 2 * (labels[..., None] >> np.arange(constellation.bits)[::-1] & 1)


@pytest.mark.parametrize("bits", MODULATIONS.values())
def test_constellations_equal_sionnas(bits):
    constellation = Constellation(bits)
    np.testing.assert_allclose(constellation.points, qam(bits) if bits > 1 else pam(1), atol=1e-6)
    noisy = np.random.default_rng(0).standard_normal(2000).view(complex)
    nearest = constellation.points[abs(noisy[:, None] - constellation.points).argmin(1)]
    assert (constellation.nearest(noisy) == nearest).all()


@pytest.mark.parametrize("seed", [0, 1, 12345, 2**31 - 1])
def test_gold_sequence_equals_sionnas(seed):
    assert (gold_bits(seed, 777) == generate_prng_seq(777, seed)).all()


def decode(waveform, llr):
    by_stream = torch.from_numpy(llr).float().movedim(1, -1).contiguous()
    decoders = [BACKEND.decoder(user, len(llr)) for user in waveform.format.coded_users]
    for decoder in decoders:
        decoder.decode(np.arange(len(llr)), by_stream, patient=np.ones(len(llr), bool))
    decoded = [decoder.decoded() for decoder in decoders]
    return [users[0] for users in waveform.decode(llr, decoded)]


@settings(max_examples=40)
@given(
    st.integers(1, 8),
    st.sampled_from(list(MODULATIONS)),
    st.sampled_from([0.1, 0.3, 0.67, 0.92, 1]),
    st.binary(max_size=20),
    st.integers(0, 2**17),
)
def test_bursts_decode_to_what_was_encoded(streams, modulation, rate, payload, number):
    symbols = 38 if modulation == "bpsk" else 19
    waveform = BurstWaveform(
        streams=streams,
        modulation=modulation,
        code_rate=rate,
        sample_rate_hz=1e6,
        data_symbols=symbols,
    )
    (result,) = decode(waveform, 8 * certain_llr(waveform, waveform.encode([payload], number)))
    assert (result.data, result.crc_ok, result.frame) == (payload, True, number % 2**16)


@pytest.mark.parametrize("modulation", ["bpsk", "qam16"])
def test_header_survives_errors_that_the_payload_does_not(modulation):
    waveform = BurstWaveform(streams=1, modulation=modulation, sample_rate_hz=2e6)
    rng = np.random.default_rng(0)
    llr = certain_llr(waveform, waveform.encode([bytes(100)] * 20))
    results = decode(waveform, llr * np.where(rng.random(llr.shape) < 0.2, -1, 1))
    assert [(r.frame, len(r.data), r.crc_ok) for r in results] == [
        (n, 100, False) for n in range(20)
    ]
    assert not any(r.crc_ok for r in decode(waveform, rng.standard_normal(llr.shape)))


@pytest.mark.parametrize("name", BURST_PRESETS)
def test_even_constant_payloads_stay_within_a_dacs_range(name):
    waveform = load_waveform(name)
    payloads = [bytes([fill]) * waveform.payload_bytes for fill in (0, 255) * 40]
    samples = np.stack(waveform.transmit(payloads))
    assert abs(samples).max() <= PEAK_LEVEL + 1e-6
    assert samples.std() == pytest.approx(RMS_LEVEL, rel=0.05)


def test_an_oversized_payload_is_refused():
    waveform = load_waveform("burst-1x1")
    with pytest.raises(ArgandError, match="length"):
        waveform.transmit([bytes(waveform.payload_bytes + 1)])


BURST = 'kind = "burst"\nstreams = 2\nmodulation = "qpsk"\nsample_rate_hz = 1000000\n'


def test_a_file_from_a_windows_editor_loads(tmp_path):
    (tmp_path / "w.toml").write_bytes(BURST.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_waveform(tmp_path / "w.toml").layout.streams == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BURST + "fft_sise = 64", "did you mean fft_size"),
        (BURST + "version = 2", "version"),
        (BURST.replace("2", "9"), "streams must be between 1 and 8"),
        (BURST.replace("2", '"two"'), "streams"),
        (BURST.replace("qpsk", "psk8"), "modulation must be one of"),
        (BURST.replace("1000000", "nan"), "sample_rate_hz"),
        (BURST.replace("streams = 2", ""), "streams is missing"),
        (BURST.replace("burst", "dvb"), "kind must be one of"),
        (BURST + "data_symbols = 1", "no room"),
        (BURST + "code_rate = 0.97", "code_rate"),
        ("kind = ", "not TOML"),
        (BURST.replace("burst", "grid").replace("streams = 2", 'layout = "x.npz"'), "x.npz"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "w.toml").write_text(text)
    with pytest.raises(ArgandError, match=cause):
        load_waveform(tmp_path / "w.toml")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"known": np.ones((1, 3, 64))}, "both known and data"),
        ({"known": np.zeros((1, 3, 64))}, "no known values"),
        ({"known": np.array([None])}, "pickle"),
        ({"prefix_samples": [16, 16]}, "needs known"),
        ({"prefix_samples": [16, 16, 0.5]}, "whole numbers"),
    ],
)
def test_a_wrong_layout_is_refused_with_its_cause(tmp_path, change, cause):
    data = np.outer([0, 1, 1], np.ones(64))
    np.savez(
        tmp_path / "l.npz",
        **{"known": 1 - data[None], "data": data, "prefix_samples": [16] * 3} | change,
    )
    (tmp_path / "w.toml").write_text(
        BURST.replace("burst", "grid").replace("streams = 2", 'layout = "l.npz"')
    )
    with pytest.raises(ArgandError, match=cause):
        load_waveform(tmp_path / "w.toml")


def two_symbol_runs(known, prefix):
    """A layout whose even symbols hold `known` [stream, symbol, bin], and the odd ones data."""
    known = np.stack([known, 0 * known], 2).reshape(len(known), -1, known.shape[2])
    return FrameLayout(
        known=known, data=~known.any(0), prefix_samples=np.full(known.shape[1], prefix)
    )


def test_the_delay_spread_allowed_for_is_bounded():
    assert two_symbol_runs(np.ones((1, 1, 8192)), prefix=2048).guard_samples == 2048
    assert two_symbol_runs(np.ones((1, 1, 8192)), prefix=8192).guard_samples == 2048


def test_pilots_whose_fit_would_take_gigabytes_are_refused():
    phases = np.random.default_rng(0).random((8, 16, 2048))
    with pytest.raises(ArgandError, match="the limit is 8,388,608"):
        PilotDesign(two_symbol_runs(np.exp(2j * np.pi * phases), prefix=1024))
