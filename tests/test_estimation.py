import numpy as np
import pytest
import torch

from argand.models.weights import load_weights
from argand.phy.estimation.kernel_estimator import KernelEstimator
from argand.phy.estimation.least_squares import LeastSquaresEstimator
from argand.waveform import BurstWaveform, load_waveform
from argand_sim.channels import ChannelModel, receive_grid
from argand_sim.training.layouts import random_layout
from support import nr_waveform

BURST = load_waveform("burst-2x2")


def observe(layout, rng, antennas, snr_db, frames=24, **model):
    h = ChannelModel(**model).draw(frames, antennas, layout.streams, rng).on_grid(layout, 10e6)
    pilots = torch.from_numpy(layout.known[None, ..., layout.band]).cfloat()
    return receive_grid(h, pilots, 10 ** (-snr_db / 10), rng), h


def error_db(estimator, y, h):
    return 10 * (estimator(y).h - h).abs().square().mean().log10().item()


@pytest.mark.parametrize("snr_db", [0, 15, 30])
def test_the_network_and_its_imaginary_parts_matter(snr_db, rng):
    y, h = observe(BURST.layout, rng, 2, snr_db, name="tdl-b", doppler_hz=100)
    trained, real_only = load_weights().estimator, load_weights().estimator
    for weight in real_only.parameters():
        if weight.is_complex():
            weight.imag.zero_()
    best, stripped, fitted, broad = (
        error_db(KernelEstimator(BURST.layout, *arguments), y, h)
        for arguments in ([trained], [real_only], [None], [None, 0])
    )
    assert best < stripped - 0.2
    assert best < fitted < broad - 1
    assert broad < error_db(LeastSquaresEstimator(BURST.layout), y, h) - 2


# Measured over claimed error, where the pilots cannot rule out a worse channel than this one.
CAUTIOUS = {
    12: 0.27,  # four pilots to a symbol, under a cover code, could hide long echoes
    13: 0.40,  # pilots only at the start could hide movement
}


@pytest.mark.parametrize("seed", range(16))
def test_any_layout_gets_an_estimate_with_an_honest_variance(seed, rng):
    layout = random_layout(np.random.default_rng(1000 + seed))
    y, h = observe(layout, rng, 4, 20, name="tdl-c", delay_spread_s=20e-9, doppler_hz=20)
    estimate = KernelEstimator(layout, load_weights().estimator)(y)
    noise = estimate.noise_cov.diagonal(dim1=1, dim2=2).real.mean(1)
    error = (estimate.h - h).abs().square().mean()
    assert noise.mean() == pytest.approx(0.01, rel=0.15)
    assert error < 0.004
    claimed = (estimate.error_var.mean((1, 2, 3)) * noise).mean()
    assert (error / claimed).item() == pytest.approx(CAUTIOUS.get(seed, 1), rel=0.15)


@pytest.mark.parametrize("seed", range(8))
def test_least_squares_is_exact_on_a_flat_channel_and_knows_its_noise(seed, rng):
    layout = random_layout(np.random.default_rng(seed))
    estimator = LeastSquaresEstimator(layout)
    assert error_db(estimator, *observe(layout, rng, 2, 200, name="rayleigh")) < -100
    y, h = observe(layout, rng, 2, 0, name="rayleigh")
    assert error_db(estimator, y, h) == pytest.approx(
        10 * estimator(y).error_var.mean().log10().item(), abs=0.4
    )


def test_a_wide_band_has_no_seams_between_its_tiles(rng):
    layout = BurstWaveform(
        streams=2,
        modulation="qpsk",
        sample_rate_hz=10e6,
        fft_size=1024,
        prefix_samples=128,
        data_symbols=4,
    ).layout
    y, h = observe(layout, rng, 2, 30, frames=8, name="tdl-a", delay_spread_s=500e-9)
    estimator = KernelEstimator(layout, load_weights().estimator)
    assert len(estimator.regression.basis.tile_bins) > 4
    assert (estimator(y).h - h).abs().square().mean((0, 1, 2, 3))[4:-4].max() < 1e-3


def test_noise_is_seen_even_where_a_free_fit_would_explain_every_pilot(rng):
    layout = nr_waveform(resource_blocks=1).layout
    y, _ = observe(layout, rng, 4, 3, frames=200, name="rayleigh")
    noise = KernelEstimator(layout, None)(y).noise_cov.diagonal(dim1=1, dim2=2).real
    assert noise.mean().item() == pytest.approx(0.5, rel=0.3)


def test_coloured_noise_is_measured(rng):
    y, _ = observe(BURST.layout, rng, 3, 20)
    steering = torch.tensor([1, 1j, -0.5])
    y = y + steering[:, None, None] * torch.randn(
        24, 1, *y.shape[2:], dtype=torch.cfloat, generator=rng
    )
    measured = KernelEstimator(BURST.layout, None)(y).noise_cov.mean(0)
    expected = torch.outer(steering, steering.conj()) + 0.01 * torch.eye(3)
    torch.testing.assert_close(measured, expected, rtol=0.05, atol=0)
