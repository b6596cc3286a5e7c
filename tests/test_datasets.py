"""Recipes, data sets and evaluation."""

import json
from pathlib import Path

import numpy as np
import pytest
import sigmf
import torch

from argand.errors import ArgandError
from argand.io.sigmf.source import SigmfSource
from argand.nn import power
from argand.receivers import load_receiver
from argand.waveform import load_waveform
from argand_sim.cli.recipes import dataset
from argand_sim.curves import needed_snr_db
from argand_sim.datasets.recipes import Recipe
from argand_sim.datasets.shards import DataSet
from argand_sim.evaluation import sweep
from argand_sim.trials import METRICS
from support import (
    RECIPES,
    argand,
    assert_refused,
    qam_error_rate,
    receive,
    wifi_like,
    write_recipe,
)

UPLINK = (RECIPES / "urban-uplink.waveform.toml").as_posix()


def grid_file(folder):
    layout = wifi_like().layout
    (folder / "deep").mkdir()
    np.savez(
        folder / "deep" / "l.npz",
        known=layout.known,
        data=layout.data,
        prefix_samples=layout.prefix_samples,
    )
    text = 'kind = "grid"\nmodulation = "qpsk"\nsample_rate_hz = 5e6\nlayout = "deep/l.npz"'
    (folder / "grid.toml").write_text(text)
    return "grid.toml"


@pytest.mark.parametrize("kind", ["burst", "nr", "grid"])
def test_a_data_set_is_valid_sigmf_obeys_its_model_and_replays(kind, tmp_path):
    waveform = {"burst": "burst-2x2", "nr": UPLINK}.get(kind) or grid_file(tmp_path)
    dataset(write_recipe(tmp_path, waveform, "antennas = 3\nframes = 13\nframes_per_shard = 7"))
    folder = tmp_path / "recipe"
    link, files = load_waveform(folder / "waveform.toml"), sorted(folder.glob("*.sigmf-meta"))
    assert len(files) == 10
    for path in files:
        sigmf.fromfile(path).validate()

    # With nothing but the sigmf library and numpy, as docs/datasets.md says.
    layout = link.layout
    y, x, h = (sigmf.fromfile(folder / f"shard-00001{part}") for part in ("", "-x", "-h"))
    mark = y.get_annotations()[2]
    windows = mark["core:sample_start"] + layout.body_starts[:, None] + np.arange(layout.fft_size)
    y = np.fft.fft(y.read_samples()[windows], axis=1, norm="ortho")[:, layout.subcarriers]
    x, h = x.read_samples().reshape(6, *y.shape[:2], 2, 1), h.read_samples().reshape(6, *y.shape, 2)
    assert np.var(y - (h[2] @ x[2])[..., 0]) == pytest.approx(mark["argand:noise_power"], rel=0.06)

    y, x, h, noise_power = DataSet(folder).read(list(range(13)))
    noise = power(y - (h * x[:, None]).sum(2)).mean((1, 2, 3))
    torch.testing.assert_close(noise, noise_power, rtol=0.06, atol=0)
    packets = receive(link, SigmfSource([folder / "shard-00001.sigmf-meta"]))
    payloads = [
        b"".join(p.payload for p in packets if p.sample == n)
        for n in sorted({p.sample for p in packets})
    ]
    sent = x[7:, :, layout.data[:, layout.band]].mT
    torch.testing.assert_close(torch.from_numpy(link.encode(payloads, 7)), sent)


def test_the_seed_fixes_a_data_set_and_an_old_one_is_replaced_only_when_asked(tmp_path):
    def make(name, settings, force=False):
        dataset(
            write_recipe(tmp_path, settings=f"frames_per_shard = 2\n{settings}", snr_db=[9, 25]),
            tmp_path / name,
            force,
        )
        return [path.read_bytes() for path in sorted((tmp_path / name).glob("*.sigmf-data"))]

    longer = make("a", "frames = 6")
    (tmp_path / "a" / "notes.txt").write_text("mine")
    with pytest.raises(ArgandError, match="--force"):
        make("a", "frames = 4")
    assert make("a", "frames = 4", force=True) == longer[:10]
    assert (tmp_path / "a" / "notes.txt").read_text() == "mine"
    assert len({*longer, *make("b", "frames = 2\nseed = 1")}) == 20


def test_a_cut_data_set_is_refused(tmp_path):
    dataset(write_recipe(tmp_path, settings="frames = 3"))
    path = tmp_path / "recipe" / "shard-00000-h.sigmf-data"
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ArgandError, match="shorter"):
        DataSet(tmp_path / "recipe")


