"""One picture of a run, in bounded memory however long that is."""

from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from argand.inspection.levels import decibels
from argand.inspection.spectra import power_spectrum
from argand.runtime.items import Sounding
from argand.stream import Block, Packet, Samples, Symbols
from argand.waveform import Waveform

_BINS = 512
_SPECTRUM_SAMPLES = 2**12
_SPECTRUM_EVERY = 2**15
_SYMBOLS = 2**16
_TIME_BINS = 400


class Report(Block):
    """Draws a run: its spectrum and errors throughout, and its last constellations and channel.

    If the receiver has learnt the transmitters' amplifiers, it draws their curves too.
    """

    inline = True

    def __init__(self, path: Path, waveform: Waveform) -> None:
        self.files = [path]
        self._waveform = waveform
        self._rate_hz = waveform.sample_rate_hz
        self._spectrum = np.zeros(1)
        self._spectra = 0
        self._excerpt: list[np.ndarray] = []
        self._next_sample = 0
        self._channel: Sounding | None = None
        self._symbols: deque[np.ndarray] = deque(
            maxlen=1 + _SYMBOLS // waveform.layout.data_elements
        )
        self._amplifiers: np.ndarray | None = None
        self._times: dict[int, np.ndarray] = {}  # packets, failures and summed SNR in each bin
        self._bin_samples = waveform.period_samples

    def see_samples(self, item: Samples) -> None:
        """Add short, regularly spaced excerpts to the averaged spectrum."""
        self._rate_hz = item.sample_rate_hz or self._rate_hz
        first = max(0, self._next_sample - item.first_sample)
        for start in range(first, len(item.values), _SPECTRUM_EVERY):
            self._excerpt.append(item.values[start : start + _SPECTRUM_SAMPLES])
            if sum(map(len, self._excerpt)) >= _BINS:
                excerpt = np.nan_to_num(np.concatenate(self._excerpt), posinf=0, neginf=0)
                self._spectrum = self._spectrum + power_spectrum(excerpt, _BINS)
                self._spectra += 1
                self._excerpt = []
                self._next_sample = item.first_sample + start + _SPECTRUM_EVERY

    def see_symbols(self, item: Symbols) -> None:
        """Keep the latest soft symbols, channel and amplifiers."""
        self._channel = item.channel or self._channel
        self._amplifiers = self._amplifiers if item.amplifiers is None else item.amplifiers
        self._symbols.extend(frame.copy() for frame in item.values[-(self._symbols.maxlen or 1) :])

    def process(self, item: list[Packet]) -> Iterable[None]:
        for packet in item:
            self._count(
                packet.sample // self._bin_samples, [1, packet.crc_ok is False, packet.snr_db]
            )
        while len(self._times) > _TIME_BINS:
            finer = self._times
            self._times = {}
            self._bin_samples = 2 * self._bin_samples
            for place, sums in finer.items():
                self._count(place // 2, sums)
        return ()

    def save(self) -> None:
        """Draw the picture, and write it to the file."""
        streams = self._waveform.symbol_channels
        rows = -(-streams // 4)
        heights = [3.1, 3 * rows, 3.1] + [3.1] * (self._amplifiers is not None)
        figure = Figure(figsize=(12, sum(heights)), layout="constrained")
        parts: Any = figure.subfigures(len(heights), height_ratios=heights)
        top, middle, *rest = parts
        spectrum, history = top.subplots(1, 2)
        self._draw_spectrum(spectrum)
        self._draw_history(history)
        panels = middle.subplots(rows, min(streams, 4), squeeze=False).ravel()
        for stream, axes in enumerate(panels):
            axes.set_visible(stream < streams)
            axes.set(title=f"Stream {stream}", xlabel="I", ylabel="Q", aspect="equal")
            if self._symbols and stream < streams:
                symbols = np.concatenate(self._symbols)[:, stream]
                axes.hist2d(
                    symbols.real,
                    symbols.imag,
                    bins=150,
                    range=[(-1.5, 1.5)] * 2,
                    cmap="magma",
                    norm=PowerNorm(0.5),
                    rasterized=True,
                )
        self._draw_channel(*rest[0].subplots(1, 2))
        if self._amplifiers is not None:
            _draw_amplifiers(self._amplifiers, *rest[-1].subplots(1, 2))
        for axes in figure.get_axes():
            if not axes.has_data():
                axes.text(0.5, 0.5, "nothing came", ha="center", transform=axes.transAxes)
        figure.savefig(self.files[0], dpi=90)

    def _count(self, place: int, sums: Any) -> None:
        self._times[place] = self._times.get(place, 0) + np.asarray(sums, float)

    def _draw_spectrum(self, axes: Any) -> None:
        axes.set(title="Spectrum", xlabel="MHz from the centre", ylabel="dBFS per bin")
        if self._spectra:
            frequencies = (np.arange(_BINS) / _BINS - 0.5) * self._rate_hz / 1e6
            for antenna, spectrum in enumerate(self._spectrum / self._spectra):
                axes.plot(
                    frequencies, decibels(spectrum + 1e-20), lw=0.8, label=f"antenna {antenna}"
                )
            axes.legend(fontsize="small", ncols=4, loc="lower center")

    def _draw_history(self, axes: Any) -> None:
        axes.set(title="SNR and errors", xlabel="seconds", ylabel="SNR, dB")
        if self._times:
            packets, failures, snr_db = np.array([*self._times.values()]).T
            seconds = (np.array([*self._times]) + 0.5) * self._bin_samples / self._rate_hz
            axes.plot(seconds, snr_db / packets, ".", ms=3)
            errors = axes.twinx()
            errors.vlines(seconds, 0, 100 * failures / packets, color="tab:red", alpha=0.5)
            errors.set_ylim(0, 100)
            errors.set_ylabel("packets that failed, %", color="tab:red")
            axes.set_title(f"SNR and errors: {failures.sum():,.0f} of {packets.sum():,.0f} failed")

    def _draw_channel(self, magnitude: Any, phase: Any) -> None:
        magnitude.set(title="Channel magnitude", xlabel="MHz from the centre", ylabel="dB")
        phase.set(title="Channel phase", xlabel="MHz from the centre", ylabel="degrees")
        if not self._channel:
            return
        h, first_subcarrier = self._channel
        frequencies = (first_subcarrier + np.arange(h.shape[-1])) * self._waveform.spacing_hz / 1e6
        for rx, stream in np.ndindex(h.shape[1:3]):
            response = h[-1, rx, stream, h.shape[3] // 2] / np.sqrt(
                np.mean(abs(h[-1]) ** 2) + 1e-30
            )
            style = {"color": f"C{rx}", "ls": ["-", "--", ":", "-."][stream % 4], "lw": 1}
            label = f"stream {stream} to antenna {rx}"
            magnitude.plot(frequencies, decibels(abs(response) ** 2 + 1e-8), label=label, **style)
            phase.plot(frequencies, np.degrees(np.unwrap(np.angle(response))), **style)
        if len(magnitude.lines) <= 8:
            magnitude.legend(fontsize="x-small", ncols=2)


def _draw_amplifiers(gains: np.ndarray, am_am: Any, am_pm: Any) -> None:
    """`gains` is `Symbols.amplifiers`."""
    from argand.phy.hardware.transmitter import CURVE_AMPLITUDES

    am_am.set(title="Learnt amplifier: AM/AM", xlabel="input over its RMS", ylabel="output")
    am_pm.set(title="Learnt amplifier: AM/PM", xlabel="input over its RMS", ylabel="degrees")
    am_am.plot(CURVE_AMPLITUDES, CURVE_AMPLITUDES, ":", color="grey", label="linear")
    for stream, gain in enumerate(gains):
        am_am.plot(CURVE_AMPLITUDES, CURVE_AMPLITUDES * abs(gain), label=f"stream {stream}")
        am_pm.plot(CURVE_AMPLITUDES, np.degrees(np.angle(gain)))
    am_am.legend(fontsize="small")
