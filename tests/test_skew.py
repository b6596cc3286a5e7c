"""Antennas whose samples are out of step."""

import numpy as np
import pytest

from argand.inspection.skews import SkewMeter
from argand.io.sigmf.sinks import SigmfSink
from argand.stream import Samples
from argand.waveform import load_waveform
from scenes import Scene, delayed, gaussian
from support import argand, cut

every_kind = pytest.mark.parametrize("kind", ["burst", "grid", "nr"])


def lags(scene, *milliseconds):
    return [round(1e-3 * own * scene.rate_hz) for own in milliseconds]


@every_kind
@pytest.mark.parametrize("lags_ms", [(0, 0.005), (0.3, 0), (0, 10)])
def test_two_antennas_for_two_streams(kind, lags_ms, caplog):
    scene = Scene(kind)
    assert not scene.lost(scene.noisy(delayed(scene.through(), lags(scene, *lags_ms))))
    assert f"antenna {np.argmax(lags_ms)} lags by" in caplog.text


@every_kind
def test_two_radios_of_two_antennas(kind):
    scene = Scene(kind)
    y = delayed(scene.through(antennas=4), lags(scene, 1.5, 1.5, 0, 0))
    assert not scene.lost(scene.noisy(y))


@every_kind
def test_a_skew_of_several_frames_by_cable(kind):
    """The antennas hear nothing in common, so only the first frames tell which belong together."""
    scene = Scene(kind, frames=12)
    assert not scene.lost(scene.noisy(delayed(scene.x, [0, 15_000])))


@pytest.mark.parametrize("lag_samples", [0, 16, 20, 1000])
@pytest.mark.parametrize("echoes", [[0] * 4, [0.1] * 4, [0.3] * 4, [0.8, 1.2, 0.8, 1.2]])
def test_four_cables_with_a_late_echo(echoes, lag_samples):
    """Each antenna hears one stream, whose pilots resemble weak echoes of the other three."""
    scene = Scene(load_waveform("burst-4x4"), frames=8)
    y = scene.x + echoes * np.roll(scene.x, 13, 0)
    y = scene.noisy(delayed(y, wanted := [lag_samples, 0, 0, 0]), snr_db=35)
    assert measured(y, scene.rate_hz, scene.waveform) == pytest.approx(wanted, abs=2)
    assert not scene.lost(y)


@pytest.mark.parametrize("lag_ms", [0.16, 0.7, 9, 14])
def test_a_spare_antenna_repeats_no_packet(lag_ms):
    scene = Scene("siso", frames=30)
    assert not scene.lost(scene.noisy(delayed(scene.through(antennas=2), lags(scene, 0, lag_ms))))


def measured(y, rate_hz, waveform=None):
    meter = SkewMeter()
    for run in cut([Samples(y.astype(np.complex64), 0, rate_hz)], 100_000):
        meter.add(run)
    return meter.skews(waveform)


@every_kind
@pytest.mark.parametrize("by_frames", [False, True])
def test_the_meter_reads_it_to_a_few_samples(kind, by_frames):
    scene = Scene(kind, frames=40)
    y = scene.noisy(delayed(scene.through(antennas=3), wanted := lags(scene, 0.02, 0, 9.5)))
    found = measured(y, scene.rate_hz, scene.waveform if by_frames else None)
    assert found == pytest.approx(wanted, abs=3)


def test_the_meter_reads_none_into_noise_and_a_tone():
    noise = gaussian(np.random.default_rng(1), 500_000, 2)
    y = noise + 5 * np.exp(0.3j * np.arange(500_000))[:, None]
    assert measured(y, 1e7) == [None, None]


def test_probe_shows_it(tmp_path):
    scene = Scene("burst")
    for name, y in ("air", scene.through()), ("cable", scene.x):
        y = scene.noisy(delayed(y, [0, 2500])).astype(np.complex64)
        list(SigmfSink(tmp_path / name).run([Samples(y, 0, scene.rate_hz)]))
    assert "antenna 1 lags by 2500 samples (250 us)" in argand("probe", tmp_path / "air").stdout
    by_frames = argand("probe", tmp_path / "cable", "-w", "burst-2x2").stdout
    assert "antenna 1 lags by 2500 samples (250 us)" in by_frames
