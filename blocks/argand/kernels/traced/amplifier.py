"""The twins of `argand.phy.hardware.amplifier`. Frames are streams, and rows symbols."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from argand.kernels.lanes import Complex, Lanes, blend, dot, total
from argand.kernels.traced.site import Site
from argand.phy.hardware.amplifier import CARRIERS, GATES, SHAPES, AmplifierNetwork

_POLYNOMIAL, _NETWORK = range(2)


class AmplifierWeights(NamedTuple):
    kind: Any  # [1]; which of the two models
    gates: Any  # [gate, input], with the bias last
    mix: Any  # [shape, carrier, part, gate]


class Amplifier(NamedTuple):
    s: Any
    slope: Any
    doubt: Any
    kind: Any  # these three are `AmplifierWeights`
    gates: Any
    mix: Any
    out: Any


def amplifier_weights(model: nn.Module) -> AmplifierWeights:
    """Copies of a network's. A polynomial has none."""
    kind, gates, mix = _POLYNOMIAL, torch.zeros(1, 1), torch.zeros(1, 1, 1, 1)
    if isinstance(model, AmplifierNetwork):
        kind, gates = _NETWORK, torch.cat([model.gates.weight, model.gates.bias[:, None]], 1)
        mix = torch.view_as_real(model.mix.weight).view(SHAPES, CARRIERS, GATES, 2).mT
    copies = (each.numpy(force=True).copy() for each in (gates, mix))
    return AmplifierWeights(np.array([kind], np.int32), *copies)


def amplifier_shapes(site: Site, work: Any) -> None:
    """Those of either model."""
    place = site.frame, site.row
    for kind in site.switch(work.kind[0], (_POLYNOMIAL, _NETWORK)):
        inputs = work.s[*place, :], work.slope[*place, :], work.doubt[*place, 0]
        (_network if kind == _NETWORK else _polynomial)(site, work, *inputs)


def _network(site: Site, work: Any, s: Complex, slope: Complex, doubt: Lanes) -> None:
    magnitude = (s.power(doubt) + 1e-6).sqrt()
    inputs, opened = (magnitude, doubt, doubt * magnitude), []
    for j in range(GATES):
        terms = (work.gates[j, n] * each for n, each in enumerate(inputs))
        opening = total(terms, work.gates[j, len(inputs)])
        opened.append(opening / (1 + opening * opening).sqrt())
    carriers = [s, slope, (s * s * slope.conj()).scaled(1 / s.power(1))]
    for k in site.range(SHAPES):
        weights = [
            blend([work.mix.planar[k, c, j] for j in range(GATES)], opened) for c in range(CARRIERS)
        ]
        work.out[site.frame, k, site.row, :] = dot(weights, carriers)


def _polynomial(site: Site, work: Any, s: Complex, slope: Complex, doubt: Lanes) -> None:
    p, v = s.power(), 1 - doubt
    shapes = [
        s.scaled(0.1 * (p - 2 * v)),
        s.scaled(0.01 * (p * (p - 6 * v) + 6 * v * v)),
        s.scaled(0.001 * (p * (p * (p - 12 * v) + 36 * v * v) - 24 * v * v * v)),
        slope.scaled(0.01 * (p - v)),
        (s * s * slope.conj()).scaled(0.01),
    ]
    for k, shape in enumerate(shapes):
        work.out[site.frame, k, site.row, :] = shape
