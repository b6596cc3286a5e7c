"""`Operations` as traced steps."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from argand.kernels.cuda.driver import Gpu
from argand.kernels.cuda.hardware.launching import launch
from argand.kernels.traced import hardware as steps
from argand.kernels.traced.amplifier import Amplifier, amplifier_shapes, amplifier_weights
from argand.phy.estimation.beams import scaled_step
from argand.phy.hardware import converter
from argand.phy.hardware.amplifier import SHAPES
from argand.phy.hardware.operations import Operations
from argand.phy.tables import Tables
from argand.phy.transfers import constant
from argand.waveform import Constellation

Step = Callable[..., None]


class CudaOperations(Operations):
    """FFTs, copies and small matrices are left to PyTorch."""

    def __init__(self, gpu: Gpu) -> None:
        self.launch = partial(launch, gpu)

    def amplifier(self, model: nn.Module) -> nn.Module:
        return _TracedAmplifier(self, model)

    def weigh(self, whiten: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        precision, weighted_h = h.new_empty(whiten.shape), h.new_empty(h.shape)
        gain = h.new_empty(h.shape[1:], dtype=torch.float)
        self.launch(steps.square, steps.Square(whiten, precision), precision.shape)
        self.launch(steps.weigh, steps.Weigh(precision, h, weighted_h, gain), gain.shape)
        return precision, weighted_h, gain

    def soft_symbols(
        self, llr: Tensor, coupling: Tensor, constellations: Sequence[Constellation]
    ) -> tuple[Tensor, Tensor]:
        streams, elements = coupling.shape
        bits = constant(tuple(each.bits for each in constellations), torch.int, llr.device)
        mean = coupling.new_empty(streams, elements, dtype=torch.cfloat)
        work = steps.Decide(llr, coupling, bits, mean, coupling.new_empty(2, streams, elements))
        self.launch(steps.decide, work, (streams, 1, elements))
        return mean, work.variances

    def mix(self, matrices: Tensor, values: Tensor) -> Tensor:
        rows = values.flatten(1, -2)
        return self._product(steps.mix, matrices, rows, rows.shape, torch.cfloat).view(values.shape)

    def match(self, h: Tensor, grid: Tensor) -> Tensor:
        return self._product(steps.match, h, grid, h.shape[1:], torch.cfloat)

    def spread(self, h: Tensor, x_var: Tensor) -> Tensor:
        return self._product(steps.spread, h, x_var, (len(h), *h.shape[2:]), torch.float)

    def subtract(self, y: Tensor, h: Tensor, x: Tensor) -> Tensor:
        out = y.new_empty(y.shape)
        self.launch(steps.subtract, steps.Subtract(y, h, x, out), out.shape)
        return out

    def normal_equations(self, shapes: Tensor, matched: Tensor, gain: Tensor) -> Tensor:
        paths, terms, _, bins = shapes.shape
        by_bin = shapes.new_empty(paths, terms, terms + 1, bins)
        work = steps.NormalEquations(shapes, matched, gain, by_bin)
        self.launch(steps.normal_equations, work, (paths, 1, bins), terms)
        return by_bin.sum(-1)

    def scatter(self, residual: Tensor, h: Tensor, x_var: Tensor, is_data: Tensor) -> Tensor:
        out = h.new_empty(2, len(h), len(h), h.shape[-1])
        self.launch(steps.scatter, steps.Scatter(residual, h, x_var, is_data, out), out.shape[1:])
        return out

    def whiten(self, covariances: Tensor, scatter: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        candidates, antennas, _, bins = covariances.shape
        products = scatter.new_empty(candidates, antennas, bins)
        out, cost = scatter.new_zeros(covariances.shape), counts.new_empty(candidates, bins)
        work = steps.Whiten(covariances, scatter, counts, products, out, cost)
        self.launch(steps.whiten, work, (candidates, 1, bins))
        return out, cost

    def least_squares_step(
        self, h: Tensor, residual: Tensor, x: Tensor, x_var: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        antennas, streams, symbols, bins = h.shape
        sums, energy = (
            h.new_empty(2, streams, antennas, bins),
            x_var.new_empty(streams, antennas, bins),
        )
        work = steps.LeastSquaresSums(h, residual, x, x_var, sums, energy)
        self.launch(steps.least_squares_sums, work, energy.shape)
        return sums[0] / symbols, *scaled_step(sums[1], energy[:, 0])

    def converter_shapes(self, samples: Tensor, level: Tensor, doubt: Tensor) -> Tensor:
        out = samples.new_empty(len(samples), converter.TERMS, *samples.shape[1:])
        work = steps.Converter(samples, level, doubt, out)
        self.launch(steps.converter_shapes, work, samples.shape)
        return out

    def _product(
        self, step: Step, left: Tensor, right: Tensor, shape: Sequence[int], kind: torch.dtype
    ) -> Tensor:
        out = left.new_empty(shape, dtype=kind)
        self.launch(step, steps.Product(left, right, out), shape)
        return out


class _TracedAmplifier(Tables):
    """It copies the model's weights."""

    def __init__(self, operations: CudaOperations, model: nn.Module) -> None:
        super().__init__()
        self._launch = operations.launch
        self.keep(**amplifier_weights(model)._asdict())

    def forward(self, s: Tensor, slope: Tensor, doubt: Tensor) -> Tensor:
        out = s.new_empty(len(s), SHAPES, *s.shape[1:])
        work = Amplifier(s, slope, doubt, self.kind, self.gates, self.mix, out)
        self._launch(amplifier_shapes, work, s.shape)
        return out
