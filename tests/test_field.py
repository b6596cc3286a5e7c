import math
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from argand.errors import ArgandError
from argand.field import (
    Field,
    GaussianKernel,
    LearnedPhaseKernel,
    Memory,
    SpectralKernel,
    ascend,
    boltzmann,
    context_phase,
    fit_power,
    fit_ridge,
    learn_phase,
    node_pair,
    time_phase,
)
from argand.phy.estimation.basis import Tiling
from argand.phy.estimation.regression import PilotRegression
from argand.waveform import FrameLayout
from support import DEADLINE_S, ROOT


@pytest.fixture(autouse=True)
def doubles():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.double)
    yield
    torch.set_default_dtype(torch.float)


KERNELS = {
    "plain": lambda: GaussianKernel(0.8),
    "directional": lambda: GaussianKernel([0.8, 2], [1.5, -0.4]),
    "spectral": lambda: SpectralKernel(torch.randn(5, 2), torch.rand(5)),
    "learned": lambda: LearnedPhaseKernel(GaussianKernel(1, 0.3), 2),
}
every_kernel = pytest.mark.parametrize("name", KERNELS)


def line(*values):
    return torch.tensor(values).double()[:, None]


def random_field(kernel, *batch):
    return Field(kernel, torch.randn(*batch, 6, 2), torch.randn(*batch, 6, dtype=torch.cdouble))


@pytest.mark.parametrize(("phase", "expected"), [(0, 4), (math.pi, 0), (math.pi / 2, 2)])
def test_two_particles_interfere_as_derived(phase, expected):
    field = Field(GaussianKernel(), line(-1, 1), torch.exp(1j * torch.tensor([0, phase])))
    assert field.value(line(0)).item() == pytest.approx(expected / math.e, abs=1e-12)


@every_kernel
@pytest.mark.parametrize("phase", [None, 0.7, torch.tensor([0.1, 2, -1])])
def test_the_gradient_matches_autograd(name, phase):
    field, z = random_field(KERNELS[name](), 3), torch.randn(3, 7, 2, requires_grad=True)
    (expected,) = torch.autograd.grad(field.value(z, phase).sum(), z)
    torch.testing.assert_close(field.gradient(z.detach(), phase), expected)


@every_kernel
def test_kernels_are_hermitian_and_positive_semidefinite(name):
    gram = KERNELS[name]()(z := torch.randn(4, 30, 2), z)
    torch.testing.assert_close(gram, gram.mH)
    assert torch.linalg.eigvalsh(gram).min() > -1e-10


def test_the_directional_kernel_depends_only_on_the_difference():
    kernel, a, b = KERNELS["directional"](), torch.randn(5, 2), torch.randn(4, 2)
    torch.testing.assert_close(kernel(a + 3.3, b + 3.3), kernel(a, b))
    assert kernel(torch.tensor([[1.0, 0]]), torch.zeros(1, 2)).angle().item() == pytest.approx(1.5)


@every_kernel
def test_ridge_regression_matches_a_direct_solve(name):
    kernel, z, y = KERNELS[name](), torch.randn(3, 20, 2), torch.randn(3, 20, dtype=torch.cdouble)
    direct = np.linalg.solve(kernel(z, z).detach().numpy() + 0.1 * np.eye(20), y.numpy()[..., None])
    np.testing.assert_allclose(
        fit_ridge(kernel, z, y, 0.1).weights.detach(), direct[..., 0], atol=1e-9
    )


