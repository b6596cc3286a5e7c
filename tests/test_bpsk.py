"""BPSK, through each detector and against theory."""

import numpy as np
import pytest
from scipy import stats

from argand.waveform import (
    BurstWaveform,
    Constellation,
    GridWaveform,
)
from support import detect, payload_of, receive, simulate

BPSK = Constellation.named("bpsk")
DETECTORS = ["zf", "lmmse", "ep", "kbest", "ml", "neural"]


def bpsk_waveform(kind, streams):
    """A coded burst, an uncoded one, or a grid on a burst's layout."""
    settings = {"modulation": "bpsk", "sample_rate_hz": 2e6}
    burst = BurstWaveform(streams=streams, code_rate=0.5 if kind == "coded" else 1, **settings)
    return GridWaveform(layout=burst.layout, **settings) if kind == "grid" else burst


def test_bpsk_sends_zero_as_plus_one_and_leaves_q_empty():
    assert BPSK.map(np.array([[0], [1]])).tolist() == [1, -1]
    assert BPSK.nearest(np.array([0.1 - 5j, -7 + 0.2j])).tolist() == [1, -1]


@pytest.mark.parametrize("kind", ["coded", "uncoded", "grid"])
@pytest.mark.parametrize("detector", DETECTORS)
def test_bpsk_decodes_with_each_detector(detector, kind):
    waveform = bpsk_waveform(kind, streams=2)
    samples = simulate(waveform, 3, "tdl-a", antennas=2, snr_db=35, cfo_hz=2e4)
    packets = receive(waveform, samples, f"neural-{detector}")
    assert [packet.payload for packet in packets] == [*map(payload_of(waveform), range(3))]
    assert {packet.crc_ok for packet in packets} == {None if kind == "grid" else True}


@pytest.mark.parametrize(("kind", "streams"), [("uncoded", 1), ("grid", 1), ("grid", 2)])
def test_bpsk_is_within_a_third_of_a_decibel_of_theory_in_awgn(kind, streams):
    waveform, frames, snr_db = bpsk_waveform(kind, streams), 60 // streams, 4
    # Orthogonal streams of unit power on each antenna: the antennas' SNRs add.
    per_antenna_db = snr_db - 10 * np.log10(streams)
    samples = simulate(waveform, frames, snr_db=per_antenna_db, cfo_hz=3e4, delay_samples=9.4)
    llr = np.concatenate([batch.llr for batch in detect(waveform, samples)])[..., 0]
    sent = waveform.encode([*map(payload_of(waveform), range(frames))]).real
    best, worst = stats.norm.sf(np.sqrt(2 * 10 ** (np.array([snr_db + 0.1, snr_db - 0.33]) / 10)))
    assert best < np.mean(llr * sent < 0) < worst
    # The LLRs of BPSK have the mean 4 SNR. Those of one axis of QPSK would have half of that.
    assert np.mean(llr * sent) == pytest.approx(4 * 10 ** (snr_db / 10), rel=0.12)
