"""Having kernels compile before a stream starts, rather than while a live source waits."""

import numpy as np
import torch

from argand.kernels.cpu.sync.preambles import HIT
from argand.phy.backend import Backend
from argand.phy.iterations import allow_all
from argand.phy.turbo import Receiver
from argand.runtime.items import Samples
from argand.stream.headers.reading import BodyReader
from argand.stream.headers.receiving import HeaderSynchroniser
from argand.stream.headers.rows import margin_samples, row_shape
from argand.waveform.headers import HeaderWaveform


def warm_up_finder(waveform: HeaderWaveform, backend: Backend) -> None:
    """Find a few frames."""
    sent = np.concatenate(waveform.transmit([b"\1"] * 16))[:, :1].astype(np.complex64)
    tone = np.exp(1j * np.arange(len(sent)), dtype=np.complex64)[:, None]
    for values, offset_hz in ((sent, None), (sent + tone, 1e-3)):  # then resampled and cleaned
        list(HeaderSynchroniser(waveform, backend, offset_hz=offset_hz).run([Samples(values)]))


def warm_up_bodies(waveform: HeaderWaveform, receiver: Receiver, antennas: int) -> None:
    """Take noise through the loop, as each of the sample bodies that these antennas can receive."""
    for body in waveform.sample_bodies():
        if (layout := body.layout).streams > antennas:
            continue
        margin, rows = margin_samples(layout), body.symbols // layout.joint_symbols
        parts = np.random.default_rng(0).standard_normal(
            (body.end_sample + 2 * margin, 2 * antennas)
        )
        noise, hits = (
            parts.astype(np.float32).view(np.complex64),
            np.array([(margin, 0, 1, 1e3, 1)], HIT),
        )
        frame_format = row_shape(layout).format(rows)
        receiver.warm_up(antennas * layout.joint_symbols, hardware=False, frame_format=frame_format)
        with torch.inference_mode():
            BodyReader(receiver, allow_all).read(
                noise, hits, [body], np.array([body.symbols]), np.zeros(1, bool)
            )