def test_the_channel_estimator_is_ridge_regression_with_a_spectral_kernel():
    known, data = np.zeros((1, 2, 64), complex), np.zeros((2, 64), bool)
    known[0, 0, 8:56:2], data[1, 8:55] = 1, True
    layout = FrameLayout(known=known, data=data, prefix_samples=np.array([8, 8]))
    regression = PilotRegression(layout)
    basis, y = regression.basis, torch.randn(1, 1, 2, 47, dtype=torch.cdouble)
    spectra = 30 * torch.rand(1, 1, 1, 4, basis.echoes.shape[1]) * regression.broad[0]
    coefficients, _ = regression.fit(regression.match(y), spectra)
    h = basis.response(coefficients, regression.in_time[..., :1])[0, 0, 0, 0]

    delays = torch.from_numpy(Tiling(layout).tile.delays)
    kernel = SpectralKernel(-2 * math.pi / layout.fft_size * delays[:, None], spectra[0, 0, 0, 0])
    bins = line(*range(47))
    expected = fit_ridge(kernel, bins[::2], y[0, 0, 0, ::2], ridge=1)(bins)
    torch.testing.assert_close(h.cdouble(), expected, atol=2e-3, rtol=0)


def test_phases_of_time_and_context_add_and_cancel():
    def together(phases):
        return Field(GaussianKernel(), line(*[0] * len(phases)), torch.exp(1j * phases))

    assert together(time_phase(torch.tensor([5, 5.01]), 10)).value(line(0)) == pytest.approx(
        4, abs=1e-3
    )
    assert together(time_phase(torch.tensor([5, 15]), 10)).value(line(0)) == pytest.approx(0)
    assert together(context_phase(torch.arange(5), 5)).value(line(0)) == pytest.approx(0)
    lone = together(context_phase(torch.tensor([1]), 4))
    assert lone.value(line(0), context_phase(torch.arange(4), 4))[:, 0] == pytest.approx(
        [0, 1, 0, -1]
    )


def test_nodes_forbid_a_plane_alone_and_points_among_other_particles():
    kernel, centre = KERNELS["directional"](), torch.tensor([1.0, 2])
    pair, plane = (
        node_pair(kernel, centre, torch.tensor([0.5, 0])),
        torch.cartesian_prod(torch.ones(1), torch.randn(9)),
    )
    assert pair.value(plane).max() < 1e-25 < 0.01 < pair.value(centre[None] + 0.5)
    field = random_field(kernel, 3)
    assert field.with_nodes(plane[:3]).value(plane[:3]).max() < 1e-12 < field.value(plane[:3]).min()


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_ascent_finds_the_peak_of_its_read_out_and_moves_only_free_axes(scale):
    positions = torch.tensor([[3.0, 1], [-3, 1]])
    field, start = (
        Field(GaussianKernel(), positions, scale * torch.tensor([1, 2j])),
        torch.tensor([[-0.5, 0]]),
    )
    torch.testing.assert_close(ascend(field, start), positions[1:], atol=1e-4, rtol=0)
    torch.testing.assert_close(ascend(field, start, phase=0), positions[:1], atol=1e-4, rtol=0)
    assert ascend(field, start, free=torch.tensor([True, False]))[0] == pytest.approx(
        [-3, 0], abs=1e-4
    )


def test_boltzmann_draws_in_proportion(rng):
    field, z = random_field(GaussianKernel()), torch.randn(5, 2)
    drawn = boltzmann(field, z.expand(40_000, -1, -1), 0.7, rng)
    expected = (0.7 * field(z).abs() ** 2).exp()
    torch.testing.assert_close(
        drawn.bincount(minlength=5) / 40_000, expected / expected.sum(), atol=0.01, rtol=0
    )


def test_a_fit_on_magnitude_recovers_a_field_up_to_its_global_phase_which_is_fixed():
    true, z = random_field(GaussianKernel(1.5), 8), 1.5 * torch.randn(8, 200, 2)
    start = Field(
        true.kernel, true.positions, 1j * (true.weights + 0.1 * torch.randn_like(true.weights))
    )
    fitted = fit_power(start, z, true.value(z), ridge=1e-12, steps=80)
    torch.testing.assert_close(
        fitted.weights, true.weights * true.weights.sum(-1, True).sgn().conj(), atol=1e-3, rtol=0
    )


