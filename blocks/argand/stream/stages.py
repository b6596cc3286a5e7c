"""Estimation, detection and decoding as blocks of their own, to be replaced or run elsewhere.

Nothing flows back between blocks, so these take one pass. `Equaliser` is all three in a loop.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from argand.kernels import placed
from argand.phy.decoding.transport import UserDecoder
from argand.phy.transfers import download, upload
from argand.phy.turbo import Receiver, reception_of
from argand.runtime.block import Block
from argand.runtime.items import Frames, Symbols
from argand.runtime.load import LoadShedder
from argand.stream.receiving import Deframer, placed_frames, symbols_of
from argand.waveform import Waveform


class _Stage(Block):
    backlog = 2

    def __init__(self, receiver: Receiver, load: LoadShedder) -> None:
        self.receiver, self.load, self.max_delay_s = receiver, load, load.max_delay_s
        self.device = receiver.fitter.known.device


class Estimator(_Stage):
    """`Frames` -> the same, with the channel that the receiver's estimator finds."""

    def process(self, item: Frames) -> Iterator[Frames]:
        if self.load.allows_frames(item.arrived_s):
            with torch.inference_mode():
                h, var, noise = self.receiver.fitter.export(placed_frames(item, self.device)[0])
            yield replace(item, channel=h, channel_var=var, noise_cov=noise)


class Detector(_Stage):
    """`Frames` with a channel -> `Symbols` that are not yet decoded."""

    def process(self, item: Frames) -> Iterator[Symbols]:
        if self.load.allows_frames(item.arrived_s):
            fitter, (grid, known) = self.receiver.fitter, placed_frames(item, self.device)
            assert known, "only estimates are wired to a detector"
            with torch.inference_mode():
                fit = fitter.given(grid, known)
                results = download([*self.receiver.detector(fitter.observe(fit)), fit.snr_db()])
            yield symbols_of(
                item, reception_of(results, [], torch.zeros(len(grid), dtype=torch.int))
            )


class Decoder(Deframer):
    """`Symbols` -> packets. It runs the LDPC decoder first, unless an equaliser has."""

    def __init__(self, waveform: Waveform, device: torch.device) -> None:
        super().__init__(waveform)
        self._decoders = placed(nn.ModuleList(map(UserDecoder, waveform.coded)), device)
        self._device = device

    def warm_up(self) -> None:
        layout, bits = self.waveform.layout, max(own.bits for own in self.waveform.constellations)
        for decoder in self._decoders:
            decoder(torch.zeros(1, layout.streams, bits, layout.data_elements, device=self._device))

    def process(self, item: Symbols) -> Iterator[list]:
        if self.waveform.coded and not item.decoded:
            llr = upload(torch.from_numpy(item.llr).movedim(1, -1), self._device)
            words = download([decoder(llr) for decoder in self._decoders])
            pairs = zip(self.waveform.coded, words, strict=True)
            item = replace(item, decoded=[user.coding.check(own.numpy()) for user, own in pairs])
        return super().process(item)
