"""`evaluate`: its true-channel baseline, its rule for stopping, and its intervals."""

import json

import numpy as np
import pytest

from argand.errors import ArgandError
from argand_sim.cli.recipes import dataset, evaluate
from argand_sim.curves import rate_of
from argand_sim.datasets.loading import load_recipe
from argand_sim.evaluation import Sweep, Tally
from argand_sim.trials import load_trials
from support import qam_error_rate, write_flat_recipe, write_recipe


def points_of(folder, recipe, names, snr_db, **options):
    evaluate(recipe, names, snr_db, json=folder / "e.json", force=True, **options)
    curves = json.loads((folder / "e.json").read_text())["receivers"]
    return {name: curve["points"] for name, curve in curves.items()}


def test_the_true_channel_meets_theory_and_least_squares_does_not(tmp_path):
    recipe = write_recipe(tmp_path, "burst-1x1", channel='model = "awgn"')
    curves = points_of(tmp_path, recipe, ["true-lmmse", "ls-lmmse"], "14", frames=32)
    ((given,), (estimated,)) = curves.values()
    assert given["ser"]["value"] == pytest.approx(qam_error_rate(4, 10**1.4), rel=0.1)
    assert given["ser"]["high"] < 0.7 * estimated["ser"]["low"]
    assert given["nmse"] == {"value": 0, "low": 0, "high": 0}


def test_it_is_a_default_and_a_data_set_stands_for_its_recipe(tmp_path):
    dataset(recipe := write_recipe(tmp_path, settings="frames = 2"), tmp_path / "set")
    of_recipe, of_set = (
        points_of(tmp_path, p, None, "9", frames=4) for p in (recipe, tmp_path / "set")
    )
    assert list(of_set) == ["neural", "ls-lmmse", "true-neural"]
    assert all(of_set[name][0]["ber"] == of_recipe[name][0]["ber"] for name in of_set)
    with pytest.raises(ArgandError, match=r"the detector must be zf.* got 'ls-lmmse'"):
        evaluate(recipe, ["true-ls-lmmse"])


def test_each_point_goes_on_until_it_has_enough_errors(tmp_path):
    recipe = write_flat_recipe(tmp_path, modulation="qpsk", antennas=4, vectors=16)
    names = ["zf", "lmmse"]
    for points in points_of(tmp_path, recipe, names, "0:24:6", errors=40, frames=9000).values():
        frames = [point["frames"] for point in points]
        errors = [round(point["bler"]["value"] * point["frames"]) for point in points]
        assert frames == sorted(frames) and (frames[0], frames[-1]) == (256, 9000)
        assert all(
            count >= 40 or limit == 9000 for count, limit in zip(errors, frames, strict=True)
        )
        assert any(
            256 < limit < 9000 and count < 60 for count, limit in zip(errors, frames, strict=True)
        )


def test_the_stopping_rule_does_not_depend_on_the_order_of_results(tmp_path):
    recipe = load_recipe(write_flat_recipe(tmp_path, vectors=64))
    plan, trials = Sweep(recipe, [10, 25, 35], 1500, errors=30), load_trials(recipe, ["lmmse"])
    curves = []
    for at_once in (1, 7):
        tally = Tally(plan, ["lmmse"])
        jobs = tally.jobs()
        while some := [job for _, job in zip(range(at_once), jobs, strict=False)]:
            for job in reversed(some):
                tally.add(job.batch, plan.measure(trials, job))
        curves.append([(point.frames, point.rates) for point in tally.curves()["lmmse"]])
    assert curves[0] == curves[1]
    assert len({frames for frames, _ in curves[0]}) == 3


@pytest.mark.parametrize(("metric", "failing"), [("ber", 0.08), ("ber", 0.5), ("nmse", 1)])
def test_intervals_cover_the_mean_of_bursty_errors(metric, failing):
    rng = np.random.default_rng(0)
    runs = (rng.random((400, 200)) < failing) * rng.exponential(0.05, (400, 200))
    rates = [rate_of(metric, 200, run.sum(), (run**2).sum()) for run in runs]
    assert 0.92 < np.mean([low <= 0.05 * failing <= high for _, low, high in rates]) <= 0.995
