"""The default receiver on coded frames: turbo iterations, invariances and soft bits."""

import numpy as np
import pytest
import torch

from argand.nn import bit_cross_entropy
from argand.receivers import load_receiver
from argand.waveform import NrUser, load_waveform
from argand_sim.channels import ChannelModel, receive_grid
from argand_sim.datasets.bits import bit_signs
from argand_sim.datasets.responses import synchronised
from support import nr_waveform, payload_of, receive, simulate

LINK = nr_waveform()
MODEL = ChannelModel(name="tdl-b", delay_spread_s=150e-9, doppler_hz=150)


def frames(waveform, count, antennas, snr_db, rng):
    """Grids, and the data symbols [frame, stream, element] on them."""
    layout = waveform.layout
    h = MODEL.draw(count, antennas, layout.streams, rng).on_grid(layout, waveform.sample_rate_hz)
    symbols = waveform.encode([payload_of(waveform)(n) for n in range(count)])
    x = torch.from_numpy(layout.fill(symbols)[..., layout.band])
    y = receive_grid(synchronised(h, layout), x, 10 ** (-snr_db / 10), rng)
    return y, torch.from_numpy(symbols).mT


def passed(waveform, result):
    decoded = waveform.decode(result.llr.numpy(), result.decoded)
    return np.array([all(payload.crc_ok for payload in users) for users in decoded])


@pytest.mark.parametrize("waveform", [LINK, load_waveform("burst-2x2")], ids=["nr", "burst"])
def test_rounds_rescue_failed_frames_and_leave_the_others_alone(waveform, rng):
    y, _ = frames(waveform, 60, 2, 6.5, rng)
    once, again = (load_receiver("neural", waveform, rounds=n)(y) for n in (0, None))
    first, later = passed(waveform, once), passed(waveform, again)
    assert later[first].all()
    assert later.sum() >= first.sum() + 5
    assert not again.rounds[first].any()
    assert (again.symbols[first] == once.symbols[first]).all()


def test_a_frames_result_does_not_depend_on_its_batch(rng):
    y, receiver = frames(LINK, 12, 2, 6, rng)[0], load_receiver("neural", LINK)
    together, apart = receiver(y), [receiver(frame[None]) for frame in y]
    assert together.rounds.any()
    assert passed(LINK, together).tolist() == [passed(LINK, result).item() for result in apart]


def test_hopeless_frames_are_given_up_early(rng):
    assert load_receiver("neural", LINK)(frames(LINK, 10, 2, -4, rng)[0]).rounds.max() <= 1


@pytest.mark.parametrize("scale", [1e-5, 3e4])
def test_scale_phase_and_antenna_order_change_no_soft_bit(scale, rng):
    y, receiver = frames(LINK, 6, 4, 3, rng)[0], load_receiver("neural", LINK, rounds=0)
    turns = torch.exp(1j * torch.arange(4.0))[:, None, None]
    changed = receiver(y[:, [2, 0, 3, 1]] * scale * turns)
    torch.testing.assert_close(changed.llr, receiver(y).llr, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(("antennas", "snr_db"), [(2, 7), (2, 14), (4, 2)])
def test_soft_bits_are_calibrated(antennas, snr_db, rng):
    y, x = frames(LINK, 40, antennas, snr_db, rng)
    llr = load_receiver("neural", LINK)(y).llr.movedim(1, -1)
    signs = bit_signs(x, LINK.constellations)
    assert bit_cross_entropy(llr, signs) < min(
        bit_cross_entropy(k * llr, signs) for k in (0.7, 1.3)
    )
    for low, high in ((0.5, 1), (1, 2), (2, 4)):
        chosen = (low < llr.abs()) & (llr.abs() < high)
        claimed = (-llr[chosen].abs()).sigmoid().mean().item()
        assert (llr * signs < 0)[chosen].float().mean().item() == pytest.approx(claimed, rel=0.3)


@pytest.mark.parametrize(("mcs", "doppler_hz", "lowest_db"), [(13, 700, 10), (22, 400, 20)])
def test_block_errors_do_not_return_at_high_snr_with_doppler(mcs, doppler_hz, lowest_db):
    waveform = nr_waveform(user=[NrUser(3, [0, 1], mcs)])
    model = ChannelModel(name="tdl-c", delay_spread_s=150e-9, doppler_hz=doppler_hz)
    errors = []
    for snr_db in (lowest_db, 30, 40, 50):
        samples = simulate(waveform, 60, model, snr_db=snr_db, cfo_hz=7e3, seed=2)
        errors.append(60 - sum(packet.crc_ok for packet in receive(waveform, samples)))
    assert errors[0] > 0
    assert errors[1:] == [0, 0, 0]


@pytest.mark.parametrize("name", ["ls-zf", "ls-lmmse", "kernel-ep", "kernel-kbest", "neural-ml"])
def test_classical_receivers_decode_by_name(name, rng):
    assert passed(LINK, load_receiver(name, LINK)(frames(LINK, 3, 4, 18, rng)[0])).all()
