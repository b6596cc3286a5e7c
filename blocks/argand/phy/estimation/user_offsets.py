"""Users who share a frame, but not a carrier frequency.

    y(t, f) = sum over streams s of exp(2j pi offset_s t) h_s(f) x_s(t, f) + n

Offsets are in subcarriers, and t in FFT lengths. The channel estimator follows only a fraction of
a turn between pilots, so each user's turning is measured first and taken out of the pilots. Pilots
a gap g apart show it only to within multiples of 1 / g. The data settle which: the fourth power of
square QAM has a mean that shows each symbol's phase (Viterbi and Viterbi, 1983).
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from argand.phy.transfers import upload
from argand.phy.turbo import StreamPhases
from argand.waveform import FrameLayout, UserFormat

_LONGEST_COVER = 12  # bins
_MOST_BLOCKS = 48  # that a measurement uses
_HARMLESS_RADIANS = 0.35  # from the first pilots to the last
_PLAIN_SIGMAS = 4.0
_BLIND_SIGMAS, _BLIND_LEAD = 4.5, 3.0  # the fourth power's strength, and its gain on no change
_BLIND_TRIALS = 97


def cover_bins(layout: FrameLayout) -> int | None:
    """The period of the pilots across the band, if they fill it with a short one."""
    known = layout.known[..., layout.band]
    if layout.tracking.any():
        return None
    for bins in range(1, _LONGEST_COVER + 1):
        if known.shape[2] % bins == 0 and np.array_equal(known[..., bins:], known[..., :-bins]):
            return bins
    return None


class UserOffsets:
    """For some `users` of a layout whose pilots repeat every `cover` bins.

    Grids cover its own bins, and offsets are arrays [frame, user].

    Attributes:
        probed: the elements that `from_pilots` needs, as flat indices of [symbol, bin]. There are
            none if the pilots cannot show that users differ.
    """

    def __init__(self, layout: FrameLayout, users: Sequence[UserFormat], cover: int) -> None:
        self._users = users
        self._rows = rows = np.flatnonzero(layout.pilots.any(1))
        self._run = np.r_[0, (np.diff(rows) > 1).cumsum()]  # of adjacent pilot symbols, by row
        in_run = self._run == np.unique(self._run)[:, None]
        times = layout.body_starts / layout.fft_size
        run_times = in_run @ times[rows] / in_run.sum(1)
        self._times, self._gaps = times - run_times[0], np.diff(run_times)

        self._pilots = layout.known[:, rows, layout.band][..., :cover].astype(np.complex64)
        by_run = self._pilots[:, None] * in_run[..., None]
        energy = (abs(by_run) ** 2).sum((2, 3), keepdims=True)
        self._despreading = (by_run.conj() / (energy + 1e-30)).astype(np.complex64)
        self._owner = (self._pilots != 0).argmax(0)  # [row, bin]; a stream that is on each pilot
        self._is_pilot = self._pilots.any(0)
        blocks = len(layout.subcarriers) // cover
        some_blocks = np.arange(0, blocks, -(-blocks // _MOST_BLOCKS))
        bins = (cover * some_blocks[:, None] + np.arange(cover)).ravel()
        can_differ = len(self._users) > 1 and len(self._gaps)  # one user's is taken out already
        self.probed = (len(layout.subcarriers) * rows[:, None] + bins).ravel()[
            : None if can_differ else 0
        ]
        self._of_user = np.array(
            [[s in u.streams for u in self._users] for s in range(layout.streams)], np.float32
        )

        counts = layout.data.sum(1)
        self._data_times = self._times[counts > 0]
        self._symbol_starts = (counts.cumsum() - counts)[counts > 0]
        symbol = np.diff(times).mean() if len(times) > 1 else 1
        if len(self._gaps):
            period = np.gcd.reduce(np.diff(rows))
            self._trials = (np.arange(period) - period // 2) / (period * symbol)
        else:
            self._trials = np.linspace(-1 / 8, 1 / 8, _BLIND_TRIALS) / symbol

    def from_pilots(self, y: np.ndarray, centre: np.ndarray) -> np.ndarray:
        """The offsets nearest to `centre` [frame] that fit, and zero where they do not matter.

        y is [frame, rx, element of `probed`].
        """
        h = self._despread(y.reshape(*y.shape[:2], len(self._rows), -1, self._pilots.shape[2]))
        products = (h[..., 1:] * h[..., :-1].conj()).reshape(
            len(y), -1, *h.shape[3:4], len(self._gaps)
        )
        total = self._of_user.T @ products.sum(1)  # [frame, user, gap]
        expected = centre[:, None, None] * self._gaps
        cycles = expected + (np.angle(total) / (2 * np.pi) - expected + 0.5) % 1 - 0.5
        weight = abs(total) * self._gaps + 1e-37
        offsets = (weight * cycles).sum(2) / (weight @ self._gaps)
        matters = abs(offsets) * (2 * np.pi * self._gaps.sum()) > _HARMLESS_RADIANS
        if matters.any():
            across = (products * (self._of_user @ np.exp(-1j * np.angle(total)))[:, None]).imag
            error = np.sqrt((self._of_user.T @ (across**2).sum(1)).sum(2))
            radians = np.minimum(1, abs(offsets) * (2 * np.pi * self._gaps.mean()))
            matters &= radians * abs(total).sum(2) > _PLAIN_SIGMAS * error
        return offsets * matters

    @property
    def has_aliases(self) -> bool:
        """Whether the pilots leave anything for `from_data` to settle."""
        return len(self._trials) > 1

    def from_data(self, symbols: np.ndarray, error_var: np.ndarray) -> np.ndarray:
        """What to add to the offsets that these symbols were equalised with, where it is plain.

        Both are [frame, element, stream].
        """
        squares = np.square(symbols)
        # Noise of variance v leaves about exp(-4 v) of the fourth power's mean.
        fourth = squares * squares * np.exp(-4 * error_var)
        by_symbol = np.add.reduceat(fourth, self._symbol_starts, 1).mT
        chance = np.sqrt((abs(fourth) ** 2).sum(1) @ self._of_user / 2) + 1e-30
        signs = [1 if user.constellation.bits == 1 else -1 for user in self._users]
        turns = np.exp(-8j * np.pi * np.outer(self._data_times, self._trials)).astype(np.complex64)
        sigmas = (self._of_user.T @ by_symbol @ turns).real * (signs / chance)[..., None]
        # A quarter turn for each symbol looks like none, so a small offset is preferred.
        best = (sigmas * (1 - 0.1 * abs(self._trials))).argmax(2)
        unchanged = sigmas[..., abs(self._trials).argmin()]
        is_plain = sigmas.max(2) > np.maximum(_BLIND_SIGMAS, unchanged + _BLIND_LEAD)
        return self._trials[best] * is_plain

    def phases(self, y: Tensor, offsets: np.ndarray) -> StreamPhases | None:
        """What the receiver needs for frames with these offsets; None if all are zero."""
        if not offsets.any():
            return None
        cycles = (offsets @ self._of_user.T)[..., None] * self._times
        phase = np.exp(2j * np.pi * cycles).astype(np.complex64)
        back = phase[..., self._rows].conj()  # [frame, stream, row]
        # A pilot turns back as its owner does. Other users' shares of it are then set right.
        as_owner = back[:, self._owner, np.arange(len(self._rows))[:, None]]
        as_owner = np.where(self._is_pilot, as_owner, 1)
        blocks = self._blocks(y).numpy(force=True)
        steadied = blocks * as_owner[:, None, :, None]
        if (amends := (back[..., None] - as_owner[:, None]) * self._pilots).any():
            steadied += np.einsum(
                "frbsn,fsnk->frnbk", self._despread(blocks)[..., self._run], amends
            )
        y = y.clone()
        y[:, :, self._rows] = upload(torch.from_numpy(steadied).flatten(3), y.device)
        return StreamPhases(y, upload(torch.from_numpy(phase), y.device))

    def _blocks(self, y: Tensor) -> Tensor:
        """The pilot symbols as [frame, rx, row, block, bin of a cover]."""
        return y[:, :, self._rows].unflatten(3, (-1, self._pilots.shape[2]))

    def _despread(self, blocks: np.ndarray) -> np.ndarray:
        """The least-squares channel [frame, rx, block, stream, run]."""
        streams, runs, _, _ = self._despreading.shape
        flat = blocks.swapaxes(2, 3).reshape(len(blocks), -1, self._pilots[0].size)
        h = flat @ self._despreading.reshape(streams * runs, -1).T
        return h.reshape(*blocks.shape[:2], -1, streams, runs)
