"""From synchronised grids to soft symbols, soft bits and decoded words."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from argand.fec import Decoded
from argand.nn import power
from argand.phy.decoding.transport import Decoding, UserDecoder
from argand.phy.detection import Detection
from argand.phy.estimation.fitting import ChannelFitter, Fit, KnownChannel
from argand.phy.estimation.noise import whitener
from argand.phy.transfers import download
from argand.waveform import Waveform

Allow = Callable[[int], bool]
"""Says whether there is time to take so many frames round again."""
_Parts = TypeVar("_Parts", bound=tuple[Any, ...])
_LARGEST_BATCH = 2**21  # values in the grids that a synchroniser gives at once
_SURPRISE, _SETTLED = 0.5, 0.01  # changes in the noise covariance, relative to itself
_STUCK = 0.005  # a round that changes the decoder's doubt by less than this share is the last


class Reception(NamedTuple):
    """On the host. Data elements run symbol after symbol, and by rising frequency within each.

    Attributes:
        symbols: [frame, element, stream] complex; soft and unbiased.
        error_var: [frame, element, stream].
        llr: [frame, element, stream, bit]; the detector's, before the decoder.
        decoded: for each coded user, the transport blocks.
        snr_db: [frame]; per stream and antenna.
        rounds: [frame]; how many further rounds each took.
    """

    symbols: Tensor
    error_var: Tensor
    llr: Tensor
    decoded: list[Decoded]
    snr_db: Tensor
    rounds: Tensor


class _State(NamedTuple):
    fit: Fit
    detection: Detection
    decodings: tuple[Decoding, ...]


class FirstTry(nn.Module):
    """Grids -> a detection, and the SNR in dB. It keeps nothing, so that its twin need not."""

    def __init__(self, fitter: ChannelFitter, detector: nn.Module) -> None:
        super().__init__()
        self.fitter, self.detector = fitter, detector

    def forward(self, y: Tensor) -> tuple[Detection, Tensor]:
        fit = self.fitter(y)
        return self.detector(self.fitter.observe(fit)), fit.snr_db()


class Receiver(nn.Module):
    """Estimate, detect and decode; and go round again for frames that have a failed block.

    In a further round the decoder's soft bits are priors for the detector and pilots for the
    estimator. An uncoded frame has only the detector's own to offer.

    Args:
        estimator: see `argand.phy.estimation.fitting`.
        detector: see `argand.phy.detection`.
        rounds: the most further rounds for one frame.
        first_detector: a cheaper one for the first try, whose failures `detector` takes over.
    """

    def __init__(
        self,
        waveform: Waveform,
        estimator: nn.Module,
        detector: nn.Module,
        rounds: int = 0,
        first_detector: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.fitter, self.detector, self.rounds = (
            ChannelFitter(waveform, estimator),
            detector,
            rounds,
        )
        self.first_try: nn.Module = FirstTry(self.fitter, first_detector or detector)
        self.decoders: Any = nn.ModuleList(UserDecoder(user) for user in waveform.coded)

    @torch.no_grad()
    def forward(
        self, y: Tensor, allow: Allow = lambda frames: True, known: KnownChannel | None = None
    ) -> Reception:
        """y: [frame, rx, symbol, bin] complex over the layout's band, at any scale."""

        def fit(frames: Any) -> Fit:
            if known is None:
                return self.fitter(y[frames])
            return self.fitter.given(y[frames], _take(known, frames))

        rounds, every = torch.zeros(len(y), dtype=torch.int), slice(None)
        if self.rounds and not self.decoders and known is None and allow(len(y)):
            state = self._detect(fit(every), None, ())
            taken = self._settle(state, allow)
            *results, rounds = download([*state.detection, state.fit.snr_db(), taken])
            return reception_of(results, [], rounds)

        if known is None:
            detection, snr_db = self.first_try(y)
        else:
            given = fit(every)
            detection, snr_db = self.detector(self.fitter.observe(given)), given.snr_db()
        results = download([*detection, snr_db, *(own(detection.llr) for own in self.decoders)])
        decoded = self._check(results[4:])
        failed = np.flatnonzero(sum(~own.crc_ok.all(1) for own in decoded))
        if self.rounds and len(failed) and allow(len(failed)):
            earlier = []
            for words, (_, right) in zip(results[4:], decoded, strict=True):
                parts = words, words, torch.from_numpy(right)
                earlier.append(Decoding(*(own[failed].to(y.device) for own in parts)))
            state = self._detect(fit(failed), None, tuple(earlier))
            taken, better = self._mend(state, allow), [own.words for own in state.decodings]
            mended = download([*state.detection, state.fit.snr_db(), *better, taken])
            _put((*results, rounds), torch.from_numpy(failed), tuple(mended))
            decoded = self._check(results[4:])
        return reception_of(results, decoded, rounds)

    @torch.no_grad()
    def warm_up(self, antennas: int) -> None:
        """Run every stage, so that kernels compile now rather than while a live source waits."""
        silence = self.fitter.known.new_zeros(1, antennas, *self.fitter.known.shape[1:])
        self(silence)
        frames = 1
        while frames == 1 or (silence.is_cuda and frames * silence.numel() <= _LARGEST_BATCH):
            self(
                silence.repeat(frames, 1, 1, 1), lambda frames: False
            )  # a GPU has a graph for each
            frames *= 2

    def _check(self, words: list[Tensor]) -> list[Decoded]:
        return [own.coding.check(w.numpy()) for own, w in zip(self.decoders, words, strict=True)]

    def _settle(self, state: _State, allow: Allow) -> Tensor:
        """Update uncoded frames in place. Returns the rounds that each took.

        One round is all that helps, unless it finds other noise on the data than the pilots had.
        """
        rounds = torch.zeros(len(state.fit.y), dtype=torch.int, device=state.fit.y.device)
        frames = torch.arange(len(rounds), device=rounds.device)
        own = _take(state, frames)
        for number in range(self.rounds):
            before, own = own.fit.estimate.noise_cov, self._round(own, None)
            whiten = whitener(before)
            change = whiten @ (own.fit.estimate.noise_cov - before) @ whiten.mH
            going = power(change).sum((1, 2)).sqrt() > (_SETTLED if number else _SURPRISE)
            _put(state, frames, own)
            rounds[frames] += 1
            if number + 1 == self.rounds or not (count := int(going.sum())) or not allow(count):
                break
            frames, own = _take((frames, own), going)
        return rounds

    def _mend(self, state: _State, allow: Allow) -> Tensor:
        """Update the failed frames in place, until they decode or are stuck. Returns the rounds."""
        rounds = torch.zeros(len(state.fit.y), dtype=torch.int, device=state.fit.y.device)
        frames, own = torch.arange(len(rounds), device=rounds.device), state
        bits = sum(len(decoder.places) for decoder in self.decoders)
        doubt = torch.full((len(rounds),), torch.inf, device=rounds.device)
        for _ in range(self.rounds):
            failed = ~torch.cat([decoding.crc_ok for decoding in own.decodings], 1).all(1)
            if not failed.any():
                break
            frames, own, doubt = _take((frames, own, doubt), failed)
            prior = torch.zeros(own.detection.llr.shape, device=rounds.device)
            for decoder, decoding in zip(self.decoders, own.decodings, strict=True):
                decoder.feed_back(decoding, prior)
            left = bits - (prior / 2).tanh().square().sum((1, 2, 3))
            # A rise is movement too: it follows when a round has cured false confidence.
            hopeful = (left - doubt).abs() > _STUCK * left
            if not (count := int(hopeful.sum())) or not allow(count):
                break
            frames, own, doubt, prior = _take((frames, own, left, prior), hopeful)
            own = self._round(own, prior)
            _put(state, frames, own)
            rounds[frames] += 1
        return rounds

    def _round(self, state: _State, prior: Tensor | None) -> _State:
        _, error_var, llr = state.detection
        fit = self.fitter.refit(state.fit, llr if prior is None else llr + prior, error_var)
        return self._detect(fit, prior, state.decodings)

    def _detect(self, fit: Fit, prior: Tensor | None, earlier: tuple[Decoding, ...]) -> _State:
        detection = self.detector(self.fitter.observe(fit, prior))
        pairs = zip(self.decoders, earlier, strict=True)
        return _State(fit, detection, tuple(own.retry(detection.llr, old) for own, old in pairs))


def reception_of(results: list[Tensor], decoded: list[Decoded], rounds: Tensor) -> Reception:
    """`results` start with a detection's parts and the SNR."""
    symbols, error_var, llr = (part.movedim(-1, 1) for part in results[:3])
    return Reception(symbols, error_var, llr, decoded, results[3], rounds)


def _take(parts: _Parts, frames: Any) -> _Parts:
    """Index the first axis of every tensor in nested tuples."""
    taken = [
        _take(p, frames) if isinstance(p, tuple) else p[frames] if isinstance(p, Tensor) else p
        for p in parts
    ]
    make: Any = getattr(parts, "_make", tuple)
    return make(taken)


def _put(parts: _Parts, frames: Tensor, new: _Parts) -> None:
    for part, own in zip(parts, new, strict=True):
        if isinstance(part, tuple):
            _put(part, frames, own)
        elif isinstance(part, Tensor):
            part[frames] = own
