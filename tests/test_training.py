"""`argand train`, and weights files."""

import hashlib
import json
import re

import pytest
import torch
from safetensors.torch import save_file

from argand.errors import ArgandError
from argand.io.sigmf.sinks import SigmfSink
from argand.models.networks import PARTS
from argand.models.weights import SHIPPED, load_weights, read_tensors
from argand.nn import nmse
from argand.phy.estimation.denoising import Cnn, Mlp
from argand.receivers import load_receiver
from argand.stream import Samples
from argand_sim.channels import ChannelModel
from argand_sim.cli.recipes import dataset
from argand_sim.cli.train import WIDE_STEPS, train
from argand_sim.datasets.recipes import Recipe
from argand_sim.training.loop import Trainer
from support import RECIPES, ROOT, argand, assert_refused, read_packets, simulate, write_recipe

UPLINK = (RECIPES / "urban-uplink.waveform.toml").as_posix()


@pytest.fixture(autouse=True)
def brief_validation(monkeypatch):
    monkeypatch.setattr("argand_sim.training.loop._VALIDATION_BATCHES", 2)
    monkeypatch.setattr("argand_sim.training.loop._REPORTS", 3)


def validation_losses(text, part):
    return [float(loss) for loss in re.findall(rf"{part} [^|]*validation (\S+)", text)]


def test_the_shipped_weights_are_from_one_run_of_the_plain_command():
    """New weights need a new digest, and so a look at whether their recipe is true."""
    tensors, about = read_tensors(SHIPPED)
    defaults = {"steps": WIDE_STEPS, "seed": 0, "learning_rate": 4e-3, "start": None, "batches": 1}
    assert json.loads(about["recipe"]) == defaults | {"data": [], "parts": [*PARTS]}
    values = [tensors[name].numpy().tobytes() for name in sorted(tensors)]
    assert hashlib.sha256(b"".join(values)).hexdigest()[:16] == "08cf25a8515d9b29"


def test_a_stopped_run_resumes_to_the_very_same_weights(tmp_path, monkeypatch):
    whole, pieces, step = tmp_path / "a.safetensors", tmp_path / "b.safetensors", Trainer._step
    train(whole, steps=12)

    def interrupted(self, number):
        if number == 7:
            raise KeyboardInterrupt
        return step(self, number)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_step", interrupted)
        train(pieces, steps=12)
    assert not pieces.exists()
    with pytest.raises(ArgandError, match="--resume"):
        train(pieces, steps=12)
    with pytest.raises(ArgandError, match="other settings"):
        train(pieces, steps=13, resume=True)
    tensors, about = read_tensors(checkpoint := pieces.with_suffix(".checkpoint"))
    assert ', "batches": 1' in about["run"]
    save_file(tensors, checkpoint, about | {"run": about["run"].replace(', "batches": 1', "")})
    train(pieces, steps=12, resume=True)
    torch.testing.assert_close(read_tensors(pieces)[0], read_tensors(whole)[0], rtol=0, atol=0)
    assert {path.suffix for path in tmp_path.iterdir()} == {".safetensors", ".png"}


