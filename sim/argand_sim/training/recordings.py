"""Frames from the air, labelled by their own CRCs."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator

from argand.errors import ArgandError
from argand.io.sigmf.source import SigmfSource
from argand.models.networks import Networks
from argand.nn import bit_cross_entropy
from argand.phy.turbo import Receiver
from argand.receivers import ROUNDS, make_backend
from argand.stream import Frames
from argand.stream.receiving import Deframer, Equaliser, synchroniser_for
from argand.waveform import load_waveform
from argand_sim.datasets.bits import bit_signs
from argand_sim.examples import Examples, Picked

_MAX_VALUES = 2**26  # of grids in memory; the rest of a long recording is not read
_HELD_OUT = 0.25
_LEAST_LABELLED = 5
_BATCH_VALUES = 2**18


class Score(NamedTuple):
    """A receiver's results on the held-out frames.

    Cross-entropy and symbol errors are those of the first pass, on the frames that have labels. The
    rest cover all frames: how many decode at the first pass, how many the default receiver decodes,
    and the mean of its turbo iterations.
    """

    bit_cross_entropy: float
    symbol_error_rate: float
    decoded_at_once: int
    decoded: int
    rounds: float
    frames: int


class LabelledRecordings:
    """Training frames from recordings, with x re-encoded from payloads that pass every CRC.

    The last quarter of the frames is held out: neighbours share a channel, so a random choice would
    leak.
    """

    def __init__(self, paths: list[str], waveform: str, networks: Networks) -> None:
        if not paths:
            raise ArgandError("--waveform goes with recordings to fine-tune on, and none is named")
        self.about = {"waveform": waveform}
        sources = [SigmfSource([path]).warn() for path in paths]
        self.waveform = link = load_waveform(waveform, sources[0].sample_rate_hz)
        link.require_fixed_format("argand train")
        if sources[0].antennas < link.layout.streams:
            raise ArgandError(
                f"{paths[0]} has fewer antennas than the waveform's {link.layout.streams} streams; "
                "join recordings of single antennas with argand record first"
            )
        if len({source.antennas for source in sources}) > 1:
            raise ArgandError("the recordings differ in their number of antennas")
        receiver = Equaliser(self._receiver(networks, ROUNDS))
        batches: list[Frames] = []
        sent = []
        labelled = []
        self._numbers: list[int] = []
        for frames in (batch for source in sources for batch in synchroniser_for(link).run(source)):
            packets = next(Deframer(link).process(next(receiver.process(frames))))
            if packets[0].crc_ok is None:
                raise ArgandError("this waveform has no CRC, so its frames cannot label themselves")
            users = len(link.user_streams)
            for frame_packets in (packets[n : n + users] for n in range(0, len(packets), users)):
                labelled.append(all(packet.crc_ok for packet in frame_packets))
                self._numbers.append(frame_packets[0].frame or 0)
                payload = b"".join(packet.payload for packet in frame_packets)
                symbols = link.encode([payload], self._numbers[-1])
                sent.append(link.layout.fill(symbols)[0, ..., link.layout.band].copy())
            batches.append(frames)
            if len(sent) * frames.grid[0].numel() > _MAX_VALUES:
                break
        self._split = round((1 - _HELD_OUT) * len(sent))
        good = np.flatnonzero(labelled)
        self.training, self.held_out = (
            torch.from_numpy(indices)
            for indices in (good[good < self._split], good[good >= self._split])
        )
        if min(len(self.training), len(self.held_out)) < _LEAST_LABELLED:
            raise ArgandError(
                f"{len(good)} of {len(sent)} frames passed their CRC; fine-tuning needs "
                f"{_LEAST_LABELLED} in the first three quarters and {_LEAST_LABELLED} in the last"
            )
        self.examples = Examples(
            torch.cat([batch.grid for batch in batches]), torch.from_numpy(np.stack(sent))
        )
        ends = np.cumsum([len(batch.sample) for batch in batches]).tolist()
        self._held_out_batches = [
            batch.take(slice(self._split - end, None))
            for batch, end in zip(batches, ends, strict=True)
            if end > self._split
        ]

    def pick(self, count: int, rng: Generator, held_out: bool) -> Picked:
        """Choose `count` random labelled frames, from the held-out quarter or from the rest."""
        frames = self.held_out if held_out else self.training
        chosen = frames[torch.randint(len(frames), (count,), generator=rng).cpu()]
        return Picked(self.examples.take(chosen), [self._numbers[n] for n in chosen.tolist()])

    def score(self, networks: Networks) -> Score:
        """Receive the held-out frames with these networks."""
        receiver = self._receiver(networks, 0)
        link = self.waveform
        every = torch.arange(self._split, len(self.examples.y))
        decoded = 0
        losses = []
        errors = []
        for frames in every.split(max(1, _BATCH_VALUES // self.examples.y[0].numel())):
            y, x, _, _ = self.examples.take(frames)
            result = receiver(y)
            x = receiver.fitter.data(x)
            payloads = link.decode(result.llr.numpy(), result.decoded)
            decoded += sum(all(user.crc_ok for user in frame) for frame in payloads)
            signs = bit_signs(x, link.constellations).movedim(-1, 1)
            for n in torch.isin(frames, self.held_out).nonzero()[:, 0]:
                losses.append(bit_cross_entropy(result.llr[n], signs[n]).item())
                errors.append(np.mean(link.nearest(result.symbols[n].numpy()) != x[n].T.numpy()))
        first_pass = float(np.mean(losses)), float(np.mean(errors)), decoded
        return Score(*first_pass, *self._by_default(networks), len(every))

    def _by_default(self, networks: Networks) -> tuple[int, float]:
        """The frames that `argand receive` would decode, and their mean of turbo iterations."""
        equaliser = Equaliser(self._receiver(networks, ROUNDS, packets_only=True))
        decoded, rounds = 0, []
        for symbols in equaliser.run(self._held_out_batches):
            payloads = self.waveform.decode(symbols.llr, symbols.decoded)
            decoded += sum(all(user.crc_ok for user in frame) for frame in payloads)
            rounds += symbols.rounds
        return decoded, float(np.mean(rounds))

    def _receiver(self, networks: Networks, rounds: int, packets_only: bool = False) -> Receiver:
        snapshot = copy.deepcopy(networks).cpu().eval()
        return Receiver(self.waveform, make_backend(snapshot), rounds, packets_only)
