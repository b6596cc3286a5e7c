"""Estimation, detection and decoding as blocks of their own, to be replaced or run elsewhere.

Nothing flows back between blocks, so these take one pass. `Equaliser` is all three in a loop.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from argand.fec import Decoded
from argand.phy.backend import Backend, Effort
from argand.phy.transfers import upload
from argand.phy.turbo import Receiver, Reception, measure_snr_db
from argand.runtime.block import Block
from argand.runtime.items import Frames, Symbols
from argand.runtime.load import LoadShedder
from argand.stream.receiving import Deframer, placed_frames, symbols_of
from argand.waveform import FrameFormat, Waveform


class _Stage(Block):
    backlog = 2

    def __init__(self, receiver: Receiver, load: LoadShedder) -> None:
        self.receiver, self.load = receiver, load
        self.max_delay_s = load.max_delay_s


class Estimator(_Stage):
    """`Frames` -> the same, with the channel that the receiver's estimator finds.

    That is zero outside the frames' allocation.
    """

    def process(self, item: Frames) -> Iterator[Frames]:
        if self.load.allows_frames(item.arrived_s):
            receiver = self.receiver
            frame_format = item.format or receiver.waveform.format
            grid, _ = placed_frames(item, receiver.device)
            window = receiver.window(frame_format)
            with torch.inference_mode():
                found = receiver.backend.fitter(frame_format).export(grid[window])
            assert found.error_var is not None
            h, error_var = (
                part.new_zeros(*part.shape[:-2], *grid.shape[2:])
                for part in (found.h, found.error_var)
            )
            h[window], error_var[window] = found.h, found.error_var
            yield replace(item, channel=h, channel_var=error_var, noise_cov=found.noise_cov)


class Detector(_Stage):
    """`Frames` with a channel -> `Symbols` that are not yet decoded."""

    def process(self, item: Frames) -> Iterator[Symbols]:
        if self.load.allows_frames(item.arrived_s):
            receiver = self.receiver
            frame_format = item.format or receiver.waveform.format
            grid, known = placed_frames(item, receiver.device)
            assert known, "only estimates are wired to a detector"
            window = receiver.window(frame_format)
            plan = receiver.backend.plan(frame_format, grid.shape[1], known=True)
            out, rounds = plan.outputs(len(grid)), torch.zeros(len(grid), dtype=torch.int)
            with torch.no_grad(), plan.estimate(grid[window], known.within(window), out) as work:
                work.detect(np.arange(len(grid)), Effort.FULL)
                result = Reception.of(out, [], measure_snr_db(work, frame_format.layout), rounds)
            result = result._replace(channel=known.h if receiver.keeps_channel else None)
            yield symbols_of(item, result, receiver.waveform)


class Decoder(Deframer):
    """`Symbols` -> packets. It runs the channel decoder first, unless an equaliser has."""

    def __init__(self, waveform: Waveform, backend: Backend) -> None:
        super().__init__(waveform)
        self._backend = backend

    def warm_up(self) -> None:
        """Decode a silent frame, so that kernels compile now."""
        self._decode(self.waveform.format, torch.zeros(1, *self.waveform.format.llr_shape))

    def process(self, item: Symbols) -> Iterator[list]:
        frame_format = item.format or self.waveform.format
        if frame_format.coded_users and not item.decoded:
            llr = torch.from_numpy(item.llr).movedim(1, -1).float().contiguous()
            item = replace(item, decoded=self._decode(frame_format, llr))
        return super().process(item)

    def _decode(self, frame_format: FrameFormat, llr: torch.Tensor) -> list[Decoded]:
        llr = upload(llr, self._backend.device)
        decoders = [self._backend.decoder(user, len(llr)) for user in frame_format.coded_users]
        for decoder in decoders:
            decoder.decode(np.arange(len(llr)), llr, np.ones(len(llr), bool))
        return [decoder.decoded() for decoder in decoders]
