"""The figures that `evaluate` and `bench` lead with are right, or are not given."""

import numpy as np
import pytest
from scipy import stats

from argand.errors import ArgandError
from argand_sim import reports
from argand_sim.cli.bench import bench
from argand_sim.curves import Point, needed_snr_db, rate_of


def curve(failures, frames):
    """Points with so many failed frames at each SNR."""
    return [
        Point(snr_db, {"bler": rate_of("bler", frames, failed, failed)}, 1.0, frames)
        for snr_db, failed in failures.items()
    ]


@pytest.mark.parametrize(
    ("failures", "frames", "headline"),
    [
        ({8: 30, 12: 8, 16: 0}, 30, "10% block errors between 12 and 16 dB"),
        ({8: 500, 12: 3, 16: 0}, 500, "10% block errors between 8 and 12 dB"),
        ({11: 30, 12: 8, 13: 0, 14: 0}, 30, "10% block errors near 12.3 dB"),
        ({8: 300, 12: 30}, 1000, "10% block errors near 10.2 dB"),
        ({8: 30, 12: 20}, 30, "over 10% block errors at 12 dB"),
        ({8: 0, 12: 0}, 30, "under 10% block errors from 8 dB"),
        ({8: 1, 9: 0}, 2, "too few frames"),
    ],
)
def test_evaluate_says_only_what_its_points_show(failures, frames, headline):
    assert reports.table({"neural": curve(failures, frames)}).startswith(f"neural: {headline}")


def test_a_headline_is_near_the_truth_whatever_the_sweep():
    rng = np.random.default_rng(0)
    errors_db = []
    for _ in range(200):
        true_db, width_db = rng.uniform(8, 12), rng.choice([0.2, 1, 4])
        frames = rng.choice([10, 30, 200])
        snrs_db = np.arange(4, 17, rng.choice([1, 2, 4]))
        blers = stats.norm.sf((snrs_db - true_db) / width_db + stats.norm.isf(0.1))
        failures = dict(zip(snrs_db, rng.binomial(frames, blers), strict=True))
        if (needed_db := needed_snr_db(curve(failures, frames))) is not None:
            errors_db.append(abs(needed_db - true_db))
    assert len(errors_db) > 40
    assert max(errors_db) < 1


def test_bench_gives_no_rate_for_frames_that_it_cannot_find(capsys, monkeypatch):
    monkeypatch.setattr("argand.cli.tuning.tune_process", lambda: None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    with pytest.raises(ArgandError, match=r"100\.0% of the frames are not found"):
        bench("burst-2x2", snr_db=-30)
    assert "MS/s" not in capsys.readouterr().out
