"""The compiled forms of the radios' model, on the CPU and on a GPU, against PyTorch's."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from numba.core import event

from argand.kernels.cpu.hardware.fitting import CompiledModel
from argand.models.weights import load_weights
from argand.phy.backend import Effort
from argand.phy.hardware.fitting import CLASSICAL, Fault, Frame, HardwareNetworks, Lesson, Purpose
from argand.phy.reference import TorchBackend
from argand.receivers import load_receiver, make_backend
from hardware_support import BURST, HOT, NR, frames_of, packets_from, radiated, through_air
from support import nr_waveform

FIRST = np.arange(1)
NARROW = nr_waveform(resource_blocks=1)
TONE = {"tone_db": -12, "tone_hz": 4e5, "tone_width_hz": 3e4}


def reference():
    networks = load_weights()
    hardware = HardwareNetworks(networks.amplifier, networks.beams)
    return TorchBackend(networks.estimator_for, networks.detector, "cpu", hardware)


@cache
def faulty_frames(waveform, antennas=2, interfered=False):
    """They have every fault, and an echo from past the prefix."""
    x = radiated(waveform, 30 if waveform is NARROW else 4, replace(HOT, backoff_db=3))
    x = x + 0.05 * np.roll(x, round(1.5 * waveform.layout.guard_samples), 0)
    faults = {"clip_db": 8, "linewidth_hz": 30} | (TONE if interfered else {})
    return frames_of(waveform, through_air(waveform, x, 30, "tdl-a", antennas, **faults))[0]


@contextmanager
def first_pass(backend, waveform, y):
    plan = backend.plan(waveform.format, y.shape[1])
    out = plan.outputs(1)
    with torch.no_grad(), plan.estimate(y.to(backend.device), None, out) as work:
        work.detect(FIRST, Effort.FULL)
        work.decode(FIRST, np.ones(1, bool))
        work.feed_back(FIRST)
        yield work, out


def assert_close(ours, theirs, most=1e-5):
    assert (ours.cpu() - theirs).norm() ** 2 < most * theirs.norm() ** 2


@pytest.mark.parametrize(
    ("waveform", "antennas", "interfered", "is_neural"),
    [
        (NR, 2, False, True),
        (BURST, 2, True, True),
        (BURST, 3, False, False),
        (NARROW, 4, False, True),
    ],
    ids=["nr", "interfered", "classical", "one block"],
)
def test_steps_equal_the_references(waveform, antennas, interfered, is_neural, device):
    frames, plain, layout = (
        faulty_frames(waveform, antennas, interfered),
        reference(),
        waveform.layout,
    )
    y = frames.grid[1:2]
    with first_pass(plain, waveform, y) as (work, out):
        inputs = work.channel(0), 2 * work.llr[0], out.error_var[0]
    rotations = torch.from_numpy(waveform.rotations([frames.number[1] or 0])[0])
    fits = []
    for backend in (make_backend(load_weights(), device), plain):
        networks, on = load_weights(), backend.device
        hardware = HardwareNetworks(networks.amplifier, networks.beams) if is_neural else CLASSICAL
        model = backend.make_hardware(layout, hardware).to(on)
        assert isinstance(model, CompiledModel) == (backend is not plain and device == "cpu")
        frame = Frame(backend.fitter(waveform.format), y[0].to(on), rotations.to(on), 0.13)
        fits.append((model.fit(frame, Lesson(~Fault.NONE)), on))

    (ours, _), (theirs, _) = fits
    for purpose in (Purpose.EXAMINE, Purpose.RECALL, Purpose.ITERATE):
        seen = []
        for fit, on in fits:
            channel, llr, error_var = inputs
            with torch.no_grad():
                channel = channel._make(part.to(on) for part in channel)
                fit.step(channel, llr.to(on), error_var.to(on), purpose)
                seen.append(fit.observe(None))
        assert ours.nats == pytest.approx(theirs.nats, rel=0.01, abs=0.05)
        assert ours.is_improving == theirs.is_improving
        assert_close(ours.cleaned.cpu() - y[0], theirs.cleaned - y[0], 1e-4)
        for part in ("y", "h", "noise_var"):
            assert_close(getattr(seen[0], part), getattr(seen[1], part))
    assert (theirs.nats[Fault.INTERFERER] > 0) == interfered
    assert min(theirs.nats[fault] for fault in (Fault.TRANSMITTER, Fault.CONVERTER)) > 1


@pytest.mark.parametrize("waveform", [NR, BURST], ids=["nr", "burst"])
def test_a_workspace_gives_its_channel_and_takes_other_grids(waveform, device):
    y, channels = 40 * faulty_frames(waveform).grid[1:2], []
    for backend in (make_backend(load_weights(), device), reference()):
        with first_pass(backend, waveform, y) as (work, _):
            first = work.channel(0)
            work.replace_grids(FIRST, 1.05 * y.to(backend.device))
            work.refit(FIRST, np.zeros(1, bool))
            channels.append([*first, *work.channel(0)])
    for ours, theirs, most in zip(*channels, 2 * [1e-4, 0.02, 2e-3], strict=True):
        assert_close(ours, theirs, most)
    before, _, _, after, _, _ = channels[0]
    assert after.cpu().norm() / before.cpu().norm() == pytest.approx(1.05, abs=0.02)


def test_a_gpu_decodes_a_hot_amplifier_as_the_cpu_does(gpu):
    frames = frames_of(NR, through_air(NR, radiated(NR, 9, replace(HOT, backoff_db=-1)), 24))
    ours, theirs = (
        packets_from(NR, frames, load_receiver("neural", NR, on, packets_only=True))
        for on in (gpu, "cpu")
    )
    assert [p.payload for p in ours] == [p.payload for p in theirs]
    assert all(p.crc_ok for p in ours) and ours[0].rounds > ours[-1].rounds


def test_nothing_compiles_after_a_warm_up():
    receiver = load_receiver("neural", BURST, packets_only=True)
    frames = [faulty_frames(BURST, 2, interfered) for interfered in (False, True)]
    frames += frames_of(BURST, through_air(BURST, radiated(BURST, 20, HOT), 24))
    receiver.warm_up(2)
    with event.install_recorder("numba:compiler_lock") as recorder:
        packets = packets_from(BURST, frames, receiver)
    assert not recorder.buffer and packets[-1].crc_ok
