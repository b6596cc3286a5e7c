"""Detectors against theory and Sionna, and kernels against their PyTorch twins."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from sionna.phy.mimo import LinearDetector as SionnaDetector
from sionna.phy.mimo import MaximumLikelihoodDetector as SionnaSearch

from argand.errors import ArgandError
from argand.kernels import compiled
from argand.kernels.cpu.detectors import CompiledDetector
from argand.models.weights import load_weights
from argand.nn import bit_cross_entropy
from argand.phy.detection import LinearDetector, Observation
from argand.phy.detection.cancellation import CancellingDetector
from argand.phy.detection.ep import LearnedEpDetector
from argand.phy.detection.soft_bits import soft_symbols
from argand.phy.detection.tree_search import KBestDetector, MaximumLikelihoodDetector
from argand.waveform import Constellation
from argand_sim.channels import ChannelModel, receive_grid
from argand_sim.datasets.bits import bit_signs
from support import qam_error_rate

DETECTORS = {"lmmse": LinearDetector, "neural": lambda: load_weights().detector}
WITH_PRIORS = {"cancelling": CancellingDetector, "neural": DETECTORS["neural"]}


def kernel_of(detector):
    twin = compiled(detector)
    assert type(twin) is CompiledDetector
    return twin


def problem(rng, antennas, bits, snr_db, count, model="rayleigh"):
    """An observation, and the symbols sent; `bits` has an entry for each stream."""
    constellations = [Constellation(b) for b in bits]
    x = torch.stack(
        [
            torch.from_numpy(c.points)[torch.randint(2**c.bits, (count,), generator=rng)]
            for c in constellations
        ]
    )[None]
    paths = ChannelModel(name=model).draw(count, antennas, len(bits), rng)
    h = paths.gains(torch.zeros(1)).sum(-1).permute(3, 1, 2, 0).contiguous()
    noise_var = torch.full((1, count), 10 ** (-snr_db / 10))
    return Observation(receive_grid(h, x, noise_var, rng), h, noise_var, constellations), x


def error_rate(detector, seen, x):
    return np.mean(seen.constellations[0].nearest(detector(seen).symbols.numpy()) != x.numpy())


def with_prior(seen, x, rng, spread=2.0):
    signs = bit_signs(x, seen.constellations)
    noise = spread * torch.randn(signs.shape, generator=rng)
    return seen._replace(prior=signs * (spread**2 / 2 + noise))


def sionnas_llr(detector, seen):
    covariance = seen.noise_var[0, :, None, None] * torch.eye(seen.y.shape[1], dtype=torch.cfloat)
    return -detector(seen.y[0].T, seen.h[0].permute(2, 0, 1), covariance).permute(1, 2, 0)[None]


@pytest.mark.parametrize(("bits", "snr_db"), [(2, 6), (4, 13), (6, 19), (8, 25)])
def test_error_rate_in_awgn_matches_theory(bits, snr_db, rng):
    measured = error_rate(
        kernel_of(LinearDetector()), *problem(rng, 1, [bits], snr_db, 200_000, "awgn")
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
    seen, x = problem(rng, antennas, [bits] * streams, snr_db, 40_000)
    assert error_rate(LinearDetector(zero_forcing=True), seen, x) == pytest.approx(
        expected, rel=0.05
    )


@pytest.mark.parametrize("bits", [2, 4, 6, 8])
def test_lmmse_soft_bits_equal_sionnas_but_for_the_sign(bits, rng):
    seen, _ = problem(rng, 4, [bits] * 3, 3 * bits, 100)
    peer = sionnas_llr(SionnaDetector("lmmse", "bit", "maxlog", "qam", bits), seen)
    torch.testing.assert_close(kernel_of(LinearDetector())(seen).llr, peer, rtol=2e-3, atol=2e-2)


@pytest.mark.parametrize(("streams", "bits"), [(1, 8), (2, 4), (3, 2)])
def test_exact_ml_soft_bits_equal_sionnas(streams, bits, rng):
    seen, _ = problem(rng, 3, [bits] * streams, 8, 100)
    peer = sionnas_llr(SionnaSearch("bit", "app", streams, "qam", bits), seen)
    torch.testing.assert_close(MaximumLikelihoodDetector()(seen).llr, peer, rtol=1e-3, atol=1e-2)
    if streams == 1:
        ours = LearnedEpDetector()(seen).llr
        torch.testing.assert_close(ours.clamp(-25, 25), peer.clamp(-25, 25), rtol=1e-3, atol=1e-2)


def test_k_best_decides_as_ml_does_and_ml_refuses_a_hopeless_size(rng):
    seen, _ = problem(rng, 3, [2, 4, 6], 16, 1000)
    exact, pruned = (
        detector(seen).symbols for detector in (MaximumLikelihoodDetector(), KBestDetector())
    )
    assert ((exact - pruned).abs() > 1e-3).float().mean() < 0.003
    with pytest.raises(ArgandError, match="16,777,216 hypotheses"):
        MaximumLikelihoodDetector()(problem(rng, 4, [6] * 4, 16, 1)[0])


@pytest.mark.parametrize(
    ("name", "antennas", "bits", "prior"),
    [
        (name, *size, False)
        for name in DETECTORS
        for size in [(1, [8]), (2, [4, 4]), (2, [1, 4]), (5, [2, 8, 6]), (16, [2] * 8)]
    ]
    + [
        (name, *size, True)
        for name in WITH_PRIORS
        for size in [(1, [8]), (2, [1, 4]), (5, [2, 8, 6])]
    ],
)
def test_kernels_match_their_twins(name, antennas, bits, prior, rng):
    make = (DETECTORS | WITH_PRIORS)[name]
    kernel, reference = kernel_of(make()), make()
    for weight in reference.parameters():
        weight.data = weight.data.to(torch.promote_types(weight.dtype, torch.double))
    for count in (1, 15, 16, 17, 250):  # around the vector width
        seen, x = problem(rng, antennas, bits, 14, count)
        y, h, noise_var, constellations, given = with_prior(seen, x, rng) if prior else seen
        h[..., count // 2] = 0  # a dead subcarrier
        y, h = torch.cat([y, 2 * y.conj()]), torch.cat([h, 2 * h.conj()])
        noise_var = torch.cat([noise_var, 3 * noise_var])
        given = torch.cat([given, -given]).double() if prior else None
        expected = reference(
            Observation(y.cdouble(), h.cdouble(), noise_var.double(), constellations, given)
        )
        actual = kernel(Observation(y, h, noise_var, constellations, given))
        # Rounding errs by up to 1e-3 after four passes; a wrong term errs by about 1.
        torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-2, check_dtype=False)


@pytest.mark.parametrize("name", DETECTORS)
def test_kernels_stay_finite_on_singular_channels_without_noise(name, rng):
    seen, x = problem(rng, 2, [4, 4], 60, 2000)
    seen.h[:, :, 1] = seen.h[:, :, 0]
    for observation in (seen, with_prior(seen, x, rng, 4)):
        assert all(part.isfinite().all() for part in kernel_of(DETECTORS[name]())(observation))


def test_the_cancelling_kernel_stays_finite_on_singular_channels_without_noise(rng):
    seen, x = problem(rng, 2, [4, 4], 60, 2000)
    seen.h[:, :, 1] = seen.h[:, :, 0]
    for spread in (0, 4, 20):
        detection = kernel_of(CancellingDetector())(with_prior(seen, x, rng, spread))
        assert all(part.isfinite().all() for part in detection)


def test_kernels_refuse_shapes_that_they_would_overrun(rng):
    seen, _ = problem(rng, 2, [4, 4], 10, 32)
    with pytest.raises(ValueError, match="does not fit"):
        kernel_of(LinearDetector())(seen._replace(y=seen.y[..., :16]))


@pytest.mark.parametrize("name", DETECTORS)
def test_symbols_are_unbiased_and_their_variance_is_honest(name, rng):
    seen, x = problem(rng, 4, [4] * 4, 12, 20_000)
    symbols, error_var, _ = kernel_of(DETECTORS[name]())(seen)
    assert (symbols * x.conj()).real.mean() == pytest.approx(1, abs=0.02)
    assert ((symbols - x).abs() ** 2 / error_var).mean() == pytest.approx(1, abs=0.15)


def test_priors_help_and_are_not_repeated(rng):
    seen, x = problem(rng, 4, [4] * 4, 6, 20_000)
    detector, signs = kernel_of(load_weights().detector), bit_signs(x, seen.constellations)
    helped = with_prior(seen, x, rng)
    llr = detector(helped).llr
    assert bit_cross_entropy(llr, signs) < 0.85 * bit_cross_entropy(detector(seen).llr, signs)
    luck = torch.stack([(llr * signs).flatten(), (helped.prior * signs).flatten()])
    assert torch.corrcoef(luck)[0, 1].abs() < 0.05


def test_the_detectors_networks_and_their_complex_layers_matter(rng):
    seen, x = problem(rng, 4, [4] * 4, 16, 30_000)
    trained, without_mix = load_weights().detector, load_weights().detector
    for network in without_mix.networks:
        network.mix.weight.zero_()
    best, *others = (
        error_rate(kernel_of(detector), seen, x)
        for detector in (trained, without_mix, LearnedEpDetector(), LinearDetector())
    )
    assert best < 0.9 * min(others)


@pytest.mark.parametrize("bits", [2, 4, 6, 8])
def test_soft_symbols_are_the_moments_over_the_constellation(bits, rng):
    llr, constellation = 3 * torch.randn(1, 1, bits, 50, generator=rng), Constellation(bits)
    signs = 1 - 2 * (torch.arange(2**bits)[:, None] >> torch.arange(bits).flip(0) & 1)
    chance, points = (
        (signs[..., None] * llr[0]).sigmoid().prod(1),
        torch.from_numpy(constellation.points)[:, None],
    )
    mean = (chance * points).sum(0)
    expected = mean, (chance * (points - mean).abs() ** 2).sum(0)
    torch.testing.assert_close(
        tuple(part[0, 0] for part in soft_symbols(llr, [constellation])), expected
    )
