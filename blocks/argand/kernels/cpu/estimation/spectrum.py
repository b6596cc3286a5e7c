"""The twin of `SpectrumNetwork`, for one tile. Lanes run along delay."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from argand.kernels.cpu.algebra import convolve
from argand.kernels.lanes import WIDTH
from argand.kernels.target import kernel, nonallocating
from argand.kernels.vectors import (
    across,
    at_least,
    at_most,
    exp,
    load,
    log,
    splat,
    sqrt,
    store,
    table,
)
from argand.nn import block_matrix
from argand.phy.estimation.basis import TIME_ORDERS
from argand.phy.estimation.kernel_estimator import SpectrumNetwork

_MARGIN = 8  # of zeros either side of a row, for the convolutions to run into


class SpectrumWeights(NamedTuple):
    """Convolutions are [tap, output, input]. A dense layer has its bias as a last input."""

    first: np.ndarray
    threshold: np.ndarray
    second: np.ndarray
    local: np.ndarray
    facts: np.ndarray
    context: np.ndarray  # with the biases of `local` and `spectra` added in
    wide: np.ndarray
    wide_bias: np.ndarray
    spectra: np.ndarray


def spectrum_weights(network: SpectrumNetwork, orders: int) -> SpectrumWeights:
    """A copy, for pilots that show so many time orders."""
    tensors = network.state_dict()

    def taps(weight: Tensor) -> np.ndarray:
        return table(weight.permute(2, 0, 1).numpy())

    def dense(name: str, extra: np.ndarray | float = 0.0) -> np.ndarray:
        return table(
            np.c_[tensors[f"{name}.weight"].numpy(), tensors[f"{name}.bias"].numpy() + extra]
        )

    later_biases = np.r_[tensors["spectra.bias"].numpy(), tensors["local.bias"].numpy()]
    return SpectrumWeights(
        first=taps(block_matrix(tensors["filters.0.weight"][:, :orders])),
        threshold=table(tensors["filters.1.threshold"].abs().numpy()),
        second=taps(block_matrix(tensors["filters.2.weight"])),
        local=taps(tensors["local.weight"]),
        facts=dense("context.0"),
        context=dense("context.2", later_biases),
        wide=taps(tensors["wide.weight"]),
        wide_bias=table(tensors["wide.bias"].numpy()),
        spectra=taps(tensors["spectra.weight"]),
    )


@nonallocating
def _layer(out: np.ndarray, weight: np.ndarray, values: np.ndarray, dilation: int) -> None:
    """A convolution with "same" padding, between arrays that have margins."""
    reach = len(weight) // 2 * dilation
    convolve(out[:, _MARGIN:-_MARGIN], weight, values[:, _MARGIN - reach :], dilation)


@nonallocating
def _dense(weight: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(weight)):
        total = weight[i, -1]
        for k in range(weight.shape[1] - 1):
            total += weight[i, k] * values[k]
        out[i] = total


@kernel
def _filter_energy(
    taps: np.ndarray, mask: np.ndarray, weights: SpectrumWeights, energy: np.ndarray
) -> None:
    """The complex layers. `energy` [stream, channel, delay] gets their mean as a last stream."""
    streams, antennas, _, orders, delays = taps.shape
    channels = len(weights.threshold)
    inputs, hidden, filtered = np.zeros((3, 2 * channels, delays + 2 * _MARGIN), np.float32)
    for s in range(streams):
        for r in range(antennas):
            for v in range(orders):
                for part in range(2):
                    for n in range(0, delays, WIDTH):
                        value = load(taps, s, r, part, v, n)
                        store(value, inputs, part * orders + v, _MARGIN + n)
            _layer(hidden, weights.first, inputs, 1)
            for c in range(channels):
                for n in range(0, delays, WIDTH):
                    a, b = load(hidden, c, _MARGIN + n), load(hidden, channels + c, _MARGIN + n)
                    keep = at_least(1 - weights.threshold[c] / sqrt(a * a + b * b + 1e-12), 0)
                    keep *= load(mask, n)
                    store(a * keep, hidden, c, _MARGIN + n)
                    store(b * keep, hidden, channels + c, _MARGIN + n)
            _layer(filtered, weights.second, hidden, 1)
            for c in range(channels):
                for n in range(0, delays, WIDTH):
                    a, b = load(filtered, c, _MARGIN + n), load(filtered, channels + c, _MARGIN + n)
                    share = (a * a + b * b) * load(mask, n) * (1 / antennas)
                    store(load(energy, s, c, n) + share, energy, s, c, n)
                    store(
                        load(energy, streams, c, n) + share * (1 / streams), energy, streams, c, n
                    )


@kernel
def predict_spectra(
    taps: np.ndarray,
    snr: float,
    order_energy: np.ndarray,
    mask: np.ndarray,
    weights: SpectrumWeights,
    spectra: np.ndarray,
) -> None:
    """Fill spectra [stream, order, delay].

    Args:
        taps: [stream, rx, part, order, delay], as `broad_taps` gives them.
        order_energy: [stream, order].
        mask: [delay]; zero in the padding, where the spectra are zero too.
    """
    streams, _, delays = spectra.shape
    channels, width = len(weights.threshold), len(weights.wide_bias)
    energy = np.zeros((streams + 1, channels, delays), np.float32)
    _filter_energy(taps, mask, weights, energy)
    # The hidden rows come first, so that the last layer finds its inputs next to each other.
    rows, wide = np.zeros((2, width + 2 * channels, delays + 2 * _MARGIN), np.float32)
    facts, middle, context = np.empty((3, width + 2 * channels + TIME_ORDERS + 3), np.float32)
    count = mask.sum()
    for s in range(streams):
        for c in range(2 * channels):
            total = splat(0)
            for n in range(0, delays, WIDTH):
                value = load(energy, s if c < channels else streams, c % channels, n)
                store(log(value + 0.05) * 0.25 * load(mask, n), rows, width + c, _MARGIN + n)
                total += value
            facts[c] = across(total) / count
        last = 2 * channels + TIME_ORDERS
        for v in range(TIME_ORDERS):
            facts[2 * channels + v] = order_energy[s, v]
        facts[last] = snr
        for k in range(last + 1):
            facts[k] = np.log(facts[k] + np.float32(0.05)) / 4
        facts[last + 1], facts[last + 2] = taps.shape[1] ** -0.5, count / 50
        _dense(weights.facts, facts, middle)
        for k in range(width):
            middle[k] /= 1 + np.exp(-middle[k])
        _dense(weights.context, middle, context)

        _layer(rows[:width], weights.local, rows[width:], 1)
        for c in range(width):
            for n in range(0, delays, WIDTH):
                x = load(rows, c, _MARGIN + n) + context[TIME_ORDERS + c]
                store(x / (1 + exp(-x)) * load(mask, n), rows, c, _MARGIN + n)
        _layer(wide[:width], weights.wide, rows, 2)
        for c in range(width):
            for n in range(0, delays, WIDTH):
                x = load(wide, c, _MARGIN + n) + weights.wide_bias[c]
                x = load(rows, c, _MARGIN + n) + x / (1 + exp(-x)) * load(mask, n)
                store(x, rows, c, _MARGIN + n)
        _layer(wide[:TIME_ORDERS], weights.spectra, rows, 1)
        for n in range(0, delays, WIDTH):
            start = splat(0)
            for c in range(channels):
                start += load(rows, width + c, _MARGIN + n) * (1 / channels)
            for v in range(TIME_ORDERS):
                x = 4 * (start + load(wide, v, _MARGIN + n) + (context[v] - v))
                x = exp(at_most(at_least(x, -16), 22)) * load(mask, n)
                store(x / order_energy[s, 0], spectra, s, v, n)
