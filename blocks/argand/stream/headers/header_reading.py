"""From samples to what headers say.

A header has a sturdy modulation, so least squares reads that of a strong frame. The estimator is
about 1.5 dB better, and ten times the work. It takes weak frames, and those that seem damaged.
"""

import numpy as np

from argand.kernels.cpu.decoding.fields import decode_alike
from argand.phy.backend import Backend, Effort
from argand.stream.headers.rows import FieldRows, demodulate
from argand.stream.headers.segments import Segments
from argand.waveform.fields import Field
from argand.waveform.headers import DAMAGED, HeaderWaveform

_STRONG_SNR = 20.0  # 13 dB


def read_headers(
    waveform: HeaderWaveform, backend: Backend, samples: np.ndarray, hits: np.ndarray
) -> list[Field | str]:
    """`HeaderWaveform.body_of`, for each HIT in the samples."""
    header, layout = waveform.header, waveform.header.layout
    rows = demodulate(layout, samples, hits, np.full(len(hits), header.symbols))
    bodies: list[Field | str] = [DAMAGED] * len(hits)

    def read(some: np.ndarray, llr: np.ndarray) -> None:
        coded = llr.reshape(len(some), -1)[:, : header.code.coded_bits]
        for n, body in zip(some.tolist(), waveform.read_headers(coded, decode_alike), strict=True):
            bodies[n] = body

    is_simple = len(layout.training) == 1 and layout.constellation.bits <= 2
    if is_simple and len(strong := np.flatnonzero(hits["power"] > _STRONG_SNR * hits["noise"])):
        read(strong, _matched(rows, layout.fft_size * hits["noise"])[strong])
    if len(rest := np.flatnonzero([body is DAMAGED for body in bodies])):
        segments = Segments(backend, rows.take(rest), int(rows.counts[0]))
        read(rest, segments.detect_once(Effort.LINEAR)[0])
    return bodies


def _matched(rows: FieldRows, noise: np.ndarray) -> np.ndarray:
    """The LLRs [frame, symbol, coded bit] of BPSK or QPSK, by maximum-ratio combining."""
    shape, layout = rows.shape, rows.shape.layout
    y = rows.values.reshape(len(noise), -1, *rows.values.shape[1:])[..., : shape.bins]
    y = y * (noise**-0.5).astype(np.float32)[:, None, None, None]
    known, bits = shape.known[0, :, layout.band], layout.constellation.bits
    despread = known / (np.linalg.norm(known, axis=0) ** 2 + 1e-9)
    weights = (y[:, : len(known)].conj() * despread[:, None].astype(np.complex64)).sum(1)
    combined = (y[:, len(known) :] * weights[:, None]).sum(2)
    element, bit = np.divmod(layout.places, bits)
    places = 2 * np.flatnonzero(layout.data[layout.band])[element] + bit
    scale = 4 * layout.constellation.unit * (-1 if layout.inverted else 1)
    return np.ascontiguousarray(combined).view(np.float32)[..., places] * np.float32(scale)
