"""The simulator against theory and against Sionna's copy of the 3GPP tables."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from sionna.phy.channel.tr38901 import TDL

from argand.stream import Samples
from argand.stream.receiving import synchroniser_for
from argand.waveform import load_waveform
from argand_sim.channels import MODELS, ChannelModel
from argand_sim.stream import Channel
from support import cut, joined, payload_of, simulate

NOW = torch.zeros(1, dtype=torch.double)


def flat(model, rng, antennas=1, streams=1, count=20000):
    return model.draw(count, antennas, streams, rng).response(NOW, NOW)[..., 0, 0].numpy()


@pytest.mark.parametrize("name", MODELS)
def test_links_have_unit_power(name, rng):
    h = flat(ChannelModel(name=name, correlation=0.5), rng, 2, 2, 2000)
    np.testing.assert_allclose(np.mean(abs(h) ** 2, 0), 1, atol=0.08)


@pytest.mark.parametrize(("name", "k"), [("rayleigh", 0), ("rician", 10**0.6)])
def test_envelopes_follow_their_distribution(name, k, rng):
    envelope = abs(flat(ChannelModel(name=name, k_factor_db=6), rng)).ravel()
    assert (
        stats.kstest(envelope, stats.rice((2 * k) ** 0.5, scale=(2 * k + 2) ** -0.5).cdf).statistic
        < 0.012
    )


def test_correlation_is_the_kronecker_product_asked_for(rng):
    h = flat(ChannelModel(name="rayleigh", correlation=0.7), rng, 3, 2).reshape(-1, 6)
    side = 0.7 ** abs(np.arange(3)[:, None] - np.arange(3))
    np.testing.assert_allclose(h.T @ h.conj() / len(h), np.kron(side, side[:2, :2]), atol=0.03)


@pytest.mark.parametrize("letter", "ABCDE")
def test_frequency_correlation_is_the_transform_of_sionnas_profile(letter, rng):
    reference = TDL(letter, 300e-9, 3.5e9)
    frequencies = torch.linspace(0, 3e6, 20, dtype=torch.double)
    paths = ChannelModel(name=f"tdl-{letter.lower()}", delay_spread_s=300e-9).draw(3000, 2, 1, rng)
    h = paths.response(NOW, frequencies).flatten(0, 3)
    expected = (
        torch.exp(-2j * np.pi * frequencies[:, None] * reference.delays)
        @ reference.mean_powers.cdouble()
    )
    np.testing.assert_allclose((h * h[:, :1].conj()).mean(0), expected, atol=0.04)


@pytest.mark.parametrize("name", ["tdl-a", "tdl-b", "tdl-c", "tdl-d", "tdl-e", "random"])
def test_rms_delay_spread_is_as_asked(name, rng):
    paths = ChannelModel(name=name, delay_spread_s=1e-6).draw(200, 1, 1, rng)
    share, delay = paths.amplitude.abs().square().sum((2, 3, 4)), paths.delay_s * 1e6
    spread = ((share * delay**2).sum(1) - (share * delay).sum(1) ** 2).sqrt()
    assert spread.median() == pytest.approx(1, abs=0.01)


def test_a_streams_time_correlation_is_bessels():
    waveform = load_waveform("burst-1x1")
    model = ChannelModel(name="rayleigh", doppler_hz=1000)
    channel = Channel(waveform, model, antennas=4, snr_db=np.inf)
    h = joined(channel.run([Samples(np.ones((600_000, 1), np.complex64))]))[100:-100:200]
    lags = np.arange(25)
    measured = [np.mean(h[lag:] * h[: len(h) - lag].conj()) for lag in lags]
    np.testing.assert_allclose(measured, special.j0(2 * np.pi * 1000 * lags * 200 / 2e6), atol=0.06)


def test_the_stream_and_the_grid_see_the_same_channel():
    waveform = load_waveform("burst-2x2")
    layout, model = (
        waveform.layout,
        ChannelModel(name="tdl-c", delay_spread_s=30e-9, doppler_hz=100),
    )
    sent = layout.fill(waveform.encode([payload_of(waveform)(0)]))
    channel = Channel(waveform, model, antennas=3, snr_db=np.inf, delay_samples=50, cfo_hz=1234)
    y = joined(channel.run([Samples(layout.modulate(sent)[0])]))
    y = (y * np.exp(-2j * np.pi * 1234 / 10e6 * np.arange(len(y)))[:, None])[50 - 6 :]
    grid = np.fft.fft(y[layout.body_starts[:, None] + np.arange(128)], axis=1, norm="ortho")
    grid = grid[:, layout.subcarriers] * np.exp(2j * np.pi * 6 * layout.subcarriers / 128)[:, None]
    expected = np.einsum(
        "rstb,stb->tbr", channel.paths.on_grid(layout, 10e6)[0], sent[0][..., layout.band]
    )
    # What remains is leakage between bins from the Doppler shift, and the delay filter's tails.
    assert np.mean(abs(grid - expected) ** 2) < 1e-4 * np.mean(abs(expected) ** 2)


def test_the_snr_is_per_element_stream_and_antenna():
    waveform = load_waveform("burst-2x2")
    clean, noisy = (simulate(waveform, 8, snr_db=snr) for snr in (np.inf, 13))
    (frames,) = synchroniser_for(waveform).run([Samples(clean)])
    per_stream = (
        frames.grid[..., 20:, :]
        .abs()
        .square()
        .numpy()[..., waveform.layout.data[20:, waveform.layout.band]]
        .mean()
        / 2
    )
    assert 10 * np.log10(per_stream / np.var(noisy - clean)) == pytest.approx(13, abs=0.1)


@pytest.mark.parametrize("redraw", [None, 5000])
def test_the_output_depends_on_the_seed_and_not_on_the_cuts(redraw):
    waveform = load_waveform("burst-2x2")
    x = [Samples(np.concatenate(waveform.transmit([b"a"] * 6)))]

    def run(runs, seed):
        model = ChannelModel(doppler_hz=300)
        settings = {"snr_db": 10, "delay_samples": 3.5, "cfo_hz": 1e4, "redraw_samples": redraw}
        return joined(Channel(waveform, model, antennas=2, seed=seed, **settings).run(runs))

    assert (run(x, 1) == run(cut(x, 3000), 1)).all()
    assert not np.allclose(run(x, 1), run(x, 2))
