"""Scheduled uplinks, from the simulator through the blind receiver."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec.structs import replace as changed

from argand.fec import TransportBlock
from argand.kernels.cpu.decoding.transport import CompiledUserDecoder
from argand.phy.decoding import TorchUserDecoder
from argand.receivers import load_receiver
from argand.stream import Samples
from argand.stream.frontend.buffer import SampleBuffer
from argand.stream.uplink import harq
from argand.stream.uplink.slots import SlotMeter
from argand.waveform import Constellation, UserFormat
from argand.waveform.nr.overlaps import cluster_format
from argand_sim.channels import ChannelModel
from argand_sim.radio.stream import Faults, Radio
from argand_sim.scheduler import FEATURES
from cell_support import (
    blocks_of,
    cell_of,
    delivered,
    grant,
    on_air,
    random_grants,
    receive_cell,
    wrong_control,
)
from support import cut, joined

DIRECT = ChannelModel(name="tdl-d", delay_spread_s=50e-9)
UNLIKE = {"power_db": (0, -5, 4), "cfo_hz": (600, -500, 0), "delay_samples": (0, 14, 6)}


def outcomes(packets):
    return [packet.outcome for packet in packets]


def noise(samples, antennas, rms, seed=0):
    return (
        rms
        / 2**0.5
        * np.random.default_rng(seed).standard_normal((samples, 2 * antennas)).view(complex)
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_schedules_give_every_block_and_field_once(seed, tmp_path):
    keys = {
        "subcarrier_spacing_hz": [15e3, 30e3, 60e3][seed % 3],
        "dmrs_type": 1 + seed % 2,
        "frequency_shift_7p5khz": seed % 4 == 0,
    }
    grants = random_grants(tmp_path, 14, keys, users=3, features=FEATURES, mcs=(0, 16), seed=seed)
    cell = cell_of(tmp_path, grants, **keys)
    air = {"cfo_hz": [300, -9e4][seed % 2], "delay_samples": 777.3 * seed, "seed": seed}
    packets = receive_cell(cell, on_air(cell, antennas=4, users=UNLIKE, **air))
    assert [(p.sfn, p.slot, p.rnti) for p in packets] == [(g.sfn, g.slot, g.rnti) for g in grants]
    assert delivered(packets) == blocks_of(cell)
    assert not wrong_control(cell, packets)


def test_each_user_has_its_own_offset_and_snr(tmp_path):
    grants = [grant(n, rnti=u, rb_start=8 * u) for n in range(6) for u in range(3)]
    cell = cell_of(tmp_path, grants)
    packets = receive_cell(cell, on_air(cell, "awgn", snr_db=18, users=UNLIKE, cfo_hz=2000))
    for user in range(3):
        its = [packet for packet in packets if packet.rnti == user]
        assert np.mean([p.cfo_hz for p in its]) == pytest.approx(
            2000 + UNLIKE["cfo_hz"][user], abs=30
        )
        assert np.mean([p.snr_db for p in its]) == pytest.approx(
            18 + UNLIKE["power_db"][user], abs=1
        )


@pytest.mark.parametrize(
    "second",
    [
        {"rb_start": 6, "rb_count": 10, "dmrs_ports": (1,)},
        {"rb_start": 4, "rb_count": 3, "dmrs_ports": (2,), "symbol_count": 13},
        {"dmrs_ports": (2,), "transform_precoding": True},
    ],
    ids=["in part", "within, and shorter", "with transform precoding"],
)
def test_overlapping_users_decode_jointly(second, tmp_path):
    grants = [g for n in range(4) for g in (grant(n, mcs=16), grant(n, rnti=5, mcs=16, **second))]
    cell = cell_of(tmp_path, grants)
    y = on_air(cell, "rayleigh", snr_db=26, users=UNLIKE, seed=3)
    assert delivered(receive_cell(cell, y)) == blocks_of(cell)


def sent_four_times(count, **keys):
    return [
        grant(4 * n + turn, harq_id=n % 16, rv=rv, new_data=not turn, **keys)
        for n in range(count)
        for turn, rv in enumerate([0, 2, 3, 1])
    ]


@pytest.mark.parametrize(
    "keys", [{}, {"tbs_lbrm_bits": 3000}, {"transform_precoding": True}], ids=str
)
def test_transmissions_that_are_each_too_weak_combine(keys, tmp_path):
    cell = cell_of(tmp_path, sent_four_times(4, mcs=16, **keys))
    packets = receive_cell(cell, on_air(cell, "awgn", antennas=1, snr_db=4.5))
    assert 2 ** (8 * len(blocks_of(cell)[0]) / (8 * 12 * 11)) - 1 > 10**0.45  # Shannon's bound
    assert delivered(packets) == blocks_of(cell)
    for first in range(0, 16, 4):
        order = outcomes(packets[first : first + 4])
        assert order == ["failed"] * order.index("ok") + ["ok"] + ["repeat"] * (
            3 - order.index("ok")
        )
        assert order[0] == "failed"


def test_a_retransmission_takes_its_size_from_a_grant_before_the_recording(tmp_path):
    grants = [grant(0, mcs=6), grant(30, new_data=False, mcs=30, rb_count=12), grant(31)]
    cell = cell_of(tmp_path, grants)
    packets = receive_cell(cell, on_air(cell)[25 * cell.period_samples :])
    assert delivered(packets) == blocks_of(cell)


def test_a_lost_grant_neither_hides_a_new_block_nor_spoils_it(tmp_path):
    grants = [grant(n, new_data=n != 2) for n in (0, 1, 2, 3)]
    cell = cell_of(tmp_path, grants)
    y = on_air(cell)
    packets = receive_cell(cell_of(tmp_path / "lacking", grants[:1] + grants[2:]), y)
    assert delivered(packets) == blocks_of(cell)


def test_a_block_whose_first_grant_was_lost_is_still_combined(tmp_path):
    grants = sent_four_times(1, mcs=16) + [
        changed(g, slot=g.slot + 4) for g in sent_four_times(1, mcs=16)
    ]
    cell = cell_of(tmp_path, grants)
    y = on_air(cell, "awgn", antennas=1, snr_db=6.5)
    lacking = cell_of(tmp_path / "lacking", grants[:4] + grants[5:])
    assert delivered(receive_cell(lacking, y)) == blocks_of(cell)


def test_no_block_is_delivered_again_after_the_cell_is_found_anew(tmp_path):
    grants = [grant(n, harq_id=n % 16, new_data=n // 16 % 2 == 0, mcs=n % 16) for n in range(128)]
    cell = cell_of(tmp_path, grants)
    y, at = on_air(cell), 48 * cell.period_samples
    assert delivered(receive_cell(cell, np.r_[y[:at], y[at + 1000 :]])) == blocks_of(cell)


@pytest.mark.parametrize("pause_frames", [1000, 1124, 2100])
def test_a_pause_may_outlast_the_frame_numbers(pause_frames, tmp_path):
    keys = {"subcarrier_spacing_hz": 15e3, "resource_blocks": 6}
    numbers = [*range(30), *range(10 * pause_frames, 10 * pause_frames + 30)]
    grants = [grant(n, 10, rb_start=0, rb_count=3 + n % 4, mcs=9 + n % 7) for n in numbers]
    cell = cell_of(tmp_path, grants, **keys)
    parts = [cell_of(tmp_path / f"{n}", grants[n : n + 30], **keys) for n in (0, 30)]
    first, second = (on_air(part, DIRECT, antennas=1).astype(np.complex64) for part in parts)
    idle = np.zeros((numbers[30] * cell.period_samples - len(first), 1), np.complex64)
    packets = receive_cell(cell, cut([Samples(np.concatenate([first, idle, second]))], 10**7))
    assert [p.payload for p in packets] == blocks_of(parts[0]) + blocks_of(parts[1])


def test_soft_buffers_are_bounded(tmp_path, monkeypatch):
    firsts = [grant(n, mcs=16, harq_id=n) for n in range(6)]
    again = [changed(g, slot=11 - g.slot, rv=2, new_data=False) for g in reversed(firsts)]
    cell = cell_of(tmp_path, firsts + again)
    code = cell.pusch(firsts[0]).codeword.block.ldpc
    y = on_air(cell, "awgn", antennas=1, snr_db=6)
    assert outcomes(receive_cell(cell, y)) == ["failed"] * 6 + ["ok"] * 6
    monkeypatch.setattr(harq, "MOST_SOFT_BITS", 2 * code.columns * code.z)
    assert outcomes(receive_cell(cell, y)) == ["failed"] * 6 + ["ok"] * 2 + ["failed"] * 4


@pytest.mark.parametrize("limit_bits", [None, 12000])
def test_the_compiled_decoder_combines_as_its_twin_does(limit_bits):
    rng, frames = np.random.default_rng(0), np.arange(1)
    payload, buffers = rng.bytes(9992 // 8), [None, None]
    for rv in (0, 2, 3):
        block = TransportBlock(9992, 0.8, 6100, 1, 2, rv, limit_bits, least_columns=68 * bool(rv))
        user = UserFormat(range(1), Constellation(2), block, 5)
        sent = 1 - 2.0 * (block.encode([payload]) ^ user.flips)
        llr = 2 * (sent + 1.1 * rng.normal(size=sent.shape)) / 1.1**2
        llr = torch.from_numpy(llr).float().view(1, 1, -1, 2).mT.contiguous()
        twins = CompiledUserDecoder(user, 1), TorchUserDecoder(user, 1, torch.device("cpu"))
        for n, decoder in enumerate(twins):
            if rv:
                never_sent = 68 * block.ldpc.z - buffers[n].shape[2]
                decoder.combine(np.pad(buffers[n], [(0, 0), (0, 0), (0, never_sent)]))
            decoder.decode(frames, llr, np.ones(1, bool))
            buffers[n] = decoder.soft_buffer()
        np.testing.assert_array_equal(*buffers)
        assert rv or not twins[0].crc_ok.any()
    assert [decoder.decoded().payloads for decoder in twins] == [[payload]] * 2


@pytest.mark.parametrize("blocks", [1, 5, 12, 24])
def test_a_lone_frames_fit_is_that_of_a_batch(blocks, tmp_path, rng):
    cell = cell_of(tmp_path, [grant(0, rb_start=0, rb_count=blocks, dmrs_ports=(0, 1))])
    ((single, *_),) = cluster_format(cell.carrier, cell.puschs(0))[0].patches
    y = 1 + 0.3 * torch.randn(1, 2, 14, 12 * blocks, dtype=torch.cfloat, generator=rng)
    fits = []
    for frame_format in (single, replace(single, is_single=False)):
        plan = load_receiver("neural", cell).backend.plan(frame_format, 2)
        with plan.estimate(y, None, plan.outputs(1)) as work:
            fits.append(work.channel(0))
    torch.testing.assert_close(*fits, atol=2e-3, rtol=2e-2)


@pytest.mark.parametrize("receiver", ["neural", "kernel-ep"])
def test_iterations_help_transform_precoding_and_all_backends_take_it(receiver, tmp_path):
    cell = cell_of(
        tmp_path, [grant(n, mcs=13, rb_count=20, transform_precoding=True) for n in range(12)]
    )
    echoes = ChannelModel(name="tdl-c", delay_spread_s=300e-9, doppler_hz=300)
    y = on_air(cell, echoes, antennas=1, snr_db=11, seed=2)
    plain, iterated = (delivered(receive_cell(cell, y, receiver, rounds=n)) for n in (0, 8))
    assert set(plain) < set(iterated) <= set(blocks_of(cell))


def test_unused_grants_are_reported_and_other_signals_are_not_taken_for_them(tmp_path):
    grants = [grant(n, rb_count=3 + n % 9) for n in range(30)]
    used = [g for n, g in enumerate(grants) if n % 3 == 1]
    sender = cell_of(tmp_path / "sender", used)
    y = np.pad(
        on_air(sender, DIRECT, antennas=1, snr_db=np.inf), [(sender.period_samples,) * 2, (0, 0)]
    )
    y = y + noise(len(y), 1, 0.02)
    for slot in range(0, 30, 3):  # a downlink, 20 dB stronger
        y[slot * sender.period_samples :][: sender.period_samples - 99] *= 100
    packets = receive_cell(cell_of(tmp_path, grants), y)
    assert outcomes(packets) == ["dtx", "ok", "dtx"] * 10
    assert {(p.crc_ok, p.payload) for p in packets if p.outcome == "dtx"} == {(None, b"")}


def test_the_pilots_statistic_is_normal_where_nothing_was_sent(tmp_path):
    cell = cell_of(tmp_path, [grant(0, rb_count=4)])
    meter, (pusch,), sigmas = SlotMeter(cell), cell.puschs(0), []
    for seed in range(300):
        (buffer := SampleBuffer()).add(Samples(noise(9000, 1, 1, seed).astype(np.complex64)))
        sigmas.append(meter.sight(meter.slot(buffer, 0, 100, 0, 0), pusch).sigmas)
    assert abs(np.mean(sigmas)) < 0.4
    assert np.std(sigmas) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    "choices",
    [
        {"users": 1, "least_share": 0},
        {"users": 2, "least_share": 1},
        {"users": 1, "least_share": 1},
    ],
    ids=["any width", "a full carrier", "only the MCS changes"],
)
def test_a_recording_is_placed_deep_in_a_log_that_wraps(choices, tmp_path):
    keys = {"subcarrier_spacing_hz": 15e3, "resource_blocks": 12}
    log, users = random_grants(tmp_path, 12_000, keys, **choices), choices["users"]
    sender = cell_of(tmp_path / "sender", grants := log[11_000 * users :][: 25 * users], **keys)
    packets = receive_cell(cell_of(tmp_path, log, **keys), on_air(sender))
    assert delivered(packets) == blocks_of(sender)
    assert [(p.sfn, p.slot) for p in packets] == [(g.sfn, g.slot) for g in grants]


def test_frames_that_were_alike_are_told_apart_once_they_differ(tmp_path):
    log = [grant(n, mcs=10 if n < 200 else n % 17) for n in range(240)]
    sender = cell_of(tmp_path / "sender", log[100:])
    packets = receive_cell(cell_of(tmp_path, log), on_air(sender))
    assert delivered(packets) == blocks_of(sender)
    assert (packets[-1].sfn, packets[-1].slot) == (11, 19)


def test_a_signal_is_found_after_idle_time_and_a_log_that_starts_late(tmp_path):
    grants = random_grants(tmp_path, 100, users=1)
    sender = cell_of(tmp_path / "sender", grants)
    y = on_air(sender, delay_samples=400_000, cfo_hz=7e4)
    packets = receive_cell(cell_of(tmp_path, grants[70:]), y)
    assert [p.payload for p in packets] == blocks_of(sender)[70:]


@pytest.mark.parametrize("told", ["gap", "restart", "nothing"])
def test_lost_samples_cost_only_the_slots_that_they_touch(told, tmp_path):
    cell = cell_of(tmp_path, random_grants(tmp_path, 140, users=1))
    y, slot = on_air(cell).astype(np.complex64), cell.period_samples
    cut_at, resumed = 50 * slot + 999, 53 * slot + 2345
    later = Samples(y[resumed:], resumed if told == "gap" else cut_at, restarted=told == "restart")
    got, blocks = delivered(receive_cell(cell, [Samples(y[:cut_at]), later])), blocks_of(cell)
    assert got in (blocks[:50] + blocks[54:], blocks[:50] + blocks[53:])


@pytest.mark.parametrize(("step", "most_lost"), [(25, 0), (-60, 0), (128, 0), (256, 32)])
def test_a_step_in_timing_is_followed_even_where_pilots_alias(step, most_lost, tmp_path):
    cell = cell_of(tmp_path, [grant(n, mcs=16, rb_count=20) for n in range(160)])
    y, at = on_air(cell, DIRECT), 60 * cell.period_samples
    got, blocks = delivered(receive_cell(cell, np.r_[y[:at], y[at - step :]])), blocks_of(cell)
    assert got == [block for block in blocks if block in got]
    assert len(got) >= len(blocks) - most_lost


def test_a_drifting_clock_is_followed_through_silences(tmp_path):
    cell = cell_of(tmp_path, [grant(n, mcs=16) for n in range(900) if n % 100 < 30])
    y = joined(Radio(cell, 2, Faults(clock_ppm=20)).run([Samples(on_air(cell))]))
    assert delivered(receive_cell(cell, y)) == blocks_of(cell)


@pytest.mark.parametrize("blocks", [1, 2, 24])
def test_a_steady_user_is_not_cleaned_away_as_a_fault(blocks, tmp_path):
    keys = {"rb_start": 12 - blocks // 2, "rb_count": blocks, "mcs": 16}
    cell = cell_of(tmp_path, [grant(n, **keys) for n in range(160)])
    y = joined(Radio(cell, 2, Faults(dc_db=-10)).run([Samples(on_air(cell, DIRECT))]))
    assert delivered(receive_cell(cell, y)) == blocks_of(cell)


def test_how_the_stream_is_cut_changes_nothing(tmp_path):
    cell = cell_of(tmp_path, random_grants(tmp_path, 70, users=2, features=FEATURES))
    whole = [Samples(on_air(cell, snr_db=9, users=UNLIKE))]
    packets = receive_cell(cell, whole)
    assert Counter(outcomes(packets))["failed"]
    assert receive_cell(cell, cut(whole, 50_000)) == packets
