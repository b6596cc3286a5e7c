"""Plain y = Hx + n: recipes with no waveform, and training and evaluating on them."""

import json

import numpy as np
import pytest
import torch
from scipy import integrate, stats

from argand.errors import ArgandError
from argand.models.weights import SHIPPED, load_weights
from argand.nn import power, real_parameters
from argand.phy.detection.ep import LearnedEpDetector
from argand.phy.detection.real_ep import RealEpDetector
from argand.waveform import Constellation
from argand_sim.cli.recipes import dataset, evaluate
from argand_sim.cli.train import train
from argand_sim.datasets import DataSet
from argand_sim.datasets.flat import observation_of
from argand_sim.datasets.loading import load_recipe
from argand_sim.evaluation import sweep
from argand_sim.trials import load_trials
from support import RECIPES, ROOT, qam_error_rate, write_flat_recipe


def curves_of(path, names, snrs_db, frames):
    recipe = load_recipe(path)
    return sweep(recipe, dict(zip(names, load_trials(recipe, names), strict=True)), snrs_db, frames)


def test_zero_forcing_on_rayleigh_channels_meets_its_theory(tmp_path):
    """Its SNR is gamma distributed, with antennas - streams + 1 degrees."""
    path = write_flat_recipe(tmp_path, streams=3, antennas=4)
    ((point,),) = curves_of(path, ["zf"], [15], 20_000).values()
    expected, _ = integrate.quad(
        lambda gain: stats.gamma.pdf(gain, 2) * qam_error_rate(4, gain * 10**1.5), 0, 40
    )
    ser = point.rates["ser"]
    assert ser.low < expected < ser.high < 1.12 * ser.low
    assert list(point.rates) == ["ser", "ber", "bler"]


def test_every_detector_runs_and_they_rank_as_they_should(tmp_path):
    names = ["zf", "lmmse", "ep", "neural", "kbest", "ml"]
    path = write_flat_recipe(tmp_path, modulation="qpsk", streams=4, vectors=2)
    curves = curves_of(path, names, [6], 3000)
    zf, lmmse, ep, neural, kbest, ml = (curves[name][0].rates["ber"].value for name in names)
    assert zf > 1.5 * lmmse > 3 * max(ep, neural) and 0.7 * ml < kbest < 1.3 * ml < 1.3 * ep


def test_the_largest_size_is_detected():
    curves = curves_of(RECIPES / "flat-16x64.toml", ["lmmse", "neural", "kbest"], [2], 100)
    lmmse, neural, kbest = (points[0].rates["ser"].value for points in curves.values())
    assert 0.15 > lmmse > 2 * max(neural, kbest)


@pytest.mark.parametrize(("correlation", "mean"), [("0.8", 0.8), ("[0.2, 0.6]", 0.4)])
def test_correlated_channels_have_kroneckers_covariance(correlation, mean, tmp_path, rng):
    channel = f'model = "rayleigh"\ncorrelation = {correlation}'
    h = load_recipe(write_flat_recipe(tmp_path, channel, antennas=3)).draw(40_000, rng).h
    assert power(h).mean(0).flatten().tolist() == pytest.approx([1] * 6, abs=0.03)
    for other in (h[:, 2, 0], h[:, 1, 1]):
        assert (h[:, 1, 0] * other.conj()).mean() == pytest.approx(mean, abs=0.02)


def test_rician_channels_have_their_k_factor(tmp_path, rng):
    recipe = load_recipe(write_flat_recipe(tmp_path, 'model = "rician"\nk_factor_db = 6'))
    gains, k_factor = power(recipe.draw(40_000, rng).h), 10**0.6
    assert gains.mean() == pytest.approx(1, abs=0.01)
    assert gains.var() == pytest.approx((1 + 2 * k_factor) / (1 + k_factor) ** 2, rel=0.03)


@pytest.mark.parametrize("rest", [(), (5,), (2, 5)])
def test_a_users_own_matrices_are_drawn_whole(rest, tmp_path, rng):
    mine = np.random.default_rng(0).standard_normal((3, 2, 2, *rest, 2)).view(complex)[..., 0]
    np.save(tmp_path / "mine.npy", mine)
    path = write_flat_recipe(tmp_path, 'model = "array"\nfile = "mine.npy"')
    drawn = load_recipe(path).draw(400, rng).h.numpy() * np.sqrt(np.mean(abs(mine) ** 2))
    matrices = np.moveaxis(mine.reshape(3, 2, 2, -1), 3, 1).reshape(-1, 2, 2)
    distance = abs(drawn[:, None] - matrices).max((2, 3))
    assert max(distance.min(0).max(), distance.min(1).max()) < 1e-5


