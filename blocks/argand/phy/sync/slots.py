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
from torch import Tensor

from argand.nn import power
from argand.phy.ofdm.demodulator import best_lag, spill_table, spin
from argand.phy.sync.slot_meter import SlotMeter
from argand.phy.tables import Tables
from argand.waveform import FrameLayout, Schedule

_MAX_PAIRS = 512  # per slot, when acquiring
_LOWEST_GATE, _HIGHEST_GATE = 6.0, 14.0  # the prefix correlation's power over what noise gives
_WEAKEST_LIKENESS = 0.025  # that of a signal 16 dB below the noise
_FALSE_ALARM = 1e-7  # per attempt


class Timing(NamedTuple):
    """The sample at which some cycle of the schedule starts, and the offset in subcarriers."""

    origin: int
    cfo: float


class SlotSearch(Tables):
    """Acquires a schedule's timing and carrier offset, and has the `meter` for later slots.

    Attributes:
        pairs: the number of neighbouring pilot pairs in a slot.
        lags: the delays, in samples, of the meter's profile.
        period, period_slots: the samples and the slots after which the slots' spacing repeats.
    """

    opens: Tensor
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
        self.meter = meter = SlotMeter(layout, schedule)
        guard, rows = layout.guard_samples, meter.rows.numpy()
        self.step = meter.step
        row, position = np.divmod(meter.firsts.numpy(), len(layout.subcarriers))
        self.pairs = row.size
        tried = np.unique(np.linspace(0, row.size - 1, _MAX_PAIRS).astype(int))
        rotations = schedule.rotations[:, rows]
        references = rotations[:, row, position] * rotations[:, row, position + self.step].conj()

        # Slots are evenly spaced, or at least pairs of them are.
        self.period_slots = 1 + int(np.ptp(np.diff(schedule.starts)) > 0)
        self.period = schedule.cycle_samples * self.period_slots // len(schedule.starts)
        starts = schedule.starts[: self.period_slots, None] + layout.body_starts - guard
        self.lags = meter.lags.numpy()
        self._spill = torch.from_numpy(spill_table(self.lags, guard))
        most = math.ceil(max_cfo_subcarriers)
        self.keep(
            opens=meter.demodulator.opens.numpy(),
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

        opens = self.opens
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

    def timing_error(self, profile: np.ndarray) -> int:
        """How many of `lags` to move by, so that the echoes in `profile` [lag] fit the prefix."""
        floor = max(1.5 * np.sort(profile)[len(profile) // 5], 0.002 * profile.max())
        powers = torch.from_numpy(profile).float()
        return int(best_lag(powers, powers.new_tensor(floor), self._spill)) - len(self.lags) // 2
