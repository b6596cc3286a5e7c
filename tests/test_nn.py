import math

import pytest
import torch
from torch import nn
from torch.func import functional_call

from argand import nn as cnn

LAYERS = {
    "linear": (lambda **o: cnn.ComplexLinear(3, 4, **o), (5, 3)),
    "conv1d": (lambda **o: cnn.ComplexConv1d(3, 4, 3, dilation=2, **o), (2, 3, 7)),
    "conv2d": (lambda **o: cnn.ComplexConv2d(3, 4, (3, 1), stride=2, padding=1, **o), (2, 3, 5, 4)),
}
OTHERS = {
    "modrelu": (lambda: cnn.ModReLU(3, 0.5), (4, 3, 2)),
    "crelu": (cnn.CReLU, (4, 3)),
    "batchnorm": (lambda: cnn.ComplexBatchNorm(3), (4, 3, 2)),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape):
    return torch.randn(shape, dtype=torch.cfloat)


def with_bias(name):
    layer = LAYERS[name][0](bias=True)
    layer.bias.data = randn(4)
    return layer, randn(*LAYERS[name][1])


@pytest.mark.parametrize("name", LAYERS)
def test_layers_equal_pytorchs_own_and_their_real_block_matrices(name):
    layer, z = with_bias(name)
    native = getattr(nn.functional, name)(
        z, layer.weight, layer.bias, **getattr(layer, "options", {})
    )
    torch.testing.assert_close(layer(z), native)
    torch.testing.assert_close(layer.to_real()(z), native)


@pytest.mark.parametrize("name", LAYERS)
def test_a_complex_layer_has_half_the_weights_of_its_real_twin(name):
    layer = LAYERS[name][0]()
    assert 2 * cnn.real_parameters(layer) == cnn.real_parameters(layer.to_real())


@pytest.mark.parametrize("name", LAYERS | OTHERS)
def test_gradients_match_finite_differences(name):
    make, shape = (LAYERS | OTHERS)[name]
    layer = make(bias=True) if name in LAYERS else make()
    names = [key for key, _ in layer.named_parameters()]
    inputs = [
        tensor.detach().to(torch.promote_types(tensor.dtype, torch.double)).requires_grad_()
        for tensor in (randn(*shape), *layer.parameters())
    ]

    def run(z, *weights):
        return functional_call(layer, dict(zip(names, weights, strict=True)), z)

    assert torch.autograd.gradcheck(run, inputs)


def test_a_gradient_is_twice_the_conjugate_wirtinger_derivative():
    z = torch.tensor([3 + 4j], requires_grad=True)
    cnn.mse(z, torch.zeros(1)).backward()  # L = z z*, so dL/dz* = z
    assert z.grad.item() == 6 + 8j


def is_equivariant(layer, z):
    turn = torch.exp(torch.tensor(0.9j))
    return torch.allclose(layer(turn * z), turn * layer(z), atol=1e-5)


@pytest.mark.parametrize("name", LAYERS)
def test_layers_and_modrelu_are_phase_equivariant_but_a_bias_and_crelu_are_not(name):
    biased, z = with_bias(name)
    assert is_equivariant(nn.Sequential(LAYERS[name][0](), cnn.ModReLU(4, 0.5)), z)
    assert not is_equivariant(nn.Sequential(LAYERS[name][0](), cnn.CReLU()), z)
    assert not is_equivariant(biased, z)


def test_activations_give_their_defining_values():
    z = torch.tensor([[3 - 4j], [-0.3 + 0.4j], [0]], requires_grad=True)
    shrunk = cnn.ModReLU(1, 1.0)(z)
    torch.testing.assert_close(shrunk, torch.tensor([[2.4 - 3.2j], [0], [0]]))
    torch.testing.assert_close(cnn.CReLU()(z), torch.tensor([[3], [0.4j], [0]]))
    assert torch.autograd.grad(shrunk.real.sum(), z)[0].isfinite().all()


def test_batch_norm_whitens_in_training_and_remembers_for_inference():
    norm, z = cnn.ComplexBatchNorm(3, momentum=1.0), randn(200, 3, 5)
    z = (5 * z.real + (2 + 1j) * z.imag + 7 - 2j) * torch.tensor([[1], [10], [0.1j]])
    out = norm(z)
    for moment, expected in ((out, 0), (out**2, 0), (cnn.power(out), 1)):  # out^2 shows correlation
        assert (moment.mean((0, 2)) - expected).abs().max() < 2e-3
    torch.testing.assert_close(norm.eval()(z[:1]), out[:1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [0, 1, 30, 3e4])
@pytest.mark.parametrize("affine", [True, False])
def test_batch_norm_stays_finite_on_a_rotated_real_signal(size, affine):
    norm = cnn.ComplexBatchNorm(2, momentum=1.0, affine=affine)
    z = (size * torch.randn(64, 2).sign() * (0.6 + 0.8j)).requires_grad_()
    out = norm(z)
    assert torch.autograd.grad(out.real.square().sum(), z)[0].isfinite().all()
    assert max(out.abs().max(), norm.eval()(z).abs().max()) < 2


@pytest.mark.parametrize("fill", [cnn.complex_normal_, cnn.unitary_])
@pytest.mark.parametrize("shape", [(300, 100), (50, 100, 3)])
def test_initial_weights_keep_the_power_and_are_circular(fill, shape):
    weight = fill(torch.empty(shape, dtype=torch.cfloat), 2.0).flatten(1)
    assert cnn.power(weight).sum(1).mean().item() == pytest.approx(4, rel=0.03)
    assert (weight**2).sum(1).mean().abs() < 0.15
    if fill is cnn.unitary_:
        assert torch.linalg.cond(weight).item() == pytest.approx(1, abs=1e-4)


def test_losses_give_their_defining_values():
    estimate, target = torch.tensor([[1 + 1j], [0]]), torch.tensor([[1], [2j]])
    assert cnn.mse(estimate, target).item() == 2.5
    assert cnn.nmse(estimate, target).item() == 1
    assert cnn.gaussian_nll(estimate, torch.tensor(2.0), target).item() == pytest.approx(
        1.25 + math.log(2 * math.pi)
    )
    llr, signs = torch.tensor([0, math.log(3), 99]), torch.tensor([1, -1, 0])
    assert cnn.bit_cross_entropy(llr, signs).item() == pytest.approx(1.5)


def test_stacking_puts_the_real_parts_first_and_is_undone():
    z = randn(2, 3, 4)
    assert (cnn.stack(z)[:, :3] == z.real).all()
    assert (cnn.unstack(cnn.stack(z, -1), -1) == z).all()
