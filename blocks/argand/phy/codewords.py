"""One user's codeword in the turbo loop: from the patches' soft bits to its decoder, and back.

With transform precoding, a user sends X = DFT(x) on each symbol. A linear detector gives X + e,
where e has the variance v on each subcarrier. If the decoder expects x to be m with the mean
variance q, what the subcarriers add to that is (Tuechler and Hagenauer, 2001)

    r = m + IDFT(w (X + e - DFT(m))) / mean(w),    w = 1 / (q + v),

which is x in noise of the variance 1 / mean(w) - q.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from argand.phy.backend import Backend, Workspace
from argand.phy.decoding import CombiningDecoder
from argand.phy.detection import Detection, Observation
from argand.phy.detection.soft_bits import DECISION_SHARPNESS, soft_symbols
from argand.waveform import UserFormat
from argand.waveform.joint import Codeword, Share

ONLY_FRAME = np.zeros(1, np.intp)
_LEAST_NOISE = 1e-6


class Sender(NamedTuple):
    """What a receiver is told of one user.

    Attributes:
        seed: of its scrambling.
        offset: its carrier offset in the grids, in subcarriers.
        earlier: [block, bit of a word]; the soft buffer of its block's earlier transmissions.
    """

    codeword: Codeword
    seed: int
    offset: float = 0.0
    earlier: np.ndarray | None = None


class CodewordDecoder:
    """For one frame, whose patches' workspaces write to `outputs`.

    Attributes:
        has_passed: its block is decoded.
    """

    def __init__(
        self,
        backend: Backend,
        sender: Sender,
        shares: Sequence[Share],
        outputs: Sequence[Detection],
    ) -> None:
        self.codeword = codeword = sender.codeword
        self.shares, self._outputs = shares, outputs
        self._backend, self._seed = backend, sender.seed
        block, earlier = codeword.block, sender.earlier
        if earlier is not None:
            block = replace(block, least_columns=earlier.shape[1] // block.ldpc.z)
        # Most codewords are just a patch's streams, which a decoder can read where they lie.
        is_whole = shares[0].elements is None
        self._is_in_place = is_whole and not (codeword.control or codeword.spread_bins)
        streams = shares[0].streams if self._is_in_place else range(block.layers)
        seed = None if codeword.control else sender.seed
        user = UserFormat(streams, codeword.constellation, block, seed)
        self.decoder = cast(CombiningDecoder, backend.decoder(user, 1))
        if earlier is not None:
            never_sent = block.columns * block.ldpc.z - earlier.shape[1]
            self.decoder.combine(np.pad(earlier, [(0, 0), (0, never_sent)])[None])
        self._prior: np.ndarray | None = None  # [layer, bit, element]
        self._despread: Detection | None = None
        self.has_passed = False

    def note_detection(self) -> None:
        """The patches' outputs have changed."""
        self._despread = None

    def decode(self, patient: np.ndarray) -> None:
        """As `UserDecoder.decode`."""
        if self.has_passed:
            return
        if self._is_in_place:
            self.decoder.decode(ONLY_FRAME, self._outputs[self.shares[0].patch].llr, patient)
        else:
            llr = self.llr()
            llr = self.codeword.block_llr(llr, self._seed) if self.codeword.control else llr
            self.decoder.decode(ONLY_FRAME, _batch(llr), patient)
        self.has_passed = all(self.decoder.crc_ok[0].tolist())

    def feed_back(self, patches: Sequence[Workspace]) -> float:
        """Give the patches its priors. Returns the sum of their doubt."""
        if self._is_in_place:
            return float(self.decoder.feed_back(ONLY_FRAME, patches[self.shares[0].patch].prior)[0])
        block = self.codeword.block
        prior = np.zeros((block.layers, block.bits_per_symbol, block.symbols), np.float32)
        doubt = float(self.decoder.feed_back(ONLY_FRAME, _batch(prior))[0])
        self._prior = self.codeword.prior(prior, self._seed) if self.codeword.control else prior
        for share in () if self.codeword.spread_bins else self.shares:
            target = patches[share.patch].prior.numpy()[0, _streams(share), : block.bits_per_symbol]
            _scatter(self._prior, share, target)
        return doubt

    def assume(self, patches: Sequence[Workspace], elements: Sequence[int]) -> None:
        """With transform precoding, tell refits what was sent. `elements` are the patches'."""
        if not self.codeword.spread_bins:
            return
        prior = 0 if self._prior is None else self._prior
        mean, variance = self._on_subcarriers(DECISION_SHARPNESS * self.llr() + prior)[1:]
        for share in self.shares:
            parts = [np.zeros((1, elements[share.patch]), part.dtype) for part in (mean, variance)]
            _scatter(mean.reshape(1, -1), share, parts[0])
            _scatter(np.broadcast_to(variance, mean.shape).reshape(1, -1), share, parts[1])
            patches[share.patch].assume(share.streams.start, *map(torch.from_numpy, parts))

    def show_despread(self) -> None:
        """With transform precoding, put its own symbols in place of the patches' last ones."""
        if self.codeword.spread_bins:
            for share, name in product(self.shares, ("symbols", "error_var")):
                target = getattr(self._outputs[share.patch], name).numpy()[0, _streams(share)]
                _scatter(getattr(self._despread_detection(), name).numpy()[0], share, target)

    def control(self) -> dict[str, np.ndarray | None]:
        """As `Codeword.decode_control`, from the last detection."""
        if not self.codeword.control:
            return {}
        return self.codeword.decode_control(self.llr(), self._seed)

    def symbols(self) -> tuple[np.ndarray, np.ndarray]:
        """The last detection's, and their error variances: each [layer, element]."""
        if self.codeword.spread_bins:
            symbols, error_var, _ = self._despread_detection()
            return symbols[0].numpy(), error_var[0].numpy()
        return self._gather("symbols"), self._gather("error_var")

    def llr(self) -> np.ndarray:
        """The last detection's: [layer, bit, element]."""
        if self.codeword.spread_bins:
            return self._despread_detection().llr[0].numpy()
        return self._gather("llr")

    def _gather(self, name: str) -> np.ndarray:
        """One of the patches' outputs, on this codeword's own elements."""
        bits = (slice(self.codeword.block.bits_per_symbol),) * (name == "llr")
        parts = [
            getattr(self._outputs[share.patch], name).numpy()[0, _streams(share), *bits]
            for share in self.shares
        ]
        if self.shares[0].elements is None:
            return parts[0][..., : self.codeword.elements]
        whole = np.empty((*parts[0].shape[:-1], self.codeword.elements), parts[0].dtype)
        for share, part in zip(self.shares, parts, strict=True):
            whole[..., share.elements] = part.take(share.places, -1)
        return whole

    def _despread_detection(self) -> Detection:
        if self._despread is None:
            bins = self.codeword.spread_bins
            seen, error_var = (self._gather(n).reshape(-1, bins) for n in ("symbols", "error_var"))
            mean, spread_mean, doubt = self._on_subcarriers(self._prior)
            weight = 1 / (doubt + error_var)
            total = weight.mean(1, keepdims=True)
            symbols = mean + np.fft.ifft(weight * (seen - spread_mean), norm="ortho") / total
            noise_var = np.maximum(1 / total - doubt, _LEAST_NOISE).repeat(bins)
            y = _batch(symbols.reshape(1, -1))
            prior = None if self._prior is None else _batch(self._prior)
            own = [self.codeword.constellation]
            flat = Observation(y, torch.ones_like(y[None]), _batch(noise_var), own, prior)
            self._despread = self._backend.detect(flat)
        return self._despread

    def _on_subcarriers(self, llr: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Soft symbols [symbol, bin], their DFT, and its variance [symbol, 1]."""
        if llr is None:
            nothing = np.zeros((1, 1), np.complex64)
            return nothing, nothing, np.ones((1, 1), np.float32)
        moments = soft_symbols(_batch(llr), [self.codeword.constellation])
        mean, variance = (part.numpy().reshape(-1, self.codeword.spread_bins) for part in moments)
        return mean, self.codeword.spread(mean), variance.mean(1, keepdims=True)


def _batch(values: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values)[None])


def _streams(share: Share) -> slice:
    return slice(share.streams.start, share.streams.stop)


def _scatter(own: np.ndarray, share: Share, target: np.ndarray) -> None:
    """Put values on a codeword's elements onto a patch's."""
    if share.elements is None:
        target[..., : own.shape[-1]] = own
    else:
        target[..., share.places] = own.take(share.elements, -1)
