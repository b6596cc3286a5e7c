"""From raw samples to packets, with the receiver told only the waveform."""

import numpy as np
import pytest

from argand.receivers import load_receiver
from argand.stream import Samples
from argand.stream.receiving import synchroniser_for
from argand.stream.transmitting import Transmitter
from argand.waveform import BurstWaveform, GridWaveform, load_waveform
from argand_sim.channels import ChannelModel
from argand_sim.payloads import batches
from argand_sim.scoring import ErrorCounter
from argand_sim.training.layouts import random_layout
from support import (
    BURST_PRESETS,
    cut,
    detect,
    payload_of,
    qam_error_rate,
    receive,
    simulate,
    wifi_like,
)

BURST = load_waveform("burst-2x2")
PERIOD = BURST.layout.frame_samples + 256


def error_rate(waveform, samples, receiver="neural"):
    period = waveform.layout.frame_samples + 256
    counter = ErrorCounter(waveform, payload_of(waveform), period)
    list(counter.run(detect(waveform, samples, receiver)))
    assert counter.frames == round(len(samples) / period)
    return counter.symbol_error_rate


def assert_delivered(waveform, packets, numbers):
    sent = payload_of(waveform)
    assert len(packets) == len(numbers)
    for packet, n in zip(packets, numbers, strict=True):
        assert (packet.frame, packet.crc_ok, packet.payload) == (n, True, sent(n))


def test_ten_thousand_bursts_in_random_chunks_arrive_exactly_once():
    """Back to back, from the stream's very first sample to its very last."""
    waveform = BurstWaveform(streams=2, modulation="qam16", sample_rate_hz=10e6, data_symbols=4)
    sent = Transmitter(waveform, gap_samples=0).run(batches(payload_of(waveform), 10_000))
    packets = receive(waveform, cut(sent, 20_000))
    assert_delivered(waveform, packets, range(10_000))
    assert {p.sample - p.frame * waveform.layout.frame_samples for p in packets} == {0}


def test_searching_after_every_chunk_finds_the_same_frames():
    samples = Samples(simulate(BURST, 12, "tdl-a", snr_db=8, redraw=True, cfo_hz=-2e5, gap=37))
    synchroniser, found = synchroniser_for(BURST), []
    for run in cut([samples], 5000):
        found += [*synchroniser.process(run), *synchroniser.flush()]
    (whole,) = synchroniser_for(BURST).run([samples])
    assert len(whole.sample) == 12
    assert [start for frames in found for start in frames.sample] == whole.sample
    np.testing.assert_allclose(
        np.concatenate([frames.grid for frames in found]), whole.grid, atol=1e-5
    )


@pytest.mark.parametrize("name", BURST_PRESETS)
@pytest.mark.parametrize("kind", ["silence", "noise", "common noise", "dc", "tone", "other data"])
def test_no_frame_is_found_where_there_is_none(name, kind):
    waveform, rng, count = (
        load_waveform(name),
        np.random.default_rng(0),
        2_000_000 if kind == "noise" else 200_000,
    )
    layout = waveform.layout
    noise = rng.standard_normal((count, 2 * layout.streams), np.float32).view(np.complex64)
    grid = (
        noise[: 20 * layout.data.size].reshape(20, layout.streams, *layout.data.shape)
        * layout.data[-2]
    )
    samples = {
        "silence": 0 * noise,
        "noise": noise,
        "common noise": noise[:, :1].repeat(layout.streams, 1),
        "dc": noise + 14,
        "tone": noise + 14 * np.exp(0.7j * np.arange(count))[:, None],
        "other data": layout.modulate(grid).reshape(-1, layout.streams),
    }[kind]
    assert list(synchroniser_for(waveform).run([Samples(samples)])) == []


