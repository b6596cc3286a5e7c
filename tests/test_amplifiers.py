"""The simulator's transmitters, in streams and in recipes."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import special

from argand.errors import ArgandError
from argand.models.weights import load_weights
from argand.nn import nmse
from argand.stream import Samples
from argand_sim.cli.recipes import dataset
from argand_sim.datasets.recipes import Recipe
from argand_sim.datasets.shards import DataSet
from argand_sim.radio.amplifiers import AMPLIFIERS, TransmitterFaults, distort_grids
from argand_sim.radio.transmitter import Amplifiers
from argand_sim.training.sources import material_of, open_simulated
from hardware_support import HOT, LINEAR, NR, radiated
from support import argand, assert_refused, cut, joined, payload_of, write_recipe

LEVELS = torch.linspace(0.01, 4, 400).to(torch.cfloat)


def grids_of(x):
    """The first slot's [stream, symbol, bin]."""
    layout = NR.layout
    bodies = x.T[:, layout.body_starts[:, None] - 3 + np.arange(layout.fft_size)]
    return torch.from_numpy(np.fft.fft(bodies, norm="ortho")[..., layout.subcarriers] / NR.gain)


def test_rapps_curve_is_3_db_down_over_its_smoothness_at_saturation():
    for smoothness in (1, 2, 10):
        out = TransmitterFaults(backoff_db=0, smoothness=smoothness).apply(torch.ones(1) + 0j)
        assert float(out.abs()) == pytest.approx(2 ** (-0.5 / smoothness))


def test_salehs_curve_peaks_at_saturation_and_folds_back():
    out = TransmitterFaults(amplifier="saleh", backoff_db=0).apply(LEVELS).abs()
    assert (float(out.max()), float(LEVELS[out.argmax()].real)) == pytest.approx((1, 2), abs=0.01)
    assert out[-1] < 0.85


def test_a_hard_limiters_mean_gain_is_the_textbooks():
    """Ochiai and Imai, 2002, for Gaussian signals."""
    ratio = 10 ** (2 / 20)
    gain = 1 - math.exp(-(ratio**2)) + math.sqrt(math.pi) / 2 * ratio * special.erfc(ratio)
    limiter = TransmitterFaults(backoff_db=2, smoothness=20)
    assert limiter.mean_gain() == pytest.approx(gain, abs=0.005)


@pytest.mark.parametrize("amplifier", AMPLIFIERS)
def test_a_stream_does_not_depend_on_its_cuts(amplifier):
    x, faults = radiated(NR, 1, LINEAR), replace(HOT, amplifier=amplifier, leakage_db=-20)
    whole = joined(Amplifiers(2, faults, 0).run([Samples(x)]))
    pieces = joined(Amplifiers(2, faults, 0).run(cut([Samples(x)], 1000)))
    np.testing.assert_allclose(pieces, whole, atol=1e-5)
    assert abs(len(whole) - len(x)) <= 1


def test_a_stream_and_a_grid_are_distorted_alike():
    sent = NR.transmit([payload_of(NR)(0)])[0]
    faults, layout = replace(HOT, backoff_db=3, image_db=-math.inf), NR.layout
    x, in_stream = (grids_of(each).to(torch.cfloat) for each in (sent, radiated(NR, 1, faults)))
    in_grid = distort_grids(x, torch.as_tensor(layout.subcarriers), layout.used_bins, faults)
    assert nmse(in_grid, x) > 0.01
    assert nmse(in_stream, in_grid) < 0.02 * nmse(in_grid, x)


def test_a_recipes_transmitters_distort_y_and_are_named_in_its_data_set(tmp_path):
    tables = "frames = 4\n[[transmitter]]\nbackoff_db = [2, 3]\nam_pm_deg = 10"
    recipe = write_recipe(tmp_path, settings=tables, snr_db=60)
    dataset(recipe, tmp_path / "set")
    y, x, h, _ = DataSet(tmp_path / "set").read([0, 1, 2, 3])
    assert 0.01 < nmse(y, (h * x[:, None]).sum(2)) < 0.05
    about = json.loads((tmp_path / "set" / "shard-00000.sigmf-meta").read_text())["global"]
    assert about["argand:recipe"]["transmitter"] == [{"backoff_db": [2, 3], "am_pm_deg": 10}]


def test_training_takes_the_distortion_out_as_the_receiver_would(tmp_path, rng):
    recipe = write_recipe(tmp_path, settings="[[transmitter]]\nbackoff_db = 3", snr_db=60)
    material = material_of(open_simulated([str(recipe)]), load_weights(), torch.device("cpu"))
    (y, x, h, _), _ = material.draw(4, rng.clone_state(), False)
    linear = (h * x[:, None]).sum(2)
    assert nmse(material._examples(4, rng, False).y, linear) < nmse(y, linear) / 5
    assert material.amplifier_loss(rng, False).isfinite()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("amplifier = 'tube'", "rapp"),
        ("smoothness = [0, 2]", "smoothness"),
        ("gain = 1", "gain"),
        ("image_db = [-inf, -20]", "finite"),
    ],
)
def test_a_wrong_transmitter_is_refused_by_name(tmp_path, line, cause):
    with pytest.raises(ArgandError, match=cause):
        Recipe(write_recipe(tmp_path, settings=f"[[transmitter]]\n{line}"))


def test_so_it_is_on_the_command_line(tmp_path):
    words = "simulate", "-w", "burst-2x2", "-o", tmp_path / "air.sigmf-meta", "--transmitter"
    assert_refused(argand(*words, "backof_db=3", check=False), "backoff_db")