def test_a_phase_penalty_settles_what_magnitude_leaves_open_the_short_way_round():
    z, phases = line(-9, 0, 9), torch.tensor([3.1, -3.1, 1])
    start = Field(GaussianKernel(), z, torch.exp(1j * torch.tensor([-3.0, 3, 0])))
    fitted = fit_power(start, z, torch.tensor([1, 4, 9.0]), phases=phases, phase_penalty=1)
    torch.testing.assert_close(
        fitted.weights, torch.polar(torch.tensor([1, 2, 3.0]), phases), atol=1e-3, rtol=0
    )


def test_a_learned_phase_fits_a_chirp_that_the_plain_kernel_cannot_and_does_not_collapse():
    def chirp(z):
        return torch.exp(1j * z[:, 0] ** 2)

    z, between = torch.linspace(-2.5, 2.5, 40)[:, None], torch.linspace(-2.4, 2.4, 77)[:, None]
    kernel, plain = (
        LearnedPhaseKernel(GaussianKernel(2), 1),
        fit_ridge(GaussianKernel(2), z, chirp(z), 0.01),
    )
    learned = learn_phase(kernel, z, chirp(z))
    assert (
        (learned(between) - chirp(between)).abs().mean()
        < 0.05
        < 0.3
        < (plain(between) - chirp(between)).abs().mean()
    )
    collapsed = []
    for penalty in (0, 1):
        learn_phase(
            kernel := LearnedPhaseKernel(GaussianKernel(2), 1),
            z,
            1 + 0j * z[:, 0],
            collapse_penalty=penalty,
            steps=150,
        )
        collapsed.append(kernel.phasor(z).mean().abs())
    assert collapsed[1] < 0.5 < 0.9 < collapsed[0]


@pytest.mark.parametrize("fit", ["amplitude", "power"])
def test_a_memory_is_bounded_learns_and_keeps_its_global_phase(fit):
    true, z = (
        Field(GaussianKernel(), line(-1, 1.5), torch.tensor([1, 0.8j])),
        torch.linspace(-3, 3, 50)[:, None],
    )
    memory, turns = Memory(GaussianKernel(), 1, 16, batch=[3], fit=fit), []
    for _ in range(60):
        points = 6 * torch.rand(3, 4, 1) - 3
        given = (
            (true.value(points), 0.5)
            if fit == "power"
            else (true(points).abs(), true(points).angle())
        )
        turns.append(memory.update(points, *given).weights.sum(-1).angle())
    assert memory.field.weights.shape == (3, 16)
    assert (memory.field.value(z) - true.value(z)).abs().max() < 0.05
    if fit == "power":
        torch.testing.assert_close(torch.stack(turns), torch.full((60, 3), 0.5))
    else:
        assert (memory.field(z) - true(z)).abs().max() < 0.05


def test_a_memory_forgets_and_refuses_nan_unharmed():
    memory = Memory(GaussianKernel(), 1, 4, keep=0.5)
    for value in [1] * 20 + [3] * 20:
        memory.update(line(0), torch.tensor([value]))
    with pytest.raises(ArgandError, match="NaN"):
        memory.update(line(0), torch.tensor([math.nan]))
    assert memory.field.value(line(0), 0).item() == pytest.approx(3, abs=0.01)


def example(name, folder):
    command = [sys.executable, ROOT / "examples" / f"{name}.py"]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=DEADLINE_S, cwd=folder, check=True
    )
    assert (folder / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    return [
        [*map(float, re.findall(r"-?\d+\.\d+", row))] for row in result.stdout.splitlines()[-3:]
    ]


def test_the_interference_example(tmp_path):
    assert example("interference", tmp_path) == [[1.4715] * 2, [0] * 2, [0.7358] * 2]


def test_one_complex_memory_serves_both_contexts_and_one_real_memory_does_not(tmp_path):
    ours, real, _ = example("gridworld", tmp_path)
    assert min(ours) >= 95 > 70 > np.mean(real)


def test_24_probes_come_within_1_db_of_a_sweep_of_64(tmp_path):
    ours, _, sweep = example("beam_alignment", tmp_path)
    assert ours[4] < min(1, sweep[4]) and ours[6] < 1
