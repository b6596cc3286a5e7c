"""The turbo loop's model of the radios: what it decodes, and what it leaves alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from matplotlib.image import imread

from argand.kernels.cpu.hardware.fitting import CompiledModel
from argand.models.weights import load_weights
from argand.nn import nmse
from argand.phy.estimation.beams import BeamRefiner
from argand.phy.hardware.amplifier import AmplifierPolynomial
from argand.phy.hardware.fitting import HardwareFit
from argand.phy.hardware.radios import Radios
from argand.phy.hardware.transmitter import CURVE_AMPLITUDES
from argand.receivers import load_receiver
from argand.stream.receiving import Equaliser
from argand.waveform import BurstWaveform, GridWaveform, NrUser
from argand_sim.radio.amplifiers import TransmitterFaults
from argand_sim.training.arrays import random_site
from hardware_support import (
    BURST,
    BURST_SETTINGS,
    HOT,
    LINEAR,
    NR,
    delivered,
    frames_of,
    packets_from,
    radiated,
    through_air,
)
from scenes import default_receiver
from support import argand, nr_waveform, payload_of, read_packets

FRAMES = 6
TRANSMITTERS = {
    "rapp": HOT,
    "saleh": TransmitterFaults(amplifier="saleh", backoff_db=-1, am_pm_deg=25),
    "memory": TransmitterFaults(amplifier="memory-polynomial", backoff_db=0, memory=0.4),
    "image and leakage": replace(LINEAR, image_db=-14, leakage_db=-15),
}


@pytest.fixture
def without_model(monkeypatch):
    """Called, it makes every later frame pass its examination."""

    def switch_off():
        monkeypatch.setattr(Radios, "examine", lambda self, frames: np.zeros(len(frames), bool))
        monkeypatch.setattr(Radios, "learn", lambda self: {})

    return switch_off


def assert_needs_model(waveform, air, without_model):
    frames = frames_of(waveform, air)
    assert len(delivered(waveform, packets_from(waveform, frames))) == FRAMES
    without_model()
    assert len(delivered(waveform, packets_from(waveform, frames))) <= FRAMES // 3


@pytest.mark.parametrize("name", TRANSMITTERS)
@pytest.mark.parametrize("waveform", [NR, BURST], ids=["nr", "burst"])
def test_a_faulty_transmitter_decodes(waveform, name, without_model):
    air = through_air(waveform, radiated(waveform, FRAMES, TRANSMITTERS[name]), 22)
    assert_needs_model(waveform, air, without_model)


@pytest.mark.parametrize("fault", [{"clip_db": 1.5}, {"linewidth_hz": 2000}], ids=str)
def test_a_faulty_receiver_decodes(fault, without_model):
    air = through_air(BURST, radiated(BURST, FRAMES, LINEAR), 22, **fault)
    assert_needs_model(BURST, air, without_model)


def test_pytorch_takes_over_from_kernels_that_lack_the_fft(without_model, monkeypatch):
    monkeypatch.setattr(CompiledModel, "takes", lambda layout: False)
    waveform = BurstWaveform(**BURST_SETTINGS, data_symbols=8)
    assert "PyTorch" in default_receiver(waveform).backend.describe_hardware(waveform.layout)
    air = through_air(waveform, radiated(waveform, FRAMES, HOT), 22)
    assert_needs_model(waveform, air, without_model)


def test_uncoded_frames_gain_too(without_model):
    waveform = GridWaveform(layout=BURST.layout, modulation="qam16", sample_rate_hz=1e7)
    frames = frames_of(waveform, through_air(waveform, radiated(waveform, FRAMES, HOT), 25))

    def bit_errors():
        pairs = zip(
            packets_from(waveform, frames), map(payload_of(waveform), range(FRAMES)), strict=True
        )
        return sum(
            (int.from_bytes(p.payload) ^ int.from_bytes(sent)).bit_count() for p, sent in pairs
        )

    errors = bit_errors()
    without_model()
    assert errors < bit_errors() / 10


@pytest.mark.parametrize("scale", [1e-10, 1e10])
def test_scale_phase_and_antenna_order_change_nothing(scale):
    (frames,) = frames_of(NR, through_air(NR, radiated(NR, FRAMES, HOT), 22))
    turned = replace(
        frames, grid=scale * frames.grid.flip(1) * torch.tensor([1j, -1])[:, None, None]
    )
    plain, other = (packets_from(NR, [each]) for each in (frames, turned))
    assert [(p.payload, p.rounds) for p in other] == [(p.payload, p.rounds) for p in plain]


@pytest.mark.parametrize("grid", [0, 1], ids=["silence", "a dead antenna"])
def test_frames_with_nothing_to_fit_fail_cleanly(grid):
    (frames,) = frames_of(NR, through_air(NR, radiated(NR, FRAMES, HOT), 22))
    frames.grid[:, grid:] = 0
    assert not delivered(NR, packets_from(NR, [frames]))


@pytest.mark.parametrize("scale", [0, 1e-19, 1e25])
def test_a_frame_out_of_all_range_does_no_harm_to_later_ones(scale):
    x = radiated(BURST, 8, replace(HOT, backoff_db=2))
    x += 0.2 * np.roll(x, 2 * BURST.layout.guard_samples, 0)
    (frames,) = frames_of(BURST, through_air(BURST, x, 30, antennas=3))
    packets = packets_from(BURST, [frames, replace(frames, grid=scale * frames.grid), frames])
    assert [packet.crc_ok for packet in packets[:8] + packets[-8:]] == [True] * 16


def test_grids_may_be_in_double_precision_or_lazily_conjugated():
    (frames,) = frames_of(BURST, through_air(BURST, radiated(BURST, 2, HOT), 22))
    for y in (frames.grid.to(torch.cdouble), frames.grid.conj_physical().conj()):
        assert default_receiver(BURST)(y).passed.all()


def test_clean_frames_that_decode_are_never_modelled(monkeypatch):
    frames = frames_of(NR, through_air(NR, radiated(NR, 40, LINEAR), 17.5))
    monkeypatch.setattr(HardwareFit, "step", None)
    assert len(delivered(NR, packets_from(NR, frames))) == 40


def test_clean_frames_that_are_lost_are_examined_once_and_given_no_model(monkeypatch):
    frames, verdicts = frames_of(BURST, through_air(BURST, radiated(BURST, 20, LINEAR), 10.5)), []
    examine = Radios.examine
    monkeypatch.setattr(
        Radios, "examine", lambda *args: verdicts.extend(found := examine(*args)) or found
    )
    assert not delivered(BURST, packets_from(BURST, frames))
    assert 20 <= len(verdicts) < 24 and not any(verdicts)


def test_the_learnt_curve_is_the_amplifiers():
    frames = frames_of(NR, through_air(NR, radiated(NR, FRAMES, HOT), 30))
    (symbols,) = Equaliser(default_receiver(NR)).run(frames)
    level = torch.tensor(CURVE_AMPLITUDES, dtype=torch.cfloat)
    true = replace(HOT, image_db=-np.inf).apply(level).numpy() / HOT.mean_gain()
    errors = abs(symbols.amplifiers * CURVE_AMPLITUDES - true)
    assert errors[:, CURVE_AMPLITUDES < 2.5].max() < 0.05


def test_the_commands_simulate_an_amplifier_decode_it_and_draw_it(tmp_path):
    air, link = tmp_path / "air.sigmf-meta", ("-w", "burst-2x2")
    amplifier = "--transmitter", "backoff_db=5", "--transmitter", "am_pm_deg=20"
    argand("simulate", *link, "-o", air, "--frames", 3, "--channel", "awgn", *amplifier)
    argand("receive", air, *link, "--report", tmp_path / "r.png", "--packets", tmp_path / "p.jsonl")
    assert [p["crc_ok"] for p in read_packets(tmp_path / "p.jsonl")] == [True] * 3
    height, width, _ = imread(tmp_path / "r.png").shape
    assert height > width  # with its row of curves, though no frame has needed them


@pytest.mark.parametrize("is_neural", [True, False])
def test_an_amplifiers_shapes_are_phase_equivariant(is_neural, rng):
    model = load_weights().amplifier if is_neural else AmplifierPolynomial()
    s, slope = torch.randn(2, 2, 3, 50, dtype=torch.cfloat, generator=rng)
    doubt, turn = torch.rand(2, 3, 1, generator=rng), np.exp(0.7j)
    torch.testing.assert_close(model(turn * s, turn * slope, doubt), turn * model(s, slope, doubt))


@pytest.mark.parametrize("antennas", [1, 3, 16])
def test_the_beams_follow_any_unitary_mix_of_the_antennas(antennas, rng):
    """That covers their order and their phases."""
    refiner, shape = BeamRefiner(NR.layout, load_weights().beams), (2, antennas, 96)
    h = random_site(NR.layout, antennas, rng).channel(NR.layout, rng).mean(2).transpose(0, 1)
    fitted, left = 0.3 * torch.randn(2, *shape, dtype=torch.cfloat, generator=rng)
    mix = torch.linalg.qr(torch.randn(antennas, antennas, dtype=torch.cfloat, generator=rng)).Q
    rest = torch.full((2,), 12.0), torch.eye(antennas, dtype=torch.cfloat), None
    plain, mixed = refiner(h + fitted, left, *rest), refiner(mix @ (h + fitted), mix @ left, *rest)
    assert nmse(mixed, mix @ plain) < 1e-5


def test_an_echo_from_past_the_prefix_is_added_to_the_channel(without_model):
    waveform = nr_waveform(resource_blocks=8, user=[NrUser(3, [0], 26)])
    x = radiated(waveform, FRAMES, LINEAR)
    echo = 0.15 * np.roll(x, round(1.2 * waveform.layout.guard_samples), 0)
    air = through_air(waveform, np.hstack([x, echo]) @ [[1], [1j]], 20, antennas=1)
    assert_needs_model(waveform, air, without_model)


def test_a_receiver_that_takes_no_iterations_has_no_model(monkeypatch):
    frames = frames_of(NR, through_air(NR, radiated(NR, FRAMES, HOT), 22))
    monkeypatch.setattr(HardwareFit, "step", None)
    assert not delivered(NR, packets_from(NR, frames, load_receiver("neural", NR, rounds=0)))
