"""Synchronisation to frames that follow a schedule and have no preamble, as 5G NR's slots do.

The prefixes give symbol timing and the fraction of the carrier offset. The rest is found from the
pilots: which symbol starts a slot, the slot's number, and the whole subcarriers of offset. Pilots
are compared as products of near neighbours, in which the channel's phase cancels, so evidence adds
up over antennas, symbols and slots however the channel changes.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from argand.nn import power
from argand.phy.ofdm.demodulator import Demodulator, Rotations, best_lag, spill_table, spin
from argand.phy.tables import Tables
from argand.phy.transfers import download
from argand.waveform import FrameLayout, Schedule

PLAIN_EVIDENCE = 10.0
"""The pilots of such a slot show its echoes so well that a few such slots are enough."""
_MAX_PAIRS = 512  # per slot, when acquiring
_LOWEST_GATE, _HIGHEST_GATE = 6.0, 14.0  # the prefix correlation's power over what noise gives
_WEAKEST_LIKENESS = 0.025  # that of a signal 16 dB below the noise
_FALSE_ALARM = 1e-7  # per attempt


class Timing(NamedTuple):
    """The sample at which some cycle of the schedule starts, and the offset in subcarriers."""

    origin: int
    cfo: float


class Measurement(NamedTuple):
    """What each slot shows of the signal, as arrays [slot] on the host.

    Attributes:
        evidence: that the pilots are there, in standard deviations of what noise gives.
        prefix: the complex correlation coefficient of the prefixes.
        delay: the pilots' mean delay, in samples.
        profile: [slot, lag]; see `DelayProfile`. Zero for a slot that was spared it.
    """

    evidence: np.ndarray
    prefix: np.ndarray
    delay: np.ndarray
    profile: np.ndarray


class PilotEvidence(Tables):
    """Tests for pilots, by correlating the elements at flat indices `firsts` with those `step` on.

    Each pair carries the same pilot through nearly the same channel, so their products add up.
    """

    firsts: Tensor

    def __init__(self, firsts: np.ndarray, step: int) -> None:
        super().__init__()
        self.step = step
        self.keep(firsts=firsts)

    def forward(self, grid: Tensor) -> Tensor:
        """grid [slot, rx, symbol, bin] -> complex [slot].

        The magnitude is in standard deviations of what noise gives. The angle is the channel's
        phase change over `step` bins, and so gives its mean delay.
        """
        first, second = (grid.flatten(2)[..., self.firsts + n] for n in (0, self.step))
        products = (second * first.conj()).sum(1).to(torch.cdouble)
        return products.sum(1) * (2 / (power(products).sum(1) + 1e-300)).sqrt()


class DelayProfile(Tables):
    """The power delay profile that the pilots show, at the delays `lags`, in samples."""

    probes: Tensor
    lags: Tensor

    def __init__(self, layout: FrameLayout, lags: np.ndarray) -> None:
        super().__init__()
        self.fft_size = layout.fft_size
        rows = np.flatnonzero(layout.pilots.any(1))
        known = layout.known[:, rows, layout.band]
        taper = np.hanning(known.shape[-1] + 2)[1:-1]  # or sidelobes would pass for faint echoes
        self.keep(probes=(known.conj() * taper).astype(np.complex64), lags=lags)

    def forward(self, grid: Tensor) -> Tensor:
        """Pilot symbols [slot, rx, symbol, bin] -> powers [slot, lag], which add up to one."""
        echoes = torch.fft.ifft(grid[:, :, None] * self.probes, self.fft_size)
        by_lag = power(echoes[..., self.lags]).sum((1, 2, 3))
        return by_lag / (by_lag.sum(1, keepdim=True) + 1e-37)


class SlotSearch(Tables):
    """Acquires a schedule's timing and carrier offset, and measures slots once those are known.

    Attributes:
        pairs: the number of neighbouring pilot pairs in a slot.
        lags: the delays, in samples, at which `profile` gives the power.
        period, period_slots: the samples and the slots after which the slots' spacing repeats.
    """

    derotations: Tensor
    rows: Tensor
    tried_pairs: Tensor
    references: Tensor
    shifts: Tensor
    prefix_starts: Tensor
    subcarriers: Tensor

    def __init__(self, layout: FrameLayout, schedule: Schedule, max_cfo_subcarriers: float) -> None:
        super().__init__()
        self.layout = layout
        self.schedule = schedule
        self.demodulator = Demodulator(layout)
        size, guard = layout.fft_size, layout.guard_samples
        rows = np.flatnonzero(layout.pilots.any(1))
        known = layout.known[:, rows, layout.band]
        # Neighbours are one period of the cover codes apart, so that all streams agree on them.
        self.step = next(
            n for n in range(1, size) if np.array_equal(known[..., n:], known[..., :-n])
        )
        row, position = np.nonzero(known[..., : -self.step].any(0))
        self.pairs = row.size
        self.evidence: nn.Module = PilotEvidence(row * known.shape[-1] + position, self.step)
        tried = np.unique(np.linspace(0, row.size - 1, _MAX_PAIRS).astype(int))
        rotations = schedule.rotations[:, rows]
        references = rotations[:, row, position] * rotations[:, row, position + self.step].conj()

        # Slots are evenly spaced, or at least pairs of them are.
        self.period_slots = 1 + int(np.ptp(np.diff(schedule.starts)) > 0)
        self.period = schedule.cycle_samples * self.period_slots // len(schedule.starts)
        starts = schedule.starts[: self.period_slots, None] + layout.body_starts - guard
        stride = max(1, guard // 16)
        lags = stride * np.arange(-(guard // stride), guard // stride + 1)
        self.profile: nn.Module = DelayProfile(layout, lags)
        self.lags = lags
        self._spill = torch.from_numpy(spill_table(lags, guard))
        most = math.ceil(max_cfo_subcarriers)
        self.keep(
            derotations=schedule.rotations.conj(),
            rows=rows,
            tried_pairs=np.stack([row, layout.subcarriers[position]])[:, tried],
            references=references[:, tried].T,
            shifts=np.arange(-most, most + 1),
            prefix_starts=starts.ravel(),
            subcarriers=layout.subcarriers,
        )

    def acquire(self, samples: Tensor) -> Timing | None:
        """Search samples [time, rx], which must hold at least one whole slot to succeed."""
        size, guard = self.layout.fft_size, self.layout.guard_samples
        period = self.period
        if len(samples) <= size:
            return None
        total = samples.new_zeros(period, samples.shape[1])
        for first, again in zip(
            samples[:-size].split(period), samples[size:].split(period), strict=True
        ):
            total[: len(first)].addcmul_(again, first.conj())
        folded = total.sum(1).to(torch.cdouble)
        folded -= folded.mean()  # a tone or DC is in the mean
        running = folded.repeat(3).cumsum(0)
        boxes = running[guard:] - running[:-guard]
        likeness = sum(
            (boxes[start:][:period] for start in self.prefix_starts.tolist()), 0 * folded
        )
        share = guard * len(self.prefix_starts) / period
        peak = power(likeness).argmax()
        # With many samples, a stricter gate loses no signal, and spares an empty band the rest.
        gate = min(max(_WEAKEST_LIKENESS**2 * share * samples.numel(), _LOWEST_GATE), _HIGHEST_GATE)
        if not power(likeness[peak]) > gate * share * power(folded).sum():
            return None

        # Every symbol gives nearly the same peak, so each is tried as the first of a cycle.
        symbols = len(self.prefix_starts)
        near = peak + torch.arange(symbols, device=peak.device)[:, None] * period // symbols
        near = (near + torch.arange(-guard, guard + 1, device=peak.device)) % period
        origins = near.gather(1, power(likeness[near]).argmax(1, keepdim=True))[:, 0] + 1 - period
        return self._identify(samples, origins, float(likeness[peak].angle()) / (2 * math.pi))

    def _identify(self, samples: Tensor, origins: Tensor, fraction: float) -> Timing | None:
        """Find the origin, slot number and whole offset under which the pilots match best."""
        size = self.layout.fft_size
        slots = len(self.schedule.starts)
        count = (len(samples) // self.period + 2) * self.period_slots
        starts = origins[:, None] + origins.new_tensor(
            [self.schedule.start(n) for n in range(count)]
        )
        windows = samples.unfold(0, size, 1).movedim(1, 0)
        rotation = spin(-fraction / size * torch.arange(size, device=samples.device))

        def spectra(firsts: Tensor) -> Tensor:
            inside = firsts.clamp(0, windows.shape[1] - 1)
            return torch.fft.fft(windows[:, inside] * (rotation * (inside == firsts)[..., None]))

        opens = self.demodulator.opens
        row, subcarrier = self.tried_pairs
        slot = torch.arange(count, device=samples.device)
        numbers = (
            torch.arange(0, slots, self.period_slots, device=slot.device)[:, None] + slot
        ) % slots
        scores = []
        for slot_starts in starts:
            pilots = spectra(slot_starts[:, None] + opens[self.rows])
            products = (pilots.roll(-self.step, -1) * pilots.conj()).sum(0)
            products = products[:, row, (subcarrier + self.shifts[:, None]) % size].to(
                torch.cdouble
            )
            products = (
                products / power(products).sum((0, 2), keepdim=True).sqrt().clamp(min=1e-300)
            ).to(torch.cfloat)
            scores.append(power((products @ self.references)[slot, :, numbers].sum(1)))
        score = torch.stack(scores)  # [origin, number of the first slot, shift]
        if not score.max() > math.log(score.numel() / _FALSE_ALARM):
            return None
        origin, first = divmod(int(score.amax(-1).argmax()), score.shape[1])

        # Neighbouring combs carry one sequence, so only the band's edges tell some shifts apart.
        energy = torch.stack(
            [power(spectra(start + opens)).sum((0, 1)) for start in starts[origin]]
        )
        in_band = energy.sum(0)[(self.subcarriers + self.shifts[:, None]) % size].sum(1)
        shift = (in_band * (score[origin, first] > 0.7 * score.max())).argmax()
        elapsed = first * self.period
        return Timing(int(origins[origin]) - elapsed, fraction + int(self.shifts[shift]))

    def measure(
        self, samples: Tensor, starts: Tensor, numbers: Tensor, cfo: float, plain_profiles: int
    ) -> Measurement:
        """Measure the prefixes and pilot symbols of the slots at `starts` in samples [time, rx].

        `numbers` count them within the cycle, and `cfo` is in subcarriers. Of the slots that have
        PLAIN_EVIDENCE, only the first `plain_profiles` get a delay profile.
        """
        offset = starts.new_full(starts.shape, cfo, dtype=torch.double)
        rotations = Rotations(self.derotations, numbers)
        pilots = self.demodulator.spectra(samples, starts, offset, rotations, self.rows)
        facts = download(
            [self.evidence(pilots), self.demodulator.prefix_correlation(samples, starts)]
        )
        evidence, prefixes = (fact.numpy() for fact in facts)
        plain = abs(evidence) > PLAIN_EVIDENCE
        profile = np.zeros((len(starts), len(self.lags)), np.float32)
        if len(wanted := np.flatnonzero(~plain | (plain.cumsum() <= plain_profiles))):
            profile[wanted] = self.profile(pilots[torch.from_numpy(wanted)]).numpy(force=True)
        delay = np.angle(evidence) * (-self.layout.fft_size / (2 * math.pi * self.step))
        return Measurement(abs(evidence), prefixes, delay, profile)

    def timing_error(self, profile: np.ndarray) -> int:
        """How many of `lags` to move by, so that the echoes in `profile` [lag] fit the prefix."""
        floor = max(1.5 * np.sort(profile)[len(profile) // 5], 0.002 * profile.max())
        powers = torch.from_numpy(profile).float()
        return int(best_lag(powers, powers.new_tensor(floor), self._spill)) - len(self.lags) // 2