@pytest.mark.parametrize("model", ["cdl-a", "cdl-d", "umi", "uma"])
def test_sionnas_channels_are_seeded_move_and_fit_the_receiver(model, tmp_path):
    recipe = Recipe(
        write_recipe(tmp_path, UPLINK, "antennas = 4", f'model = "{model}"\ndoppler_hz = 200')
    )
    first, again = (
        recipe.pick(12, torch.Generator().manual_seed(0), False).examples for _ in range(2)
    )
    assert (first.h == again.h).all()
    assert 0.5 < power(first.h).mean() < 2
    assert 0.01 < power(first.h[..., -1, :] - first.h[..., 0, :]).mean() < 0.4
    error = power(load_receiver("neural", recipe.waveform).fitter.estimator(first.y).h - first.h)
    assert error.mean((1, 2, 3, 4)).median() < 3e-3


def test_a_users_own_responses_are_used(tmp_path, rng):
    frequencies_hz, gains = np.linspace(-5e6, 5e6, 60), np.arange(1, 7).reshape(1, 3, 2, 1)
    h = gains * (1 + 0.5 * np.exp(-2j * np.pi * 3e-7 * frequencies_hz))
    np.savez(tmp_path / "mine.npz", h=h, frequencies_hz=frequencies_hz)
    path = write_recipe(tmp_path, channel='model = "array"\nfile = "mine.npz"')
    drawn, at_hz = Recipe(path).draw(1, rng).h[0, :, :, 0].abs(), np.arange(-52, 53) * 1e7 / 128
    expected = abs(gains[0, :2] * (1 + 0.5 * np.exp(-2j * np.pi * 3e-7 * at_hz)))
    np.testing.assert_allclose(drawn, expected / np.std([h, -h]), rtol=1e-3)
    for arrays, cause in (
        ({"h": h, "frequencies_hz": frequencies_hz / 2}, "must reach from"),
        ({"h": h}, "105 bins"),
        ({"h": np.array([None])}, "pickle"),
    ):
        np.savez(tmp_path / "mine.npz", **arrays)
        with pytest.raises(ArgandError, match=cause):
            Recipe(path)


@pytest.mark.parametrize(
    ("settings", "channel", "cause"),
    [
        ("antenas = 2", 'model = "awgn"', "did you mean antennas"),
        ("", 'model = "tdl-a"\ndopler_hz = 1', "did you mean doppler_hz"),
        ("", 'model = "tdl-q"', "must be one of"),
        ("", 'model = "tdl-a"\ndoppler_hz = [-5, 5]', "Doppler"),
        ("antennas = 1", 'model = "awgn"', "antennas must be between 2"),
        ("version = 2", 'model = "awgn"', "version"),
        ("frames = 0", 'model = "awgn"', "frames"),
    ],
)
def test_a_wrong_recipe_is_refused_with_its_cause(tmp_path, settings, channel, cause):
    with pytest.raises(ArgandError, match=cause):
        dataset(write_recipe(tmp_path, settings=settings, channel=channel))
    assert [path.name for path in tmp_path.iterdir()] == ["recipe.toml"]


@pytest.mark.parametrize("name", ["indoor-2x2", "urban-uplink", "hot-amplifiers"])
def test_the_shipped_recipes_draw_frames(name, rng):
    assert Recipe(RECIPES / f"{name}.toml").pick(3, rng, False).examples.y.isfinite().all()


def test_a_sweeps_intervals_hold_the_theory(tmp_path):
    text = 'kind = "burst"\nstreams = 1\nmodulation = "qpsk"\nsample_rate_hz = 1e6\ncode_rate = 1'
    Path(tmp_path / "w.toml").write_text(text)
    recipe = Recipe(write_recipe(tmp_path, "w.toml", channel='model = "awgn"'))
    points = sweep(recipe, {"": load_receiver("neural", recipe.waveform)}, [7, 11, 13, 16], 60)[""]
    _, low, high = points[0].rates["ser"]
    assert low < qam_error_rate(2, 10**0.697) < high < 1.1 * low
    assert points[0].rates["ber"].value == pytest.approx(low / 2, rel=0.1)
    assert points[0].rates["bler"] == pytest.approx((1, 0.025 ** (1 / 60), 1))
    assert points[3].rates["bler"] == pytest.approx((0, 0, 1 - 0.025 ** (1 / 60)))
    assert needed_snr_db(points) == pytest.approx(12.5, abs=0.6)
    assert points[3].rates["nmse"].high < 1e-3


def test_evaluate_gives_a_table_json_and_a_plot(tmp_path):
    words = "evaluate", write_recipe(tmp_path), "--frames", 8, "--json", "e.json", "--plot", "e.png"
    assert "ls-lmmse" in argand(*words, "--snr-db", "0:20:10", cwd=tmp_path).stdout
    curves = json.loads((tmp_path / "e.json").read_text())["receivers"]
    for ours, theirs in zip(curves["neural"]["points"], curves["ls-lmmse"]["points"], strict=True):
        assert all(
            ours[name]["low"] <= ours[name]["value"] <= ours[name]["high"] for name in METRICS
        )
        assert ours["nmse"]["value"] < theirs["nmse"]["value"]
    assert (tmp_path / "e.png").read_bytes().startswith(b"\x89PNG")
    assert_refused(argand(*words, cwd=tmp_path, check=False), "e.json exists")