@pytest.mark.parametrize("receiver", ["neural", "ls-lmmse"])
@pytest.mark.parametrize(
    ("streams", "antennas", "modulation"),
    [(1, 1, "qam256"), (3, 5, "qam64"), (4, 4, "qam16"), (8, 16, "qpsk")],
)
def test_every_size_of_link_delivers(receiver, streams, antennas, modulation):
    waveform = BurstWaveform(
        streams=streams, modulation=modulation, sample_rate_hz=5e6, data_symbols=12
    )
    model = ChannelModel(name="rician", k_factor_db=-3, doppler_hz=20)
    samples = simulate(
        waveform, 3, model, antennas=antennas, snr_db=48, cfo_hz=1e5, delay_samples=11
    )
    assert_delivered(waveform, receive(waveform, samples, receiver), range(3))


@pytest.mark.parametrize("subcarriers", [-4.4, -2.5, -0.5, 0, 1.49, 4.4])
def test_timing_offset_and_snr_are_measured(subcarriers):
    cfo_hz = subcarriers * BURST.spacing_hz
    packets = receive(BURST, simulate(BURST, 4, snr_db=12, cfo_hz=cfo_hz, delay_samples=345))
    assert [p.sample for p in packets] == [345 + n * PERIOD for n in range(4)]
    assert [p.cfo_hz for p in packets] == pytest.approx([cfo_hz] * 4, abs=30)
    assert [p.snr_db for p in packets] == pytest.approx([12] * 4, abs=0.6)


def test_frames_and_their_headers_are_found_well_below_the_noise():
    packets = receive(BURST, simulate(BURST, 30, snr_db=-3, cfo_hz=2e5, delay_samples=500))
    assert [(p.frame, p.crc_ok) for p in packets] == [(n, False) for n in range(30)]


@pytest.mark.parametrize("scale", [1e-5, 3e4])
def test_scale_phase_and_antenna_order_do_not_matter(scale):
    samples = simulate(BURST, 3, "tdl-a", antennas=3, snr_db=18)
    (plain,), (changed,) = (
        detect(BURST, samples),
        detect(BURST, samples[:, ::-1] * scale * np.exp([1j, 2j, 3j])),
    )
    assert np.mean(abs(changed.values - plain.values) ** 2) < 1e-3 * plain.error_var.mean()


def test_a_dead_antenna_is_ignored():
    samples = np.pad(simulate(BURST, 3, snr_db=25), [(0, 0), (1, 0)])
    assert_delivered(BURST, receive(BURST, samples), range(3))


def test_a_gap_or_nan_costs_only_the_frame_that_it_touches():
    samples = simulate(BURST, 6, snr_db=25)
    samples[4 * PERIOD + 1000 : 4 * PERIOD + 3000] = np.nan
    runs = [Samples(samples[: PERIOD + 900]), Samples(samples[PERIOD + 950 :], PERIOD + 950)]
    packets = [p for p in receive(BURST, runs) if p.crc_ok]
    assert_delivered(BURST, packets, [0, 2, 3, 5])
    assert packets[1].sample == 2 * PERIOD


@pytest.mark.parametrize(("modulation", "snr_db"), [("qpsk", 7), ("qam64", 20)])
def test_the_blind_receiver_is_within_a_fifth_of_a_decibel_of_theory_in_awgn(modulation, snr_db):
    layout = load_waveform("burst-1x1").layout
    waveform = GridWaveform(layout=layout, modulation=modulation, sample_rate_hz=2e6)
    measured = error_rate(
        waveform, simulate(waveform, 50, snr_db=snr_db, cfo_hz=3e4, delay_samples=9.4)
    )
    best, worst = (
        qam_error_rate(waveform.constellation.bits, 10 ** (db / 10))
        for db in (snr_db + 0.05, snr_db - 0.2)
    )
    assert best < measured < worst


