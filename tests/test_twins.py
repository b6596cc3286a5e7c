"""The compiled estimator and synchronisers against their PyTorch twins."""

import numpy as np
import pytest
import torch
from argand.phy.decoding.transport import Collector

from argand.kernels import compiled
from argand.kernels.cpu.algebra import convolve
from argand.kernels.cpu.workspace import CompiledFirstTry
from argand.kernels.lanes import WIDTH
from argand.models.weights import load_weights
from argand.nn import power
from argand.phy.detection import LinearDetector
from argand.phy.estimation.fitting import ChannelFitter
from argand.phy.ofdm.demodulator import Demodulator
from argand.phy.sync.bursts import FrameSearch
from argand.phy.sync.slots import PilotEvidence
from argand.phy.turbo import FirstTry
from argand.waveform import BurstWaveform, GridWaveform, NrUser, load_waveform
from argand_sim.channels import ChannelModel, receive_grid
from argand_sim.datasets.responses import synchronised
from argand_sim.training.layouts import random_layout
from support import nr_waveform, payload_of, simulate, wifi_like


def grid(seed):
    layout = random_layout(np.random.default_rng(seed))
    return GridWaveform(layout=layout, modulation="qam16", sample_rate_hz=5e6)


WAVEFORMS = {
    "burst": lambda: load_waveform("burst-2x2"),
    "wifi": wifi_like,
    "cover codes": nr_waveform,
    "one block": lambda: nr_waveform(resource_blocks=1),
    "tiles": lambda: nr_waveform(resource_blocks=51, user=[NrUser(1, [0], 12), NrUser(2, [2], 12)]),
    "data beside pilots": lambda: nr_waveform(
        dmrs_type=2, cdm_groups_without_data=1, dmrs_additional_position=3
    ),
} | {f"random {seed}": lambda seed=seed: grid(seed) for seed in range(500, 508)}


def first_tries(waveform):
    fitter = ChannelFitter(waveform, load_weights().estimator_for(waveform.layout))
    twin = compiled(FirstTry(fitter, LinearDetector()))
    assert isinstance(twin, CompiledFirstTry)
    return twin, FirstTry(fitter, LinearDetector())


def received(waveform, snr_db, rng, frames=5):
    layout = waveform.layout
    spread_s = 0.04 * layout.guard_samples / waveform.sample_rate_hz
    paths = ChannelModel(delay_spread_s=spread_s, doppler_hz=20).draw(
        frames, 4, layout.streams, rng
    )
    h = synchronised(paths.on_grid(layout, waveform.sample_rate_hz), layout)
    x = layout.fill(waveform.encode([payload_of(waveform)(n) for n in range(frames)]))
    wander = torch.exp(
        0.01j * torch.randn(frames, layout.streams, layout.symbols, 1, generator=rng).cumsum(2)
    )
    x = torch.from_numpy(x[..., layout.band]) * (wander if layout.tracking.any() else 1)
    return receive_grid(h, x, 10 ** (-snr_db / 10), rng)


@pytest.mark.parametrize("name", WAVEFORMS)
def test_the_first_try_matches_its_twin(name, rng):
    waveform = WAVEFORMS[name]()
    twin, reference = first_tries(waveform)
    # The twin's error variance is interpolated, and it works in single precision throughout.
    for snr_db, scale, limit in ((0, 1e-5, 0.01), (20, 3e4, 0.01), (35, 1, 0.15)):
        y = scale * received(waveform, snr_db, rng)
        (ours, our_snr), (theirs, their_snr) = twin(y), reference(y)
        assert (power(ours.symbols - theirs.symbols) / theirs.error_var).mean() < limit
        assert (ours.error_var / theirs.error_var).log().abs().mean() < 0.03 + limit
        torch.testing.assert_close(our_snr, their_snr, atol=0.2 + limit, rtol=0)


@pytest.mark.parametrize("snr_db", [30, 35, 45])
def test_the_first_try_does_not_break_down_on_strong_flat_channels(snr_db, rng):
    waveform = WAVEFORMS["burst"]()
    layout, (twin, _) = waveform.layout, first_tries(waveform)
    symbols = waveform.encode([payload_of(waveform)(n) for n in range(8)] * 12)
    x = torch.from_numpy(layout.fill(symbols)[..., layout.band])
    h = ChannelModel(name="awgn").draw(len(x), 2, 2, rng).on_grid(layout, 1e7)
    found = twin(receive_grid(h, x, 10 ** (-snr_db / 10), rng))[0].symbols
    assert power(found - torch.from_numpy(symbols).mT).mean((1, 2)).max() < 0.6 * 10 ** (
        -snr_db / 10
    )


