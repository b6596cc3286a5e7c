"""Training and evaluation on a GPU make their frames there."""

import numpy as np
import pytest

from argand.models.weights import load_weights
from argand.receivers import load_receiver
from argand.waveform import load_waveform
from argand_sim.cli.recipes import dataset
from argand_sim.datasets.recipes import Recipe
from argand_sim.evaluation import sweep
from argand_sim.training.loop import Plan, Trainer
from argand_sim.training.sources import material_of, open_simulated
from gpu_simulator import DEVICE
from support import write_recipe

WAVEFORM = (
    'kind = "burst"\nstreams = 2\nmodulation = "qpsk"\nsample_rate_hz = 1e7\ndata_symbols = 20'
)
CHANNELS = {
    "tdl": 'model = "tdl-c"\ncorrelation = 0.3\ndoppler_hz = [0, 200]',
    "fixed": 'model = "awgn"\n[[channel]]\nmodel = "random"',
    "array": 'model = "array"\nfile = "h.npy"',
    "sionna": 'model = "cdl-a"',
}


def recipe_in(folder, channel):
    (folder / "w.toml").write_text(WAVEFORM)
    np.save(
        folder / "h.npy",
        np.eye(2)[None, :, :, None]
        * np.ones(len(load_waveform(folder / "w.toml").layout.subcarriers)),
    )
    settings = "radio_faults = true\nnormalise = true\nframes = 12"
    return write_recipe(folder, "w.toml", settings, CHANNELS[channel])


def trainer_on(device, data):
    networks = load_weights().to(device)
    source = open_simulated(data) if data else None
    material = material_of(source, networks, next(networks.parameters()).device)
    return Trainer(networks, material, Plan(data, ["estimator", "detector"], 200, 0, 1e-3, None))


@pytest.mark.parametrize("source", ["wide", "data set", *CHANNELS])
def test_training_takes_steps(source, gpu, tmp_path):
    if source == "sionna":
        pytest.importorskip("sionna")
    data = [] if source == "wide" else [str(recipe_in(tmp_path, source.replace("data set", "tdl")))]
    if source == "data set":
        dataset(tmp_path / "recipe.toml", tmp_path / "set")
        data = [str(tmp_path / "set")]
    trainer = trainer_on(gpu, data)
    before = [weight.detach().cpu() for weight in trainer.networks.parameters()]
    assert np.isfinite([trainer._step(step) for step in (100, 101, 102)]).all()
    after = [weight.detach().cpu() for weight in trainer.networks.parameters()]
    assert sum(not old.equal(new) for old, new in zip(before, after, strict=True)) > 10


def test_no_channel_or_noise_goes_up_in_training_or_evaluation(simulated, tmp_path):
    recipe = Recipe(path := recipe_in(tmp_path, "tdl"))
    layout = recipe.waveform.layout
    symbol_bytes = 8 * layout.streams * layout.symbols * len(layout.subcarriers)
    trainer, receiver = (
        trainer_on(DEVICE, [str(path)]),
        load_receiver("neural", recipe.waveform, DEVICE),
    )
    receiver.warm_up(2)
    receiver.fitter.to(DEVICE)
    simulated.forget()
    trainer._step(1)
    # Only the symbols do, as the host encodes them. A channel would be twice as much again.
    assert 1 < simulated.counts["up"] / (2 * trainer.material.frames * symbol_bytes) < 1.5
    simulated.forget()
    sweep(recipe, {"neural": receiver}, [20, 30], frames=16)
    assert 1 < simulated.counts["up"] / (16 * symbol_bytes) < 2


def test_an_evaluation_gives_the_cpus_curve(gpu, tmp_path):
    (tmp_path / "w.toml").write_text(WAVEFORM)
    recipe = Recipe(write_recipe(tmp_path, "w.toml", channel='model = "awgn"'))
    ours, theirs = (
        sweep(recipe, {"": load_receiver("neural", recipe.waveform, device)}, [6], 32)[""][0].rates
        for device in (gpu, "cpu")
    )
    assert ours["ser"].value == pytest.approx(theirs["ser"].value, rel=0.25)
    assert ours["ser"].value > 0 == ours["bler"].value