def test_a_data_set_is_compact_and_obeys_its_model(tmp_path):
    keys = {"streams": 8, "antennas": 8, "frames": 20}
    dataset(write_flat_recipe(tmp_path, **keys), tmp_path / "small")
    assert sum(path.stat().st_size for path in (tmp_path / "small").iterdir()) < 20_000
    keys |= {"antennas": 12, "vectors": 300, "frames_per_shard": 7, "snr_db": [0, 20]}
    dataset(write_flat_recipe(tmp_path, **keys), tmp_path / "set")
    y, x, h, noise_power, bits, mask = DataSet(tmp_path / "set").batch(range(20))
    assert (y.shape, h.shape, bits.shape) == ((20, 12, 300), (20, 12, 8), (20, 8, 4, 300))
    torch.testing.assert_close(power(y - h @ x).mean((1, 2)), noise_power, rtol=0.07, atol=0)
    np.testing.assert_array_equal(Constellation(4).map(bits.movedim(2, -1).numpy()), x)
    assert mask.shape == (20, 300) and mask.all()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"streams": 17}, "streams must be between 1 and 16"),
        ({"antennas": 65}, "antennas must be between 1 and 64"),
        ({"vectors": 0}, "vectors"),
        ({"modulation": "qam32"}, "modulation must be one of"),
        ({"streams": None}, "needs the key waveform, or streams"),
        ({"channel": 'model = "tdl-a"'}, "one of awgn, rayleigh, rician, array"),
        ({"channel": 'model = "rayleigh"\ndoppler_hz = 5'}, "unknown key 'doppler_hz'"),
        ({"channel": 'model = "rayleigh"\ncorrelation = 1'}, "correlation"),
        ({"channel": 'model = "array"\nfile = "h.npy"', "antennas": 3}, "at least 3 antennas"),
        ({"channel": 'model = "array"\nfile = "absent.npy"'}, "absent.npy"),
    ],
)
def test_a_wrong_recipe_is_refused_with_its_cause(keys, cause, tmp_path):
    np.save(tmp_path / "h.npy", np.ones((4, 2, 2), complex))
    with pytest.raises(ArgandError, match=cause):
        load_recipe(write_flat_recipe(tmp_path, **keys))


def test_the_real_twin_starts_as_the_same_detector_with_more_weights(tmp_path, rng):
    recipe = load_recipe(write_flat_recipe(tmp_path))
    seen = observation_of(recipe.pick(50, rng, False).examples, recipe.constellation)
    both = []
    for kind in (LearnedEpDetector, RealEpDetector):
        torch.manual_seed(0)
        both.append(kind())
    torch.testing.assert_close(both[0](seen), both[1](seen))
    assert real_parameters(both[1]) - real_parameters(both[0]) == 4 * 2 * (3 * 6 + 6)
    assert not any(weight.is_complex() for weight in both[1].parameters())


@pytest.mark.parametrize("detector", ["ep", "real-ep", "Polisher"])
def test_detectors_train_on_a_data_set_and_are_evaluated(detector, tmp_path, monkeypatch):
    monkeypatch.setattr("argand_sim.training.loop._REPORTS", 1)
    dataset(write_flat_recipe(tmp_path, streams=3, frames=3000, vectors=4, snr_db=12))
    code, weights = ROOT / "examples" / "own_networks.py", tmp_path / "w.safetensors"
    reports = []
    monkeypatch.setattr(
        "argand_sim.training.curves.plot_losses", lambda *given: reports.append(given[0])
    )
    train(weights, [str(tmp_path / "flat")], detector=detector, code=code, steps=40)
    first, last = reports[-1]
    assert list(last.validation) == ["detector"]
    assert last.validation["detector"] < first.validation["detector"]
    evaluate(tmp_path / "flat", [str(weights)], frames=500, code=code, json=tmp_path / "e.json")
    ((point,),) = (
        r["points"] for r in json.loads((tmp_path / "e.json").read_text())["receivers"].values()
    )
    assert 0 < point["ber"]["value"] < 0.08


def test_only_a_detector_has_anything_to_learn_there(tmp_path):
    path = write_flat_recipe(tmp_path)
    with pytest.raises(ArgandError, match="trains only a detector"):
        train(tmp_path / "w.safetensors", [str(path)], estimator="cnn")
    with pytest.raises(ArgandError, match="no waveform: the detector must be zf"):
        evaluate(path, ["ls-lmmse"])
    train(tmp_path / "w.safetensors", [str(path)], steps=1)
    estimators = (load_weights(each).estimator for each in (tmp_path / "w.safetensors", SHIPPED))
    torch.testing.assert_close(*(each.state_dict() for each in estimators))