def test_a_run_does_not_resume_on_an_edited_recipe(tmp_path, monkeypatch):
    output, data = tmp_path / "w.safetensors", [str(write_recipe(tmp_path, UPLINK))]
    monkeypatch.setattr(Trainer, "_step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(output, data)
    write_recipe(tmp_path, UPLINK, snr_db=3)
    with pytest.raises(ArgandError, match="other settings: data_recipe"):
        train(output, data, resume=True)


def test_both_networks_learn_from_a_data_set(tmp_path, capsys):
    dataset(write_recipe(tmp_path, UPLINK, "frames = 40", snr_db=[5, 15]))
    train(tmp_path / "w.safetensors", [str(tmp_path / "recipe")], steps=45, learning_rate=0.01)
    printed = capsys.readouterr().out
    for part in ("estimator", "detector"):
        first, *_, last = validation_losses(printed, part)
        assert last < first
    recipe = json.loads(read_tensors(tmp_path / "w.safetensors")[1]["recipe"])
    assert recipe["data_recipe"]["frames"] == 40


@pytest.mark.parametrize("name", ["mlp", "cnn", "real-mlp", "real-cnn"])
def test_plain_estimators_learn_to_beat_least_squares(name, tmp_path, rng):
    path, output = write_recipe(tmp_path, UPLINK, snr_db=0), tmp_path / "w.safetensors"
    train(output, [str(path)], estimator=name, width=32, steps=50, learning_rate=0.02)
    recipe = Recipe(path)
    y, _, h, _ = recipe.pick(16, rng, True).examples
    trained, plain = (
        nmse(load_receiver(receiver, recipe.waveform).fitter.estimator(y).h, h)
        for receiver in (str(output), "ls-lmmse")
    )
    assert trained < 0.9 * plain
    torch.testing.assert_close(
        *(load_weights(weights).detector.state_dict() for weights in (output, SHIPPED))
    )


@pytest.mark.parametrize("kind", [Mlp, Cnn])
@pytest.mark.parametrize("real", [False, True])
def test_only_the_complex_estimators_are_phase_equivariant(kind, real, rng):
    network = kind(16, real)
    for weight in network.parameters():
        weight.data.normal_(0, 0.1, generator=rng)
    h, noise_var = torch.randn(2, 14, 31, dtype=torch.cfloat, generator=rng), torch.ones(2, 1, 1)
    assert torch.allclose(network(1j * h, noise_var), 1j * network(h, noise_var), atol=1e-5) != real


def test_a_users_own_networks_train_and_then_receive(tmp_path):
    code, weights, air = (
        ROOT / "examples" / "own_networks.py",
        tmp_path / "w.safetensors",
        tmp_path / "air.sigmf-meta",
    )
    train(
        weights,
        [str(RECIPES / "indoor-2x2.toml")],
        estimator="Smoother",
        detector="Polisher",
        code=code,
        steps=6,
    )
    argand("simulate", "-w", "burst-2x2", "-o", air, "--frames", 4)
    words = (
        "receive",
        air,
        "-w",
        "burst-2x2",
        "--receiver",
        weights,
        "--packets",
        tmp_path / "p.jsonl",
    )
    assert_refused(argand(*words, check=False), "give its file with --code")
    argand(*words, "--code", code)
    assert [packet["crc_ok"] for packet in read_packets(tmp_path / "p.jsonl")] == [True] * 4


@pytest.mark.parametrize(
    ("role", "body", "cause"),
    [
        ("estimator", "return self.layer(given[0])", "mine.py, line 7: RuntimeError"),
        ("estimator", "return given[0].abs()", "Mine must return a complex tensor"),
        ("detector", "return given[0].y", "Mine must return a Detection"),
        ("detector", "return (", "mine.py: SyntaxError: .* line 7"),
    ],
)
def test_a_mistake_in_a_users_network_is_named(tmp_path, role, body, cause):
    (code := tmp_path / "mine.py").write_text(
        "from torch import nn\nclass Mine(nn.Module):\n  def __init__(self):\n"
        "    super().__init__()\n    self.layer = nn.Linear(3, 3)\n"
        f"  def forward(self, *given):\n    {body}\n"
    )
    with pytest.raises(ArgandError, match=cause):
        train(
            tmp_path / "w.safetensors",
            [str(RECIPES / "indoor-2x2.toml")],
            code=code,
            **{role: "Mine"},
        )


def held_out_scores(printed):
    """Before and after: the bit cross-entropy, and the frames that the default receiver decodes."""
    rows = (re.search(rf"\n{row} +(\S+) +\S+ +\d+ +(\d+)", printed) for row in ("before", "after"))
    return [(float(row[1]), int(row[2])) for row in rows]


def test_fine_tuning_improves_the_shipped_weights_on_held_out_frames(tmp_path, capsys):
    air, tuned = tmp_path / "air.sigmf-meta", tmp_path / "tuned.safetensors"
    waveform = Recipe(write_recipe(tmp_path, UPLINK)).waveform
    site = ChannelModel(name="tdl-c", delay_spread_s=600e-9, doppler_hz=5)
    samples = simulate(waveform, 60, site, antennas=3, snr_db=9, cfo_hz=3e3)
    list(SigmfSink(air, 3).run([Samples(samples, sample_rate_hz=waveform.sample_rate_hz)]))
    train(tuned, [str(air)], waveform=UPLINK, steps=45)
    (before, decoded_before), (after, decoded_after) = held_out_scores(capsys.readouterr().out)
    assert after < 0.999 * before
    assert decoded_after == decoded_before == 15
    (new, about), shipped = read_tensors(tuned), read_tensors(SHIPPED)[0]
    assert json.loads(about["recipe"])["start"] == "neural"
    moved = {name.partition(".")[0] for name in new if not new[name].equal(shipped[name])}
    assert moved == {*PARTS}


def test_fine_tuning_on_a_recording_helps_on_held_out_frames(tmp_path, capsys):
    """It starts from networks that have hardly been trained, so that there is much to gain."""
    start, air = tmp_path / "start.safetensors", tmp_path / "air.sigmf-meta"
    train(start, steps=1)
    waveform = Recipe(write_recipe(tmp_path, UPLINK)).waveform
    samples = simulate(waveform, 60, ChannelModel(doppler_hz=100), antennas=3, snr_db=9, cfo_hz=3e3)
    list(SigmfSink(air, 3).run([Samples(samples, sample_rate_hz=waveform.sample_rate_hz)]))
    tuning = {"waveform": UPLINK, "start": str(start), "steps": 45, "learning_rate": 0.01}
    train(tmp_path / "tuned.safetensors", [str(air)], **tuning)
    printed = capsys.readouterr().out
    (before, _), (after, _) = held_out_scores(printed)
    assert "On 15 held-out frames" in printed
    assert after < before

    list(SigmfSink(air, 3).run([Samples(samples[:9000], sample_rate_hz=waveform.sample_rate_hz)]))
    with pytest.raises(ArgandError, match="frames passed their CRC"):
        train(tmp_path / "none.safetensors", [str(air)], **tuning)


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({}, "not hold Argand"),
        ({"argand_weights": "9"}, "format 9"),
        ({"argand_weights": "1"}, "missing"),
        ({"argand_weights": "1", "design": '{"estimator": "os.system"}'}, "--code"),
        ({"argand_weights": "1", "design": '{"width": 1000000}'}, "width"),
    ],
)
def test_foreign_weights_are_refused(tmp_path, metadata, cause):
    save_file({"x": torch.ones(1)}, tmp_path / "w.safetensors", {"by": "somebody", **metadata})
    with pytest.raises(ArgandError, match=cause):
        load_weights(tmp_path / "w.safetensors")
