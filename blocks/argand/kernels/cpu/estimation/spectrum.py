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
from argand.phy.estimation.regression import PilotRegression

_MARGIN = 8  # of zeros either side of a row, for the convolutions to run into


class SpectrumTables(NamedTuple):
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
    mask: np.ndarray  # [delay]; zero in the padding
    order_energy: np.ndarray  # [tile, stream, order]
    place: np.ndarray  # [stream, order, (group, member)]


def spectrum_tables(network: SpectrumNetwork, regression: PilotRegression) -> SpectrumTables:
    weights, orders = {k: v.detach() for k, v in network.state_dict().items()}, regression.orders

    def taps(weight: Tensor) -> np.ndarray:
        return table(weight.permute(2, 0, 1))

    def dense(name: str, extra: np.ndarray | float = 0.0) -> np.ndarray:
        return table(np.c_[weights[f"{name}.weight"], weights[f"{name}.bias"].numpy() + extra])

    place = np.divmod(regression.ungrouped.numpy(), regression.grouped.shape[1])
    return SpectrumTables(
        first=taps(block_matrix(weights["filters.0.weight"][:, :orders])),
        threshold=table(weights["filters.1.threshold"].abs()),
        second=taps(block_matrix(weights["filters.2.weight"])),
        local=taps(weights["local.weight"]),
        facts=dense("context.0"),
        context=dense("context.2", np.r_[weights["spectra.bias"], weights["local.bias"]]),
        wide=taps(weights["wide.weight"]),
        wide_bias=table(weights["wide.bias"]),
        spectra=taps(weights["spectra.weight"]),
        mask=table(np.ones(regression.basis.echoes.shape[1]), pad=True),
        order_energy=table(regression.order_energy),
        place=np.stack(place, 1).reshape(-1, orders, 2),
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
def _filter_energy(taps: np.ndarray, own: SpectrumTables, energy: np.ndarray) -> None:
    """The complex layers. `energy` [stream, channel, delay] gets their mean as a last stream."""
    (streams, orders, _), antennas, delays = own.place.shape, taps.shape[1], len(own.mask)
    channels = len(own.threshold)
    inputs, hidden, filtered = np.zeros((3, 2 * channels, delays + 2 * _MARGIN), np.float32)
    for s in range(streams):
        for r in range(antennas):
            for v in range(orders):
                group, member = own.place[s, v, 0], own.place[s, v, 1]
                for part in range(2):
                    for n in range(0, delays, WIDTH):
                        value = load(taps, group, r, (2 * member + part) * delays + n)
                        store(value, inputs, part * orders + v, _MARGIN + n)
            _layer(hidden, own.first, inputs, 1)
            for c in range(channels):
                for n in range(0, delays, WIDTH):
                    a, b = load(hidden, c, _MARGIN + n), load(hidden, channels + c, _MARGIN + n)
                    keep = at_least(1 - own.threshold[c] / sqrt(a * a + b * b + 1e-12), 0)
                    keep *= load(own.mask, n)
                    store(a * keep, hidden, c, _MARGIN + n)
                    store(b * keep, hidden, channels + c, _MARGIN + n)
            _layer(filtered, own.second, hidden, 1)
            for c in range(channels):
                for n in range(0, delays, WIDTH):
                    a, b = load(filtered, c, _MARGIN + n), load(filtered, channels + c, _MARGIN + n)
                    share = (a * a + b * b) * load(own.mask, n) * (1 / antennas)
                    store(load(energy, s, c, n) + share, energy, s, c, n)
                    store(
                        load(energy, streams, c, n) + share * (1 / streams), energy, streams, c, n
                    )


@kernel
def predict_spectra(
    taps: np.ndarray, snr: float, own: SpectrumTables, tile: int, spectra: np.ndarray
) -> None:
    """taps, as `broad_taps` gives them -> spectra [stream, order, delay], with zeros as padding."""
    streams, channels, width, delays = (
        len(spectra),
        len(own.threshold),
        len(own.wide_bias),
        len(own.mask),
    )
    energy = np.zeros((streams + 1, channels, delays), np.float32)
    _filter_energy(taps, own, energy)
    # The hidden rows come first, so that the last layer finds its inputs next to each other.
    rows, wide = np.zeros((2, width + 2 * channels, delays + 2 * _MARGIN), np.float32)
    facts, middle, context = np.empty((3, width + 2 * channels + TIME_ORDERS + 3), np.float32)
    count = own.mask.sum()
    for s in range(streams):
        for c in range(2 * channels):
            total = splat(0)
            for n in range(0, delays, WIDTH):
                value = load(energy, s if c < channels else streams, c % channels, n)
                store(log(value + 0.05) * 0.25 * load(own.mask, n), rows, width + c, _MARGIN + n)
                total += value
            facts[c] = across(total) / count
        last = 2 * channels + TIME_ORDERS
        for v in range(TIME_ORDERS):
            facts[2 * channels + v] = own.order_energy[tile, s, v]
        facts[last] = snr
        for k in range(last + 1):
            facts[k] = np.log(facts[k] + np.float32(0.05)) / 4
        facts[last + 1], facts[last + 2] = taps.shape[1] ** -0.5, count / 50
        _dense(own.facts, facts, middle)
        for k in range(width):
            middle[k] /= 1 + np.exp(-middle[k])
        _dense(own.context, middle, context)

        _layer(rows[:width], own.local, rows[width:], 1)
        for c in range(width):
            for n in range(0, delays, WIDTH):
                x = load(rows, c, _MARGIN + n) + context[TIME_ORDERS + c]
                store(x / (1 + exp(-x)) * load(own.mask, n), rows, c, _MARGIN + n)
        _layer(wide[:width], own.wide, rows, 2)
        for c in range(width):
            for n in range(0, delays, WIDTH):
                x = load(wide, c, _MARGIN + n) + own.wide_bias[c]
                x = load(rows, c, _MARGIN + n) + x / (1 + exp(-x)) * load(own.mask, n)
                store(x, rows, c, _MARGIN + n)
        _layer(wide[:TIME_ORDERS], own.spectra, rows, 1)
        for n in range(0, delays, WIDTH):
            start = splat(0)
            for c in range(channels):
                start += load(rows, width + c, _MARGIN + n) * (1 / channels)
            for v in range(TIME_ORDERS):
                x = 4 * (start + load(wide, v, _MARGIN + n) + (context[v] - v))
                x = exp(at_most(at_least(x, -16), 22)) * load(own.mask, n)
                store(x / own.order_energy[tile, s, 0], spectra, s, v, n)
