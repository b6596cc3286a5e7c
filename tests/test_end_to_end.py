"""Users' networks that see whole grids: end-to-end receivers, and estimators."""

import json
import shutil

import numpy as np
import pytest
import torch

import argand
from argand.errors import ArgandError
from argand.models.user_code import load_classes
from argand.models.weights import load_weights
from argand.nn import nmse
from argand.receivers import load_receiver
from argand.waveform import load_waveform
from argand_sim.cli.recipes import evaluate
from argand_sim.cli.train import train
from argand_sim.datasets.recipes import Recipe
from support import RECIPES, ROOT, payload_of, simulate, write_recipe

EXAMPLE = ROOT / "examples" / "grid_network.py"
UPLINK = (RECIPES / "urban-uplink.waveform.toml").as_posix()
BURST = load_waveform("burst-2x2")


@pytest.fixture(autouse=True)
def brief_validation(monkeypatch):
    monkeypatch.setattr("argand_sim.training.loop._VALIDATION_BATCHES", 2)
    monkeypatch.setattr("argand_sim.training.loop._REPORTS", 1)


def network_with(folder, inputs, body, role="network", steps=1, waveform="burst-2x2"):
    """Train a class with one gain, and return the options that receive with it."""
    (code := folder / "mine.py").write_text(
        "import torch\nclass Mine(torch.nn.Module):\n  def __init__(self):\n"
        "    super().__init__()\n    self.gain = torch.nn.Parameter(torch.ones(()))\n"
        f"  def forward(self, {inputs}):\n    {body}\n"
    )
    weights, data = folder / "w.safetensors", [str(write_recipe(folder, waveform, snr_db=5))]
    train(weights, data, code=code, steps=steps, force=True, **{role: "Mine"})
    return {"receiver": weights, "code": code}


def test_the_example_learns_to_beat_its_start_and_decodes_from_samples(tmp_path):
    recipe, weights = write_recipe(tmp_path, UPLINK, snr_db=9), tmp_path / "w.safetensors"
    train(weights, [str(recipe)], network="GridCnn", code=EXAMPLE, steps=30, learning_rate=0.05)
    names = [str(weights), "ls-lmmse", f"true-{weights}"]
    evaluate(recipe, names, frames=12, rounds=0, code=EXAMPLE, json=tmp_path / "e.json")
    curves = json.loads((tmp_path / "e.json").read_text())["receivers"]
    ours, start, given = (curves[name]["points"][0]["ser"]["value"] for name in names)
    assert given < ours < 0.98 * start
    networks = load_weights(weights, load_classes(EXAMPLE))
    assert networks.network.second.layers[-1].weight.imag.abs().max() > 0
    # Its weights serve another waveform and number of antennas too.
    air = simulate(BURST, 3, "tdl-a", antennas=3, snr_db=25, cfo_hz=2e4)
    found = argand.receive(air, BURST, receiver=weights, code=EXAMPLE, channel=True)
    assert found.payloads == [*map(payload_of(BURST), range(3))]
    assert found.channel.shape == (3, 3, 2, 47, 105)
    assert [packet.snr_db for packet in found.packets] == pytest.approx([25] * 3, abs=4)


def test_every_pass_is_the_networks_and_an_edit_of_its_code_shows(tmp_path):
    options = network_with(tmp_path, "grid", "return self.gain * grid.lmmse(grid.h).llr")
    air = simulate(BURST, 2, snr_db=30)
    assert len(argand.receive(air, BURST, **options).payloads) == 2
    options["code"].write_text(options["code"].read_text().replace("return ", "return -"))
    packets = argand.receive(air, BURST, **options).packets
    assert [(packet.crc_ok, packet.rounds) for packet in packets] == [(False, 0)] * 2


def test_a_network_that_takes_priors_gets_the_decoders(tmp_path, rng):
    body = "self.seen = prior; return self.gain * grid.lmmse(grid.h).llr"
    options = network_with(tmp_path, "grid, prior", body)
    classes = load_classes(options["code"])
    receiver = load_receiver(str(options["receiver"]), BURST, user_classes=classes)
    network = receiver.backend.plan(BURST.format, 2).network
    recipe = Recipe(write_recipe(tmp_path, channel='model = "awgn"', snr_db=30))
    assert receiver(recipe.pick(1, rng, False).examples.y).passed.all() and not network.seen.any()
    sent = recipe.draw(1, rng)
    assert receiver(sent._replace(snr_db=torch.tensor([3.0])).received(rng).y).rounds > 0
    prior, is_data = network.seen, torch.from_numpy(BURST.layout.data[:, BURST.layout.band])
    assert prior.shape == (1, 2, 4, 47, 105) and not prior[..., ~is_data].any()
    on_i = prior[:, :, 0]
    assert (on_i * sent.x.real > 0)[on_i != 0].float().mean() > 0.6