@pytest.mark.parametrize(
    ("name", "profile", "snr_db"),
    [("burst-1x1", "tdl-b", 18), ("burst-2x2", "tdl-a", 16), ("burst-4x4", "tdl-c", 14)],
)
def test_neural_beats_ls_lmmse_with_one_and_a_half_decibels_less(name, profile, snr_db):
    waveform = load_waveform(name)
    model = ChannelModel(name=profile, delay_spread_s=150e-9, doppler_hz=60)
    # Uncoded, so that no decoder helps.
    rate_hz = waveform.sample_rate_hz
    waveform = GridWaveform(layout=waveform.layout, modulation="qam16", sample_rate_hz=rate_hz)
    neural, classical = (
        error_rate(
            waveform,
            simulate(waveform, 30, model, snr_db=db, redraw=True, cfo_hz=4e4, seed=5),
            receiver,
        )
        for receiver, db in (("neural", snr_db), ("ls-lmmse", snr_db + 1.5))
    )
    assert 0 < neural < classical


@pytest.mark.parametrize("seed", range(12))
def test_anybodys_grid_is_found_and_decoded(seed):
    layout = random_layout(np.random.default_rng(2000 + seed))
    waveform = GridWaveform(layout=layout, modulation="qam16", sample_rate_hz=5e6)
    model = ChannelModel(name="tdl-a", delay_spread_s=40e-9, doppler_hz=2)
    offset = {"cfo_hz": -2.2 * waveform.spacing_hz, "delay_samples": 77.5}
    samples = simulate(waveform, 4, model, antennas=layout.streams + 2, snr_db=30, **offset)
    assert [p.payload for p in receive(waveform, samples)] == [
        payload_of(waveform)(n) for n in range(4)
    ]


def through_air(x, snr_db=25):
    """[time, 2] -> [time, 4], by a fixed channel."""
    rng = np.random.default_rng(3)
    noise = rng.standard_normal((len(x), 8)).view(complex) * 0.16 * 10 ** (-snr_db / 20)
    return x @ rng.standard_normal((2, 8)).view(complex) / 2**0.5 + noise


def transmitted(waveform, frames):
    return np.concatenate(
        [run.values for run in Transmitter(waveform).run(batches(payload_of(waveform), frames))]
    )


@pytest.mark.parametrize("receiver", ["neural", "ls-lmmse"])
def test_two_transmitters_with_their_own_oscillators_are_tracked(receiver):
    waveform = wifi_like()
    x = transmitted(waveform, 6)
    steps = 0.003 * np.random.default_rng(1).standard_normal(x.shape) + [3e-4, -3e-4]
    assert error_rate(waveform, through_air(x * np.exp(1j * steps.cumsum(0))), receiver) < 1e-3


def test_glitches_are_cancelled():
    waveform = wifi_like()
    y = through_air(transmitted(waveform, 6)).reshape(6, -1, 4)
    y[:, 440:2700:240] += 1.5 * np.exp(2j * np.pi * np.random.default_rng(0).random((6, 10, 4)))
    y = y.reshape(-1, 4)
    assert error_rate(waveform, y) < 0.1 * error_rate(waveform, y, "ls-lmmse")


def test_uncoded_frames_go_round_again_only_when_their_pilots_misled():
    waveform = wifi_like()
    x = transmitted(waveform, 6).reshape(6, -1, 2)
    (clean,) = detect(waveform, through_air(x.reshape(-1, 2), 22))
    assert clean.rounds == [1] * 6
    x[:, 320:] /= np.maximum(1, abs(x[:, 320:]) / 0.25)  # an amplifier that clips only the data
    y, once = through_air(x.reshape(-1, 2), 22), load_receiver("neural", waveform, rounds=1)
    assert error_rate(waveform, y) < 0.5 * error_rate(waveform, y, once)


def test_a_strong_interferer_from_one_direction_is_nulled():
    samples = simulate(BURST, 3, "rayleigh", antennas=4, snr_db=30)
    jammer = 0.1 * np.random.default_rng(0).standard_normal((len(samples), 2)).view(complex)
    assert_delivered(BURST, receive(BURST, samples + jammer * [1, -1j, 1j, 1]), range(3))
