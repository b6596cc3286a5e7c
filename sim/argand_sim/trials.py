"""One receiver's errors on a batch of simulated frames."""

import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from argand.devices import choose_device
from argand.errors import about
from argand.kernels import compiled
from argand.models.user_code import load_classes
from argand.nn import power
from argand.phy.estimation.fitting import KnownChannel
from argand.phy.hardware.facts import FrameFacts
from argand.phy.turbo import Receiver, Reception
from argand.receivers import load_detector, load_receiver
from argand.waveform import Waveform
from argand.waveform.layout import MAX_STREAMS
from argand_sim.datasets.bits import data_bits
from argand_sim.datasets.flat import FlatRecipe, FlatSent, observation_of
from argand_sim.datasets.recipes import Recipe, Sent
from argand_sim.examples import Examples
from argand_sim.placing import CPU

METRICS = "nmse", "ser", "ber", "bler"
FLAT_METRICS = METRICS[1:]
TRUE_CHANNEL = "true-"
"""Starts the name of a receiver that is given the channel and the noise power."""


class Trial(ABC):
    """A receiver, and a way to score it."""

    device: torch.device

    @abstractmethod
    def __call__(self, sent: Any, seen: Examples, first_frame: int) -> tuple[np.ndarray, float]:
        """Its metrics [metric, frame] on these frames, and the CPU seconds that it took."""


class LinkTrial(Trial):
    """For OFDM frames. Its metrics are METRICS."""

    def __init__(self, receiver: Receiver, antennas: int, knows_channel: bool = False) -> None:
        self.device, self._receiver, self._knows_channel = receiver.device, receiver, knows_channel
        receiver.warm_up(antennas, known=knows_channel)

    def __call__(self, sent: Sent, seen: Examples, first_frame: int) -> tuple[np.ndarray, float]:
        receiver, (y, x, h, noise_power) = self._receiver, seen.to(self.device)
        assert h is not None and noise_power is not None
        facts = FrameFacts(np.arange(len(y)), range(first_frame, first_frame + len(y)))
        noise_cov = noise_power[:, None, None] * torch.eye(y.shape[1]).to(y)
        known = KnownChannel(h, None, noise_cov) if self._knows_channel else None
        start_s = time.process_time()
        result = receiver(y, known=known, facts=facts)
        cpu_s = time.process_time() - start_s
        estimate = h if known else receiver.fitter.estimator(y).h
        nmse = power(estimate - h).mean((1, 2, 3, 4)) / power(h).mean((1, 2, 3, 4))
        ser, _ = _uncoded_errors(result.llr.movedim(1, -1), data_bits(x.cpu(), receiver.waveform))
        payload_errors = _payload_errors(receiver.waveform, sent.payloads, result)
        return np.stack([nmse.numpy(force=True), ser, *payload_errors]), cpu_s


class FlatTrial(Trial):
    """For flat frames, whose channel and noise power every detector is given.

    Its metrics are FLAT_METRICS, and a block is a frame.
    """

    def __init__(self, detector: nn.Module, recipe: FlatRecipe, device: torch.device = CPU) -> None:
        self.device, self._constellation = device, recipe.constellation
        # A kernel's size grows as the cube of its streams, and more would compile for minutes.
        is_compiled = device == CPU and recipe.streams <= MAX_STREAMS
        self._detector = compiled(detector) if is_compiled else detector.to(device)
        sent = recipe.draw(1, rng := torch.Generator())
        with torch.no_grad():
            self(sent, sent.received(rng), 0)  # so that no measurement includes a compilation

    def __call__(
        self, sent: FlatSent, seen: Examples, first_frame: int
    ) -> tuple[np.ndarray, float]:
        observation = observation_of(seen.to(self.device), self._constellation)
        start_s = time.process_time()
        llr = self._detector(observation).llr.cpu()
        cpu_s = time.process_time() - start_s
        by_frame = llr[0].unflatten(-1, (len(sent.x), -1)).movedim(-2, 0)
        ser, ber = _uncoded_errors(by_frame, sent.bits.cpu())
        return np.stack([ser, ber, ber > 0]), cpu_s


def load_trials(
    recipe: Recipe | FlatRecipe,
    names: list[str],
    rounds: int | None = None,
    code: Path | None = None,
    device: str = "auto",
) -> list[Trial]:
    """Those of receivers or, for flat channels, of detectors. The rest are `evaluate`'s options."""
    classes = load_classes(code)
    if isinstance(recipe, FlatRecipe):
        place = choose_device(device)
        with about("with no waveform"):
            detectors = [load_detector(name.removeprefix(TRUE_CHANNEL), classes) for name in names]
        return [FlatTrial(detector, recipe, place) for detector in detectors]
    place, trials = choose_device(device, recipe.waveform), list[Trial]()
    for name in names:
        plain = name.removeprefix(TRUE_CHANNEL)
        knows_channel = plain != name
        if knows_channel and plain != "neural" and not plain.endswith(".safetensors"):
            load_detector(plain)  # for its error
            plain = f"ls-{plain}"  # the estimator is never called
        receiver = load_receiver(plain, recipe.waveform, place, rounds=rounds, user_classes=classes)
        trials.append(LinkTrial(receiver, recipe.antennas, knows_channel))
    return trials


def _uncoded_errors(llr: Tensor, bits: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The shares of wrong symbols and bits, from both as [frame, stream, bit, element]."""
    is_wrong = (llr.numpy() < 0) != bits.numpy()
    return is_wrong.any(2).mean((1, 2)), is_wrong.mean((1, 2, 3))


def _payload_errors(
    waveform: Waveform, payloads: list[bytes], result: Reception
) -> tuple[list, list]:
    """Each frame's shares of wrong bits and blocks, after any decoding."""
    decoded = waveform.decode(result.llr.numpy(), result.decoded)
    ber, bler = [], []
    for truth, users in zip(payloads, decoded, strict=True):
        # A payload whose header was lost is empty, and so gets half of its bits wrong.
        found = b"".join(user.data for user in users).ljust(len(truth), b"\0")
        wrong = np.bitwise_count(np.frombuffer(truth, np.uint8) ^ np.frombuffer(found, np.uint8))
        blocks = np.split(wrong, np.cumsum([len(user.data) for user in users[:-1]], dtype=int))
        ber.append(wrong.mean() / 8)
        bler.append(
            np.mean([b.any() or u.crc_ok is False for b, u in zip(blocks, users, strict=True)])
        )
    return ber, bler