def test_such_weights_are_fine_tuned_on_recordings(tmp_path, capsys):
    options = network_with(tmp_path, "grid", "return self.gain * grid.lmmse(grid.h).llr")
    np.save(tmp_path / "air.npy", simulate(BURST, 40, snr_db=14))
    start, tuned = str(options["receiver"]), tmp_path / "tuned.safetensors"
    train(
        tuned, [str(tmp_path / "air.npy")], "burst-2x2", code=options["code"], start=start, steps=3
    )
    assert "On 10 held-out frames" in capsys.readouterr().out
    classes = load_classes(options["code"])
    before, after = (load_weights(path, classes) for path in (options["receiver"], tuned))
    assert before.network.gain != after.network.gain


def test_an_estimator_may_see_all_antennas_and_the_grid(tmp_path, rng):
    """With one channel for all antennas, their mean is better than any link's own estimate."""
    np.save(tmp_path / "h.npy", np.ones((1, 4, 1, 105)))
    body = (
        "assert grid.y.shape == grid.h[:, :, 0].shape and grid.pilots.shape[1:] == (47, 105); "
        "return self.gain * grid.h.mean(1, keepdim=True).expand_as(grid.h)"
    )
    options = network_with(tmp_path, "grid", body, "estimator", waveform="burst-1x1")
    channel = 'model = "array"\nfile = "h.npy"'
    recipe = Recipe(write_recipe(tmp_path, "burst-1x1", "antennas = 4", channel, snr_db=10))
    y, _, h, _ = recipe.pick(4, rng, False).examples
    classes = load_classes(options["code"])
    ours, plain = (
        nmse(
            load_receiver(name, recipe.waveform, user_classes=classes).fitter.estimator(9 * y).h,
            9 * h,
        )
        for name in (str(options["receiver"]), "ls-lmmse")
    )
    assert float(ours / plain) == pytest.approx(1 / 4, rel=0.2)


@pytest.mark.parametrize(
    ("role", "body", "cause"),
    [
        ("network", "return grid.y.real", r"LLRs .* here \[4, 2, 4, 47, 105\], but returned .*47"),
        ("network", "return grid.lmmse(grid.h)", "but returned Detection"),
        ("network", "return grid.channel", "mine.py, line 7: AttributeError"),
        ("network", "return grid.lmmse(grid.h).llr", "does not depend on its parameters"),
        ("network", "return self.gain * grid.lmmse(grid.h).llr / 0", "validation loss is inf"),
        ("estimator", "return grid.y", r"shaped as its input h, here \[8, 2, 2, 47, 105\]"),
    ],
)
def test_a_mistake_in_such_a_network_is_named(role, body, cause, tmp_path):
    with pytest.raises(ArgandError, match=cause):
        network_with(tmp_path, "grid", body, role)


def test_what_a_network_cannot_do_is_refused(tmp_path):
    options = network_with(tmp_path, "grid", "return self.gain * grid.lmmse(grid.h).llr")
    air, output = np.zeros((99, 2), complex), tmp_path / "other.safetensors"
    with pytest.raises(ArgandError, match="end-to-end network needs a waveform of fixed frames"):
        argand.receive(air, "wifi", **options)
    with pytest.raises(ArgandError, match=r"'Mine' is not built in.*--code"):
        argand.receive(air, BURST, receiver=options["receiver"])
    with pytest.raises(ArgandError, match="end-to-end network, which needs a waveform"):
        evaluate(RECIPES / "flat-8x8.toml", [str(options["receiver"])], code=options["code"])
    recipe = str(shutil.copy(RECIPES / "indoor-2x2.toml", tmp_path))
    for data, more in (([], {}), ([recipe], {"detector": "ep"})):
        with pytest.raises(ArgandError, match="trained alone, on a recipe"):
            train(output, data, network="Mine", code=options["code"], **more)
