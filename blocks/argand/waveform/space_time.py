"""Alamouti's space-time block code, as in IEEE 802.11-2020 table 19-18.

Over two OFDM symbols, a stream's data (a, b) go out as they are on one stream, and as (-b*, a*) on
the next. With the channels h and g of those two, an antenna receives

    y0  = h  a - g  b*
    y1* = g* a + h* b*

That is a plain MIMO channel from a and b*, with twice the antennas. So a receiver needs no detector
for the code. A stream that is not coded has g = 0.
"""

import numpy as np


def alamouti_encode(symbols: np.ndarray, coded_streams: int) -> np.ndarray:
    """[symbol, element, stream] -> the same, with a new stream after each of the first few."""
    if not coded_streams:
        return symbols
    pairs = symbols[..., :coded_streams].reshape(len(symbols) // 2, 2, -1, coded_streams)
    partners = (
        np.stack([-pairs[:, 1], pairs[:, 0]], 1).conj().reshape(len(symbols), -1, coded_streams)
    )
    return np.insert(symbols, 1 + np.arange(coded_streams), partners, 2)


def paired_symbols(y: np.ndarray) -> np.ndarray:
    """[symbol, rx, bin] -> [pair, 2 rx, bin]: y0 and then y1*."""
    return np.hstack([y[::2], y[1::2].conj()])


def paired_channel(h: np.ndarray, coded_streams: int) -> np.ndarray:
    """[stream, rx, bin] -> [2 data stream, 2 rx, bin]: from a and b* of each stream in turn."""
    partners = 1 + 2 * np.arange(coded_streams)
    own = np.delete(h, partners, 0)
    g = np.zeros_like(own)
    g[:coded_streams] = h[partners]
    columns = np.hstack([own, g.conj()]), np.hstack([-g, own.conj()])
    return np.stack(columns, 1).reshape(2 * len(own), -1, h.shape[2])


def unpaired_channel(paired: np.ndarray, coded_streams: int) -> np.ndarray:
    """The reverse of `paired_channel`."""
    antennas = paired.shape[1] // 2
    own, partners = paired[::2, :antennas], -paired[1::2, :antennas][:coded_streams]
    return np.insert(own, 1 + np.arange(coded_streams), partners, 0)
