"""Explaining a window of samples by tones and one narrowband interferer, strongest first."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from argand.phy.frontend.spurs import Line, NarrowbandInterferer, Spectrum
from argand.stream.frontend.cancellers import LineCanceller, Notch
from argand.waveform import Waveform

_MOST_LINES = 6
_FADED_SUBCARRIERS = 0.02
_CHANCE_DEVIATIONS = 6.0
_COMB_TEETH, _TOOTH_SHARE = 8, 0.2  # so many other lines, each of this share of a line's power
_SURE = 2.0  # times what chance can give; a fainter line must be found twice


class Findings(NamedTuple):
    """What one window holds.

    Attributes:
        kept: the cancellers whose tones are as they were.
        lines: tones that are new or have changed. Their time starts with the window.
        suspects: those too faint to be sure of.
        steady: the `lines` all last from one end of the window to the other.
        rest: the window without all this.
    """

    kept: list[LineCanceller]
    lines: list[Line]
    suspects: list[Line]
    steady: bool
    interferer: NarrowbandInterferer | None
    rest: np.ndarray


def survey(
    waveform: Waveform,
    window: np.ndarray,
    start: int,
    cancellers: Sequence[LineCanceller],
    suspected: Sequence[Line],
) -> Findings:
    """Search a window [time, antenna], which begins at sample `start` of the stream.

    Args:
        cancellers: those in use. They have not been applied to the window.
        suspected: the suspects of the window before.
    """
    layout, count = waveform.layout, len(window)
    used = (layout.data | layout.pilots).any(0)[layout.band]
    is_broad = used.sum() >= 24 and used.mean() > 0.7  # so that the signal is no hump itself
    known = {canceller: canceller.line_at(start) for canceller in cancellers}
    window = window - sum(line.samples(count) for line in known.values())
    spectrum = Spectrum(window, layout.fft_size)
    for canceller, line in [*known.items()]:
        if spectrum.subcarriers_worth(line) < _FADED_SUBCARRIERS:
            del known[canceller]
    lines: list[Line] = []
    suspects: list[Line] = []
    interferer, notch, steady = None, None, True
    for _ in range(3 * _MOST_LINES):
        images = [-line.radians for line in (*known.values(), *lines)]  # from an I/Q imbalance
        peak = spectrum.strongest_line(waveform.has_crc, images)
        if stale := [
            each for each, line in known.items() if peak and line.is_near(peak.line, count)
        ]:
            window = window + known.pop(stale[0]).samples(count)
        elif is_broad and not notch and (interferer := spectrum.interferer(int(used.sum()))):
            notch = Notch(interferer, layout.fft_size)
            window = Notch(interferer, layout.fft_size).cancelled(window, 0)
            known = {each: line for each, line in known.items() if not notch.covers(line)}
        elif peak and len(known) + len(lines) < _MOST_LINES:
            rest = window - peak.line.samples(count)
            if peak.is_steady and _comes_of_preambles(window, rest, layout.fft_size):
                break
            window = rest
            if notch and notch.covers(peak.line):
                pass
            elif peak.excess > _SURE or any(peak.line.is_near(old, count) for old in suspected):
                lines.append(peak.line)
                steady &= peak.is_steady
            else:
                suspects.append(peak.line)
        else:
            break
        spectrum = Spectrum(window, layout.fft_size)
    return Findings([*known], lines, suspects, steady, interferer, window)


def _comes_of_preambles(window: np.ndarray, rest: np.ndarray, block_samples: int) -> bool:
    """Whether the line that `rest` lacks is absent between frames, and is one of a comb.

    Short frames that repeat at a steady pace make such lines from their preambles. An interferer
    would go on between frames, and a transmitter's spur would stand alone.
    """
    if (blocks := len(window) // block_samples) < 10:
        return False
    before, after, line = (
        (abs(part[: blocks * block_samples]) ** 2).reshape(blocks, -1).sum(1)
        for part in (window, rest, window - rest)
    )
    presence = (before - after + line) / (2 * line)  # the block's amplitude, over the line's
    quiet = np.argsort(after)[: blocks // 10]
    chance = np.sqrt(after[quiet].mean() / (2 * block_samples * line[quiet].sum()))
    if presence[quiet].mean() > min(0.25, 1 - _CHANCE_DEVIATIONS * chance):
        return False
    others = (abs(np.fft.fft(rest, axis=0, norm="ortho")) ** 2).sum(1)
    return bool((others > _TOOTH_SHARE * line.sum()).sum() >= _COMB_TEETH)
