"""Each kind of waveform under each fault of a real radio, with default settings."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from scipy import signal

from argand.errors import ArgandError
from argand.kernels import compiled
from argand.phy.frontend.spurs import Spectrum
from argand.phy.ofdm.demodulator import Demodulator, Rotations
from argand.stream import Samples
from argand.stream.frontend.cleaner import Cleaner
from argand.stream.frontend.resampler import Resampler
from argand.stream.receiving import synchroniser_for
from argand.stream.transmitting import Transmitter
from argand.waveform import BurstWaveform, GridWaveform, NrUser, load_waveform
from argand_sim.channels import ChannelModel
from argand_sim.datasets.common import generator
from argand_sim.datasets.recipes import Recipe
from argand_sim.radio.stream import Faults, Radio
from support import (
    BURST_PRESETS,
    argand,
    cut,
    joined,
    nr_waveform,
    payload_of,
    receive,
    simulate,
    write_recipe,
)

LINK = {"modulation": "qam16", "sample_rate_hz": 1e7, "carrier_frequency_hz": 2.5e9}
BURST, FRAMES = BurstWaveform(streams=2, **LINK), 40
KINDS = {
    "burst": BURST,
    "nr": nr_waveform(resource_blocks=24, user=[NrUser(3, [0, 2], 20)]),
    "grid": GridWaveform(layout=BURST.layout, **LINK),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


@cache
def air(kind):
    return simulate(KINDS[kind], FRAMES, antennas=4, snr_db=22, delay_samples=40.3, cfo_hz=3e3)


def faulty(kind, **faults):
    return list(Radio(KINDS[kind], 4, Faults(**faults)).run([Samples(air(kind))]))


def delivered(kind, runs):
    """The frames that came out as good. One that is wrong raises."""
    numbers = {payload_of(KINDS[kind])(n): n for n in range(FRAMES)}
    return [numbers[p.payload] for p in receive(KINDS[kind], runs) if p.crc_ok is not False]


def bit_errors(kind, runs):
    sent = (int.from_bytes(payload_of(KINDS[kind])(n)) for n in range(FRAMES))
    pairs = zip(receive(KINDS[kind], runs), sent, strict=True)
    return [(int.from_bytes(p.payload) ^ bits).bit_count() for p, bits in pairs]


def untouched(kind, spans):
    period, length = Transmitter(KINDS[kind]).period_samples, KINDS[kind].layout.frame_samples
    starts = 40 + period * np.arange(FRAMES)
    return [
        n for n, at in enumerate(starts) if not any(a < at + length and at < b for a, b in spans)
    ]


@every_kind
@pytest.mark.parametrize(
    "faults",
    [
        {"clock_ppm": 50},
        {"clock_ppm": -50},
        {"scale": 1e-5, "dc_db": -12},
        {"scale": 3e4, "dc_db": 20},
        {
            "gain_db": (0, -6, 6, 3),
            "phase_deg": (0, 99, -150, 7),
            "skew_samples": (0, 3, 1, 2),
            "cables": (2, 0, 3, 1),
        },
        {"noise_db": (-5, *[-math.inf] * 3)},
        {"gain_db": (0, -math.inf, 0, 0)},
        {"linewidth_hz": 2, "clip_db": 10, "bits": 8, "iq_gain_db": 0.2, "iq_phase_deg": 1},
        {"interferer_db": -3},
    ],
    ids=lambda faults: ",".join(f"{key}={value}" for key, value in list(faults.items())[:1]),
)
def test_every_frame_arrives(kind, faults):
    assert delivered(kind, faulty(kind, **faults)) == [*range(FRAMES)]


@every_kind
def test_a_strong_tone_is_cancelled(kind):
    """Without coding, a few bits are lost beside it while the canceller settles."""
    errors = bit_errors(kind, faulty(kind, tone_db=15, tone_hz=1.2345e6))
    assert errors[0] <= 20 * (kind == "grid") and not any(errors[1:])


@every_kind
@pytest.mark.parametrize(("level_db", "width_hz"), [(0, 3e4), (15, 500)])
def test_a_strong_modulated_interferer_is_followed(kind, level_db, width_hz):
    runs = faulty(kind, tone_db=level_db, tone_hz=1.2345e6, tone_width_hz=width_hz, dc_db=0)
    errors = bit_errors(kind, runs)
    assert sum(errors) <= 100 * (kind == "grid")  # of 1.3 million bits without coding


def test_dc_under_a_modulated_interferer_is_cancelled_and_a_gap_costs_no_more():
    faults = {"tone_db": 10, "tone_hz": 5e4, "tone_width_hz": 1e3, "dc_db": 5, "lost_samples": 999}
    spans = [(end - 999, end) for end in (100_003, 200_006)]
    assert delivered("burst", faulty("burst", **faults)) == untouched("burst", spans)


def test_further_rounds_null_a_wider_one_where_no_antenna_is_spare():
    link, faults = KINDS["nr"], Faults(tone_db=-6, tone_hz=1e6, tone_width_hz=3e5)
    x = simulate(link, 12, snr_db=20)
    packets = receive(link, list(Radio(link, 2, faults).run([Samples(x)])))
    assert [p.crc_ok for p in packets] == [True] * 12
    assert any(p.rounds for p in packets)


@pytest.mark.parametrize("blocks", [2, 24])
def test_a_peak_of_the_channel_is_not_taken_for_an_interferer(blocks):
    link = nr_waveform(resource_blocks=blocks, user=[NrUser(1, [0], 4)])
    x = simulate(link, 200, ChannelModel(name="tdl-b", delay_spread_s=6e-7), redraw=True, snr_db=40)
    spectra = (Spectrum(piece, link.layout.fft_size) for piece in np.array_split(x, 200))
    assert not any(spectrum.interferer(12 * blocks) for spectrum in spectra)


def test_a_notch_follows_an_interferer_that_turns_and_shrinks_when_it_stops():
    x, rng = np.tile(air("burst"), (3, 1)), np.random.default_rng(0)
    times = np.arange(len(x))[:, None]
    phase = 0.8 * times + rng.normal(0, 0.01, times.shape).cumsum(0) + 4e-6 * times * [0, 1, -1, 2]
    y = Samples((x + np.exp(1j * phase) * (times < 300_000)).astype(np.complex64))
    whole, pieces = (joined(Cleaner(BURST).run(runs)) for runs in ([y], cut([y], 9000)))
    np.testing.assert_allclose(pieces, whole, atol=1e-4)
    error_db = 10 * np.log10(abs(whole - x).reshape(3, -1).var(1) / x.var())
    assert error_db[0] < -15 and error_db[2] < -25


@pytest.mark.parametrize("name", BURST_PRESETS)
def test_every_preset_covers_50_ppm_at_2_5_ghz(name):
    waveform = load_waveform(name)
    x = simulate(waveform, 4, snr_db=20)
    runs = Radio(waveform, x.shape[1], Faults(clock_ppm=-50)).run([Samples(x)])
    packets = receive(waveform, runs)
    assert [p.crc_ok for p in packets] == [True] * 4
    assert packets[2].cfo_hz == pytest.approx(-125e3, abs=50)


@pytest.mark.parametrize(
    ("blocks", "added_pilots", "slots"), [(273, 1, 3), (51, 0, 20), (4, 1, 600)]
)
def test_drift_costs_no_snr_on_a_wide_band_with_few_pilots_or_a_long_stream(
    blocks, added_pilots, slots
):
    """The drift comes from SciPy's resampler, not from the simulator's."""
    settings = {"resource_blocks": blocks, "dmrs_additional_position": added_pilots}
    waveform = nr_waveform(**settings, carrier_frequency_hz=3.5e9, user=[NrUser(3, [0], 27)])
    x = simulate(waveform, slots, snr_db=27, cfo_hz=175e3)
    x = np.pad(x, [(0, -len(x) % 20_000), (0, 0)])
    packets = receive(waveform, signal.resample(x, len(x) - len(x) // 20_000))
    assert [p.crc_ok for p in packets] == [True] * slots
    assert np.median([p.snr_db for p in packets]) > 26


def test_the_demodulator_matches_its_twin_under_drift():
    waveform = nr_waveform(resource_blocks=106)
    x = Samples(simulate(waveform, 2, snr_db=20))
    samples = torch.from_numpy(
        joined(Radio(waveform, 2, Faults(clock_ppm=45, offset_hz=-117e3)).run([x]))
    )
    layout = waveform.layout
    rotations = Rotations(torch.from_numpy(waveform.schedule.rotations.conj()), torch.tensor([0]))

    def demodulate(demodulator):
        grid = torch.empty(1, 2, layout.symbols, len(layout.subcarriers), dtype=torch.cfloat)
        cfo = demodulator(samples, torch.tensor([32]), torch.zeros(1).double(), grid, rotations)
        return grid, cfo

    twin, reference = compiled(Demodulator(layout)), Demodulator(layout)
    assert type(twin) is not Demodulator
    torch.testing.assert_close(demodulate(twin), demodulate(reference), atol=2e-3, rtol=0)


@every_kind
def test_a_gain_step_costs_at_most_the_frame_that_it_falls_in(kind):
    every = 9 * Transmitter(KINDS[kind]).period_samples + 1500
    runs, numbers = (
        faulty(kind, step_db=30, every_samples=every),
        {payload_of(KINDS[kind])(n): n for n in range(FRAMES)},
    )
    arrived = {numbers.get(p.payload) for p in receive(KINDS[kind], runs)}
    assert arrived >= {*untouched(kind, [(n * every, n * every) for n in range(1, 5)])}


@every_kind
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_bad_samples_cost_just_the_frames_that_they_touch(kind, value):
    x, spans = air(kind).copy(), [(3000, 3001), (50_000, 50_400), (131_000, 145_000)]
    for begin, end in spans:
        x[begin:end:3, 1] = value
    assert delivered(kind, cut([Samples(x)], 50_000)) == untouched(kind, spans)


@every_kind
@pytest.mark.parametrize("counted", [True, False])
@pytest.mark.parametrize("lost", [300, 2047, 20_000])
def test_missing_samples_cost_just_the_frames_that_they_touch(kind, counted, lost):
    runs = faulty(kind, lost_samples=lost, counted=counted, every_samples=123_456)
    spans = [(n * 123_456 - lost, n * 123_456) for n in (1, 2)]
    assert delivered(kind, runs) == untouched(kind, spans)


@every_kind
@pytest.mark.parametrize(("up", "down", "share"), [(2, 1, 0.45), (125, 96, -0.1), (9, 10, 0)])
def test_another_rate_or_centre_is_resampled_and_shifted(kind, up, down, share):
    waveform = KINDS[kind]
    rate_hz, offset_hz = waveform.sample_rate_hz * up / down, share * waveform.sample_rate_hz
    x = signal.resample(air(kind)[: len(air(kind)) // down * down], len(air(kind)) // down * up)
    x = x * np.exp(2j * np.pi * offset_hz / rate_hz * np.arange(len(x)))[:, None]
    runs = list(cut([Samples(x, 0, rate_hz, waveform.carrier_frequency_hz - offset_hz)], 60_000))
    assert delivered(kind, runs)[: FRAMES - 1] == [*range(FRAMES - 1)]
    first, *_, last = receive(waveform, runs)
    assert last.cfo_hz == pytest.approx(3e3, abs=50)
    assert first.sample == pytest.approx(receive(waveform, air(kind))[0].sample * up / down, abs=3)


def test_a_frequency_that_is_out_of_reach_is_not_believed_and_too_low_a_rate_is_refused():
    assert len(delivered("nr", [Samples(air("nr"), frequency_hz=433e6)])) == FRAMES
    with pytest.raises(ArgandError, match="needs 8281250 to"):
        receive(BURST, [Samples(air("burst"), sample_rate_hz=8e6)])


def test_resampling_is_good_to_55_db_and_keeps_its_place_across_a_gap():
    times = np.arange(50_000)[:, None]
    x = np.exp(2j * np.pi * times * [0.25, -0.1]) + np.exp(2j * np.pi * times * 0.45)  # would alias
    runs = [Samples(x[:20_000], 0, 15e6), Samples(x[20_123:], 20_123, 15e6)]
    out = list(Resampler(BURST).run(cut(runs, 5000)))
    times = np.concatenate([np.arange(run.first_sample, run.end_sample) for run in out])[:, None]
    error = abs(joined(out) - np.exp(2j * np.pi * 1.5 * times * [0.25, -0.1]))
    assert np.quantile(error, 0.98) < 10 ** (-55 / 20)


def test_cleaning_takes_faults_out_however_the_stream_is_cut_and_leaves_a_sound_one_alone():
    x = np.tile(air("burst"), (3, 1))
    assert (joined(Cleaner(BURST).run(cut([Samples(x)], 9000))) == x).all()
    faults = Faults(dc_db=10, tone_db=0, tone_hz=-2e6, iq_gain_db=1, iq_phase_deg=5)
    y, again = (
        joined(Radio(BURST, 4, faults).run(runs))
        for runs in ([Samples(x)], cut([Samples(x)], 9000))
    )
    np.testing.assert_allclose(again, y, atol=1e-6)
    whole, pieces = (
        joined(Cleaner(BURST).run(runs)) for runs in ([Samples(y)], cut([Samples(y)], 9000))
    )
    np.testing.assert_allclose(pieces, whole, atol=1e-4)
    gain = (whole * x.conj()).sum(0) / (abs(x) ** 2).sum(0)
    assert np.mean(abs(whole / gain - x) ** 2) < 10 ** (-34 / 10) * np.mean(abs(x) ** 2)


@pytest.mark.parametrize(
    "waveform",
    [load_waveform("burst-1x1"), nr_waveform(resource_blocks=4, user=[NrUser(1, [0], 4)])],
    ids=["burst", "nr"],
)
@pytest.mark.parametrize("cycles", [0, 0.0371])
def test_a_minute_of_noise_under_dc_or_a_tone_gives_no_frame(waveform, cycles):
    def runs():
        rng, tone = np.random.default_rng(5), 14.2 * np.exp(2j * np.pi * cycles * np.arange(10**6))
        for first in range(0, round(60 * waveform.sample_rate_hz), len(tone)):
            noise = rng.standard_normal((len(tone), 2), np.float32).view(np.complex64)
            yield Samples(noise + tone[:, None].astype(np.complex64), first)

    assert list(synchroniser_for(waveform).run(runs())) == []


def test_constant_pilots_and_data_are_not_taken_for_tones():
    known = BURST.layout.known.copy()
    known[:, BURST.layout.tracking] = 1
    waveform = GridWaveform(
        layout=replace(BURST.layout, known=known), modulation="qpsk", sample_rate_hz=1e7
    )
    x = np.concatenate(waveform.transmit([b"a short text"] * 3))
    assert (joined(Cleaner(waveform).run([Samples(x)])) == x).all()


def test_simulate_takes_faults_and_names_a_mistyped_one(tmp_path):
    words = "simulate", "-w", "burst-2x2", "-o", tmp_path / "air", "--frames", 9
    assert "did you mean dc_db?" in argand(*words, "--fault", "dc=3", check=False).stderr
    argand(*words, "--fault=sample_rate_hz=16e6", "--fault=offset_hz=2e6", "--fault=cables=[1,0]")
    assert "give --offset-hz 20" in argand("receive", tmp_path / "air", *words[1:3]).stderr
    assert (
        "CRC ok 9 " in argand("receive", tmp_path / "air", *words[1:3], "--offset-hz", 2e6).stderr
    )


def test_a_recipe_can_ask_for_faults(tmp_path):
    def misfit(settings):
        (y, x, h, noise), _ = Recipe(write_recipe(tmp_path, settings=settings, snr_db=40)).pick(
            32, generator(1), False
        )
        return (y - (h * x[:, None]).sum(2)).abs().square().mean((1, 2, 3)) / noise

    assert misfit("").max() < 1.1
    assert 2 < (misfit("radio_faults = true") > 1.1).sum() < 20
