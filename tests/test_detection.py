"""Detectors against theory and Sionna, and kernels against their PyTorch twins."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from sionna.phy.mimo import LinearDetector as SionnaDetector

from argand.io.weights import load_weights
from argand.kernels import compiled
from argand.phy.detection import LearnedEpDetector, LinearDetector
from argand.phy.soft_bits import soft_symbols
from argand.waveform import Constellation
from argand_sim.channels import ChannelModel, receive_grid

DETECTORS = {"lmmse": LinearDetector, "neural": lambda: load_weights().detector}


def problem(rng, antennas, bits, snr_db, count, model="rayleigh"):
    """Arguments for a detector, and the symbols sent; `bits` has an entry for each stream."""
    own = [Constellation(b) for b in bits]
    x = torch.stack(
        [torch.from_numpy(c.points)[torch.randint(2**c.bits, (count,), generator=rng)] for c in own]
    )[None]
    paths = ChannelModel(name=model).draw(count, antennas, len(bits), rng)
    h = paths.gains(torch.zeros(1)).sum(-1).permute(3, 1, 2, 0).contiguous()
    noise_var = torch.full((1, count), 10 ** (-snr_db / 10))
    return (receive_grid(h, x, noise_var, rng), h, noise_var, own), x


def error_rate(detector, arguments, x):
    return np.mean(arguments[3][0].nearest(detector(*arguments).symbols.numpy()) != x.numpy())


def qam_error_rate(bits, snr):
    per_axis = 2 * (1 - 2 ** (-bits / 2)) * stats.norm.sf(np.sqrt(3 * snr / (2**bits - 1)))
    return 1 - (1 - per_axis) ** 2


@pytest.mark.parametrize(("bits", "snr_db"), [(2, 6), (4, 13), (6, 19), (8, 25)])
def test_error_rate_in_awgn_matches_theory(bits, snr_db, rng):
    measured = error_rate(
        compiled(LinearDetector()), *problem(rng, 1, [bits], snr_db, 200_000, "awgn")
    )
    assert measured == pytest.approx(qam_error_rate(bits, 10 ** (snr_db / 10)), rel=0.03)


@pytest.mark.parametrize(
    ("antennas", "streams", "bits", "snr_db"), [(2, 2, 2, 12), (4, 2, 4, 10), (4, 4, 6, 28)]
)
def test_zero_forcing_over_rayleigh_fading_matches_theory(antennas, streams, bits, snr_db, rng):
    gain, snr = stats.gamma(antennas - streams + 1), 10 ** (snr_db / 10)
    expected = integrate.quad(
        lambda g: gain.pdf(g) * qam_error_rate(bits, g * snr), 0, 30, points=[0.1, 1]
    )[0]
    arguments, x = problem(rng, antennas, [bits] * streams, snr_db, 40_000)
    assert error_rate(LinearDetector(zero_forcing=True), arguments, x) == pytest.approx(
        expected, rel=0.05
    )


@pytest.mark.parametrize("bits", [2, 4, 6, 8])
def test_lmmse_soft_bits_equal_sionnas_but_for_the_sign(bits, rng):
    (y, h, noise_var, own), _ = problem(rng, 4, [bits] * 3, 3 * bits, 100)
    covariance = noise_var[0, :, None, None] * torch.eye(4, dtype=torch.cfloat)
    peer = SionnaDetector("lmmse", "bit", "maxlog", "qam", bits)(
        y[0].T, h[0].permute(2, 0, 1), covariance
    )
    ours = compiled(LinearDetector())(y, h, noise_var, own).llr[0].permute(2, 0, 1)
    torch.testing.assert_close(ours, -peer, rtol=2e-3, atol=2e-2)


@pytest.mark.parametrize("name", DETECTORS)
@pytest.mark.parametrize(
    ("antennas", "bits"), [(1, [8]), (2, [4, 4]), (5, [2, 8, 6]), (16, [2] * 8)]
)
def test_kernels_match_their_twins(name, antennas, bits, rng):
    detector = DETECTORS[name]()
    kernel, reference = compiled(detector), DETECTORS[name]()
    for weight in reference.parameters():
        weight.data = weight.data.to(torch.promote_types(weight.dtype, torch.double))
    for count in (1, 15, 16, 17, 250):  # around the vector width
        (y, h, noise_var, own), _ = problem(rng, antennas, bits, 14, count)
        h[..., count // 2] = 0  # a dead subcarrier
        y, h, noise_var = (
            torch.cat([y, 2 * y]),
            torch.cat([h, h.conj()]),
            torch.cat([noise_var, 3 * noise_var]),
        )
        expected = reference(y.cdouble(), h.cdouble(), noise_var.double(), own)
        # Rounding errs by up to 1e-3 after four rounds; a wrong term errs by about 1.
        torch.testing.assert_close(
            kernel(y, h, noise_var, own), expected, rtol=1e-2, atol=1e-2, check_dtype=False
        )


@pytest.mark.parametrize("name", DETECTORS)
def test_kernels_stay_finite_on_singular_channels_without_noise(name, rng):
    (y, h, noise_var, own), _ = problem(rng, 2, [4, 4], 60, 2000)
    h[:, :, 1] = h[:, :, 0]
    assert all(part.isfinite().all() for part in compiled(DETECTORS[name]())(y, h, noise_var, own))


def test_kernels_refuse_shapes_that_they_would_overrun(rng):
    (y, h, noise_var, own), _ = problem(rng, 2, [4, 4], 10, 32)
    with pytest.raises(ValueError, match="do not fit"):
        compiled(LinearDetector())(y[..., :16], h, noise_var, own)


@pytest.mark.parametrize("name", DETECTORS)
def test_symbols_are_unbiased_and_their_variance_is_honest(name, rng):
    arguments, x = problem(rng, 4, [4] * 4, 12, 20_000)
    symbols, error_var, _ = compiled(DETECTORS[name]())(*arguments)
    assert (symbols * x.conj()).real.mean() == pytest.approx(1, abs=0.02)
    assert ((symbols - x).abs() ** 2 / error_var).mean() == pytest.approx(1, abs=0.15)


def test_the_detectors_networks_and_their_complex_layers_matter(rng):
    arguments, x = problem(rng, 4, [4] * 4, 16, 30_000)
    trained, without_mix = load_weights().detector, load_weights().detector
    for network in without_mix.networks:
        network.mix.weight.zero_()
    best, *others = (
        error_rate(compiled(detector), arguments, x)
        for detector in (trained, without_mix, LearnedEpDetector(), LinearDetector())
    )
    assert best < 0.9 * min(others)


@pytest.mark.parametrize("bits", [2, 4, 6, 8])
def test_soft_symbols_are_the_moments_over_the_constellation(bits, rng):
    llr, own = 3 * torch.randn(1, 1, bits, 50, generator=rng), Constellation(bits)
    signs = 1 - 2 * (torch.arange(2**bits)[:, None] >> torch.arange(bits).flip(0) & 1)
    chance, points = (
        (signs[..., None] * llr[0]).sigmoid().prod(1),
        torch.from_numpy(own.points)[:, None],
    )
    mean = (chance * points).sum(0)
    expected = mean, (chance * (points - mean).abs() ** 2).sum(0)
    torch.testing.assert_close(tuple(part[0, 0] for part in soft_symbols(llr, [own])), expected)
