"""From synchronised grids to soft symbols, soft bits and decoded words."""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from argand.nn import power
from argand.phy.decoding import Decoding, UserDecoder
from argand.phy.detection import Detection
from argand.phy.fitting import Fit, Fitter
from argand.waveform import Waveform

_Parts = TypeVar("_Parts", bound=tuple[Any, ...])
_STUCK = 0.005  # a round that changes the decoder's doubt by less than this share is the last


class Reception(NamedTuple):
    """Data elements run symbol after symbol, and by rising frequency within each.

    Attributes:
        symbols: [frame, element, stream] complex; soft and unbiased.
        error_var: [frame, element, stream].
        llr: [frame, element, stream, bit]; the detector's, before the decoder.
        words: for each coded user, decoded LLRs [frame, block, column, z].
        h: [frame, rx, stream, symbol, bin]; the channel, on the input's scale.
        snr_db: [frame]; per stream and antenna.
        rounds: [frame]; how many further rounds each took.
    """

    symbols: Tensor
    error_var: Tensor
    llr: Tensor
    words: list[Tensor]
    h: Tensor
    snr_db: Tensor
    rounds: Tensor


class _State(NamedTuple):
    fit: Fit
    detection: Detection
    decodings: tuple[Decoding, ...]


class Receiver(nn.Module):
    """Estimate, detect and decode; and go round again for frames that have a failed block.

    In a further round the decoder's soft bits are priors for the detector and pilots for the
    estimator. An uncoded frame has only the detector's own to offer, and takes one such round.

    Args:
        estimator: see `argand.phy.fitting`.
        detector: see `argand.phy.detection`.
        rounds: the most further rounds for one frame.
    """

    def __init__(
        self, waveform: Waveform, estimator: nn.Module, detector: nn.Module, rounds: int = 0
    ) -> None:
        super().__init__()
        self.fitter, self.detector, self.rounds = Fitter(waveform, estimator), detector, rounds
        self.decoders: Any = nn.ModuleList(UserDecoder(user) for user in waveform.coded)

    @torch.no_grad()
    def forward(self, y: Tensor) -> Reception:
        """y: [frame, rx, symbol, bin] complex over the layout's band, at any scale."""
        fit = self.fitter(y)
        detection = self.detector(self.fitter.observe(fit))
        state = _State(fit, detection, tuple(decode(detection.llr) for decode in self.decoders))
        rounds = torch.zeros(len(y), dtype=torch.int, device=y.device)
        if self.decoders:
            self._mend(state, rounds)
        else:
            for _ in range(self.rounds):
                state, rounds = self._round(state, None), rounds + 1

        estimate, phase = state.fit.estimate, state.fit.phase
        noise = estimate.noise_cov.diagonal(dim1=1, dim2=2).real.mean(1)
        snr_db = 10 * (power(estimate.h[..., ::4, :]).mean((1, 2, 3, 4)) / noise + 1e-10).log10()
        h = estimate.h * (phase * power(y).mean((1, 2, 3), keepdim=True).sqrt())[:, None]
        symbols, error_var, llr = (part.movedim(-1, 1) for part in state.detection)
        words = [decoding.words for decoding in state.decodings]
        return Reception(symbols, error_var, llr, words, h, snr_db, rounds)

    @torch.no_grad()
    def warm_up(self, antennas: int) -> None:
        """Run every stage, so that kernels compile now rather than while a live source waits."""
        silence = self.fitter.known.new_zeros(1, antennas, *self.fitter.known.shape[1:])
        llr = self(silence).llr.movedim(1, -1)
        if self.rounds and self.decoders:
            self.detector(self.fitter.observe(self.fitter(silence), llr))

    def _mend(self, state: _State, rounds: Tensor) -> None:
        """Update the failed frames in place, until they decode or are stuck."""
        frames, own = torch.arange(len(rounds), device=rounds.device), state
        bits = sum(len(decoder.places) for decoder in self.decoders)
        doubt = torch.full((len(rounds),), torch.inf, device=rounds.device)
        for _ in range(self.rounds):
            failed = ~torch.cat([decoding.right for decoding in own.decodings], 1).all(1)
            if not failed.any():
                return
            frames, own, doubt = _take((frames, own, doubt), failed)
            prior = torch.zeros(own.detection.llr.shape, device=rounds.device)
            for decoder, decoding in zip(self.decoders, own.decodings, strict=True):
                decoder.feed_back(decoding, prior)
            left = bits - (prior / 2).tanh().square().sum((1, 2, 3))
            # A rise is movement too: it follows when a round has cured false confidence.
            if not (hopeful := (left - doubt).abs() > _STUCK * left).any():
                return
            frames, own, doubt, prior = _take((frames, own, left, prior), hopeful)
            own = self._round(own, prior)
            _put(state, frames, own)
            rounds[frames] += 1

    def _round(self, state: _State, prior: Tensor | None) -> _State:
        _, error_var, llr = state.detection
        fit = self.fitter.refit(state.fit, llr if prior is None else llr + prior, error_var)
        detection = self.detector(self.fitter.observe(fit, prior))
        pairs = zip(self.decoders, state.decodings, strict=True)
        return _State(fit, detection, tuple(decode(detection.llr, old) for decode, old in pairs))


def _take(parts: _Parts, frames: Tensor) -> _Parts:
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
