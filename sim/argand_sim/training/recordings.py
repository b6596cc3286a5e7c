"""Frames from the air, labelled by their own CRCs."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator

from argand.errors import ArgandError
from argand.io.sigmf.source import SigmfSource
from argand.kernels import compiled
from argand.models.networks import Networks
from argand.nn import bit_cross_entropy
from argand.phy.turbo import Receiver
from argand.receivers import ROUNDS
from argand.stream.receiving import Deframer, Equaliser, synchroniser_for
from argand.waveform import load_waveform
from argand_sim.examples import Examples
from argand_sim.training.losses import bit_signs

_MAX_VALUES = 2**26  # of grids in memory; the rest of a long recording is not read
_HELD_OUT = 0.25
_LEAST_LABELLED = 5
_BATCH_VALUES = 2**18


class Score(NamedTuple):
    """At the first try: over held-out frames that have labels, and then over all of them."""

    bit_cross_entropy: float
    symbol_error_rate: float
    frames_decoded: int
    frames: int


class LabelledRecordings:
    """What was sent is rebuilt from the payloads of frames that pass every CRC.

    The last quarter of the frames is held out: neighbours share a channel, so a random choice
    would leak.
    """

    def __init__(self, paths: list[str], waveform: str, networks: Networks) -> None:
        sources = [SigmfSource([path]) for path in paths]
        self.waveform = link = load_waveform(waveform, sources[0].sample_rate_hz)
        if sources[0].antennas < link.layout.streams:
            raise ArgandError(
                f"{paths[0]} has fewer antennas than the waveform's {link.layout.streams} streams; "
                "join recordings of single antennas with argand record first"
            )
        if len({source.antennas for source in sources}) > 1:
            raise ArgandError("the recordings differ in their number of antennas")
        receiver = Equaliser(self._receiver(networks, ROUNDS))
        grids, sent, labelled = [], [], []
        for frames in (own for source in sources for own in synchroniser_for(link).run(source)):
            packets = next(Deframer(link).process(next(receiver.process(frames))))
            if packets[0].crc_ok is None:
                raise ArgandError("this waveform has no CRC, so its frames cannot label themselves")
            users = len(link.user_streams)
            for own in (packets[n : n + users] for n in range(0, len(packets), users)):
                labelled.append(all(packet.crc_ok for packet in own))
                symbols = link.encode(
                    [b"".join(packet.payload for packet in own)], own[0].frame or 0
                )
                sent.append(link.layout.fill(symbols)[0, ..., link.layout.band].copy())
            grids.append(frames.grid)
            if len(sent) * frames.grid[0].numel() > _MAX_VALUES:
                break
        self._split, good = round((1 - _HELD_OUT) * len(sent)), np.flatnonzero(labelled)
        self.training, self.held_out = (
            torch.from_numpy(own) for own in (good[good < self._split], good[good >= self._split])
        )
        if min(len(self.training), len(self.held_out)) < _LEAST_LABELLED:
            raise ArgandError(
                f"{len(good)} of {len(sent)} frames passed their CRC; fine-tuning needs "
                f"{_LEAST_LABELLED} in the first three quarters and {_LEAST_LABELLED} in the last"
            )
        self.examples = Examples(torch.cat(grids), torch.from_numpy(np.stack(sent)))

    def pick(self, count: int, rng: Generator, held_out: bool) -> Examples:
        frames = self.held_out if held_out else self.training
        return self.examples.take(frames[torch.randint(len(frames), (count,), generator=rng)])

    def score(self, networks: Networks) -> Score:
        receiver, link = self._receiver(networks, 0), self.waveform
        every, decoded, losses, errors = torch.arange(self._split, len(self.examples.y)), 0, [], []
        for frames in every.split(max(1, _BATCH_VALUES // self.examples.y[0].numel())):
            y, x, _, _ = self.examples.take(frames)
            result, x = receiver(y), receiver.fitter.data(x)
            payloads = link.decode(result.llr.numpy(), result.decoded)
            decoded += sum(all(own.crc_ok for own in frame) for frame in payloads)
            signs = bit_signs(x, link.constellations).movedim(-1, 1)
            for n in torch.isin(frames, self.held_out).nonzero()[:, 0]:
                losses.append(bit_cross_entropy(result.llr[n], signs[n]).item())
                errors.append(np.mean(link.nearest(result.symbols[n].numpy()) != x[n].T.numpy()))
        return Score(float(np.mean(losses)), float(np.mean(errors)), decoded, len(every))

    def _receiver(self, networks: Networks, rounds: int) -> Receiver:
        own = copy.deepcopy(networks).cpu().eval()
        return compiled(
            Receiver(self.waveform, own.estimator_for(self.waveform.layout), own.detector, rounds)
        )