@pytest.mark.parametrize("name", ["burst", "cover codes"])
def test_the_first_try_survives_no_noise_no_signal_and_a_dead_antenna(name, rng):
    waveform = WAVEFORMS[name]()
    (twin, reference), y = first_tries(waveform), received(waveform, 200, rng, 3)
    y[1, 2], y[2] = 0, 0
    (ours, snr_db), (theirs, _) = twin(y), reference(y)
    assert all(part.isfinite().all() for part in (*ours, snr_db))
    assert (ours.llr[:2].sign() == theirs.llr[:2].sign()).all()
    assert not ours.llr[2, :, :2].any()
    with pytest.raises(ValueError, match="grids must be"):
        twin(y[..., :-1])


@pytest.mark.parametrize("name", WAVEFORMS)
def test_the_demodulator_matches_its_twin(name, rng):
    waveform = WAVEFORMS[name]()
    reference = Demodulator(waveform.layout)
    offset = {"cfo_hz": 1.3 * waveform.spacing_hz, "delay_samples": 9}
    samples = torch.from_numpy(simulate(waveform, 2, antennas=5, snr_db=10, **offset))
    arguments = samples, torch.tensor([9, 11]), torch.tensor([1.1, 1.6], dtype=torch.double)
    twin = compiled(Demodulator(waveform.layout))
    torch.testing.assert_close(twin(*arguments), reference(*arguments), atol=2e-3, rtol=0)
    with pytest.raises(ValueError, match="overrun"):
        twin(samples[: reference.span_samples + 10], *arguments[1:])


@pytest.mark.parametrize("name", ["burst", "wifi", "random 500", "random 501", "random 502"])
@pytest.mark.parametrize("snr_db", [0, 30])
def test_the_search_matches_its_twin(name, snr_db):
    waveform = WAVEFORMS[name]()
    offset = {"cfo_hz": -2.4 * waveform.spacing_hz, "delay_samples": 700.3}
    samples = torch.from_numpy(
        simulate(waveform, 4, "rayleigh", antennas=4, snr_db=snr_db, **offset)
    )
    twin, expected = (
        compiled(FrameSearch(waveform.layout, 4)),
        FrameSearch(waveform.layout, 4)(samples),
    )
    assert len(expected) >= 4
    assert (abs(np.subtract(twin(samples), expected)) <= [1, 2e-3, 2e-3]).all()
    # It has now seen a frame, and tries that offset first, which must not hide one with another.
    shifted = (
        samples
        * torch.exp(2j * np.pi * 3 / waveform.layout.fft_size * torch.arange(len(samples)))[:, None]
    )
    for signal, more in ((samples, 0), (shifted, 3)):
        best = max(twin(signal), key=lambda hit: hit.score)
        assert best.cfo_subcarriers == pytest.approx(more - 2.4, abs=0.1)


def test_the_pilots_evidence_matches_its_twin(rng):
    stage, grids = (
        PilotEvidence(np.arange(3, 90, 2), 4),
        torch.randn(3, 2, 5, 20, dtype=torch.cfloat, generator=rng),
    )
    grids[1], grids[2] = grids[1] + 1, 0
    torch.testing.assert_close(compiled(stage)(grids), stage(grids), rtol=1e-5, atol=0)


@pytest.mark.parametrize("streams", [1, 2, 3])
@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_the_collector_equals_its_twin(rate, streams, rng):
    link = BurstWaveform(streams=streams, modulation="qam16", sample_rate_hz=1e6, code_rate=rate)
    (user,), llr = link.coded, 5 * torch.randn(2, streams, 4, 4000, generator=rng)
    llr[0, 0, :3, 500] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert (compiled(Collector(user))(llr) == Collector(user)(llr)).all()


@pytest.mark.parametrize("rows", [1, 4, 7])
@pytest.mark.parametrize("vectors", [1, 2, 3])
def test_convolve_equals_pytorchs(rows, vectors, rng):
    weight, values = (
        torch.randn(rows, 5, 3, generator=rng),
        torch.randn(5, vectors * WIDTH + 4, generator=rng),
    )
    out = np.empty((rows, vectors * WIDTH), np.float32)
    convolve(out, weight.permute(2, 0, 1).numpy(), values.numpy(), 2)
    np.testing.assert_allclose(
        out, torch.nn.functional.conv1d(values, weight, dilation=2), atol=1e-5
    )
