"""Files that earlier releases wrote or read give the same values today. See data/README.md."""

import base64
import json
import shutil
import tomllib

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import argand
from argand.graphs import Graph, block_type, load_graph
from argand.io.zeromq.frame_messages import unpack_frames
from argand.models.weights import load_weights
from argand.stream import Source
from argand.waveform import load_waveform
from argand_sim.cli.recipes import dataset, evaluate
from argand_sim.cli.train import train
from argand_sim.datasets.recipes import Recipe
from argand_sim.datasets.shards import DataSet
from support import DATA, add, packets_of, read_packets

RELEASED = DATA / "released"
RECIPE_KINDS = {"0.1.0": "grid", "0.2.0": "nr-pusch"}
TRAINING = {"estimator": "kernel", "width": 4, "steps": 40, "learning_rate": 0.02, "device": "cpu"}
MESSAGE_ARRAYS = {
    "frames": {"grid": "<c8"},
    "estimates": {"grid": "<c8", "channel": "<c8", "channel_var": "<f4", "noise_cov": "<c8"},
    "symbols": {"symbols": "<c8", "error_var": "<f4", "llr": "<f4"},
}
only_from_0_2 = pytest.mark.parametrize("release", ["0.2.0"], indirect=True)


@pytest.fixture(params=RECIPE_KINDS)
def release(request, tmp_path):
    """A copy of one release's folder, so that no test can change the stored files."""
    return shutil.copytree(RELEASED / request.param, tmp_path / request.param)


def received(waveform, recording, receiver="neural"):
    graph = Graph(waveform, device="cpu").add("recording", path=str(recording)).add("synchroniser")
    return packets_of(graph.add("equaliser", receiver=receiver).add("decoder"))


def as_logged(packets):
    return [vars(packet) | {"payload": packet.payload.hex()} for packet in packets]


def assert_as_released(packets, release, kind):
    """The two frames hold the bytes that were sent, and the facts that the release logged."""
    size = 2 * load_waveform(release / f"{kind}.toml").payload_bytes
    assert (
        "".join(p["payload"] for p in packets) == (release / "sent.bin").read_bytes()[:size].hex()
    )
    for packet, logged in zip(packets, read_packets(release / f"{kind}.jsonl"), strict=True):
        for key in ("payload", "crc_ok", "user", "frame"):
            assert packet[key] == logged[key]
        assert packet["sample"] == pytest.approx(logged["sample"], abs=2)
        assert packet["cfo_hz"] == pytest.approx(logged["cfo_hz"], abs=100)


def metadata(path):
    with safe_open(path, "pt") as file:
        return {key: json.loads(text) for key, text in file.metadata().items()}


def shard_values(folder, part):
    files = sorted(folder.glob(f"shard-?????{part}.sigmf-data"))
    return np.concatenate([np.fromfile(file, "<c8") for file in files])


def shard_marks(folder):
    files = sorted(folder.glob("shard-?????.sigmf-meta"))
    return [mark for file in files for mark in json.loads(file.read_text())["annotations"]]


@pytest.mark.parametrize("kind", ["burst", "nr-pusch", "grid"])
def test_a_recording_decodes_with_its_waveform_file(release, kind):
    waveform = load_waveform(release / f"{kind}.toml")
    about = json.loads((release / f"{kind}.sigmf-meta").read_text())["global"]
    assert waveform.sample_rate_hz == about["core:sample_rate"]
    packets = received(waveform, release / f"{kind}.sigmf-meta")
    assert_as_released(as_logged(packets), release, kind)
    assert [p.snr_db for p in packets] == pytest.approx([35] * len(packets), abs=3)


def test_a_grids_layout_is_its_arrays(release):
    layout = load_waveform(release / "grid.toml").layout
    with np.load(release / "grid.npz") as arrays:
        for name in ("known", "data", "prefix_samples"):
            np.testing.assert_array_equal(getattr(layout, name), arrays[name])


def test_a_recipe_makes_the_same_data_set(release):
    then, now = release / "set", release / "again"
    dataset(release / "recipe.toml", now)
    later = {*now.glob("*-bits.*"), *now.glob("*-noise.*")}  # parts that these releases lacked
    assert {path.name for path in {*now.iterdir()} - later} == {p.name for p in then.iterdir()}
    for part in ("", "-x", "-h"):
        np.testing.assert_allclose(shard_values(now, part), shard_values(then, part), atol=1e-3)
    for mark, stored in zip(shard_marks(now), shard_marks(then), strict=True):
        noise_power = pytest.approx(stored["argand:noise_power"], rel=1e-4)
        assert mark == stored | {"argand:noise_power": noise_power}


def test_a_recipe_evaluates(release):
    figures = release / "figures.json"
    evaluate(release / "recipe.toml", ["neural"], "50", frames=4, json=figures, device="cpu")
    result = json.loads(figures.read_text())
    assert result["recipe"] == tomllib.loads((release / "recipe.toml").read_text())
    (point,) = result["receivers"]["neural"]["points"]
    assert point["bler"]["value"] == 0 and point["nmse"]["value"] < 0.01


def test_a_data_set_gives_every_frame_and_obeys_its_model(release):
    frames, marks = DataSet(release / "set"), shard_marks(release / "set")
    assert len(frames) == tomllib.loads((release / "recipe.toml").read_text())["frames"]
    y, x, h, noise_power = frames.read(list(range(len(frames))))
    assert noise_power.tolist() == pytest.approx([mark["argand:noise_power"] for mark in marks])
    stored_h, stored_x = (shard_values(release / "set", part) for part in ("-h", "-x"))
    np.testing.assert_array_equal(h.permute(0, 3, 4, 1, 2).flatten(), stored_h)
    # Reading turns NR's x, to take its pilot sequence and symbol phases off.
    np.testing.assert_allclose(x.movedim(1, -1).flatten().abs(), abs(stored_x), atol=1e-6)
    noise = (y - (h * x[:, None]).sum(2)).abs().square().mean((1, 2, 3))
    torch.testing.assert_close(noise, noise_power, rtol=0.15, atol=0)


def test_weights_load_as_stored_and_receive(release):
    path, kind = release / "weights.safetensors", RECIPE_KINDS[release.name]
    networks = load_weights(path)
    whole = load_weights().state_dict() | load_file(path)  # with the networks that it lacks
    torch.testing.assert_close(dict(networks.state_dict()), dict(whole), rtol=0, atol=0)
    design = networks.design
    assert (design.estimator, design.detector, design.width) == ("kernel", "ep", 4)
    packets = received(release / f"{kind}.toml", release / f"{kind}.sigmf-meta", str(path))
    assert_as_released(as_logged(packets), release, kind)


def test_version_2_weights_and_a_recipes_transmitters_open():
    path = RELEASED / "0.5.0" / "weights.safetensors"
    networks = load_weights(path)
    torch.testing.assert_close(dict(networks.state_dict()), load_file(path), rtol=0, atol=0)
    (family,) = Recipe(path.with_name("recipe.toml")).settings.transmitter
    assert (family.amplifier, family.backoff_db, family.image_db) == ("saleh", (2, 6), -30)


def test_a_cell_and_its_grants_give_the_packets_that_they_gave():
    folder = RELEASED / "0.6.0"
    packets = received(folder / "cell.toml", folder / "cell.sigmf-meta")
    facts = "outcome", "sfn", "slot", "rnti", "ack", "csi1", "csi2"
    assert [(p.payload.hex(), *(getattr(p, name) for name in facts)) for p in packets] == [
        (row["payload"], *map(row.get, facts)) for row in read_packets(folder / "cell.jsonl")
    ]


@pytest.mark.parametrize("kind", ["wifi", "gr-ofdm"])
def test_a_kind_with_a_header_still_sends_and_receives_its_frames(kind):
    folder, sent = RELEASED / "0.7.0", (RELEASED / "0.1.0" / "sent.bin").read_bytes()
    logged = [(row["payload"], row.get("mcs")) for row in read_packets(folder / f"{kind}.jsonl")]
    packets = received(folder / f"{kind}.toml", folder / f"{kind}.sigmf-meta")
    assert [(p.payload.hex(), p.header.get("mcs")) for p in packets] == logged
    graph = Graph(folder / f"{kind}.toml").add(
        block_type(gives="payloads")(lambda: Source([[sent[:80], sent[80:160]]]))
    )
    graph.add("transmitter").add("channel", model="awgn")
    again = packets_of(add(graph, "synchroniser", "equaliser", "decoder"))
    assert [(p.payload, p.header) for p in again] == [(p.payload, p.header) for p in packets]


@pytest.mark.parametrize(("recipe", "folder"), [("flat.toml", "flat"), ("recipe.toml", "ofdm")])
def test_a_data_set_with_bits_opens_as_its_recipe_makes_it(tmp_path, recipe, folder):
    stored = RELEASED / "0.8.0" / folder
    dataset(stored.with_name(recipe), tmp_path / "again")
    frames = DataSet(stored)[:]
    torch.testing.assert_close(frames, DataSet(tmp_path / "again")[:], atol=1e-3, rtol=0)
    bits = np.fromfile(stored / "shard-00000-bits.sigmf-data", np.uint8)
    assert frames.bits.sum() == bits.sum() > 0


def test_version_3_weights_receive_with_their_network_and_give_the_stored_channel(tmp_path):
    folder = shutil.copytree(RELEASED / "0.8.0", tmp_path / "0.8.0")
    samples = np.fromfile(folder / "ofdm" / "shard-00000.sigmf-data", "<c8")
    link = samples, folder / "burst.toml"
    shipped = argand.receive(*link, channel=True)
    stored = np.fromfile(folder / "channel.sigmf-data", "<c8")
    np.testing.assert_allclose(np.ravel(shipped.channel), stored, atol=0.03 * abs(stored).max())
    own = argand.receive(*link, receiver=folder / "weights.safetensors", code=folder / "network.py")
    assert [packet.sample for packet in own.packets] == [0, 1616]
    assert own.payloads == shipped.payloads


def test_a_checkpoint_resumes_on_its_data_set_to_the_releases_weights(release, monkeypatch, capsys):
    monkeypatch.chdir(release)  # the checkpoint names its data by a relative path
    output, released = release / "weights.safetensors", release / "released.safetensors"
    output.rename(released)
    stopped = load_file(release / "weights.checkpoint")
    train(output, ["set"], resume=True, **TRAINING)
    assert capsys.readouterr().out.startswith("step 32 of 40")

    def distance(tensors, prefix=""):
        final = load_file(released).items()
        return torch.cat([(tensors[prefix + name] - t).abs().flatten() for name, t in final]).norm()

    # Another CPU rounds differently, so the measure is the way that was left to go.
    assert distance(load_file(output)) < 0.05 * distance(stopped, "weights.")
    then, now = metadata(released), metadata(output)
    assert now["design"] == then["design"] | {"network": None}
    assert now["recipe"].items() >= then["recipe"].items()


@only_from_0_2
def test_a_flowgraph_runs(release):
    load_graph(release / "flowgraph.toml").run()
    packets = read_packets(release / "flowgraph.jsonl")
    assert_as_released(packets, release, "nr-pusch")
    assert (release / "flowgraph.bin").read_bytes().hex() == "".join(p["payload"] for p in packets)


def stored_message(release, kind):
    """Its header, its arrays' bytes by name, and what it unpacks to."""
    head = (release / "messages" / kind / "header.json").read_bytes()
    header = json.loads(head)
    parts = {n: (release / "messages" / kind / f"{n}.bin").read_bytes() for n in header["arrays"]}
    waveform = load_waveform(release / "nr-pusch.toml")
    return header, parts, unpack_frames([head, *parts.values()], waveform)


@only_from_0_2
@pytest.mark.parametrize("kind", MESSAGE_ARRAYS)
def test_a_frame_message_unpacks_to_its_arrays_and_facts(release, kind):
    header, parts, item = stored_message(release, kind)
    for name, dtype in MESSAGE_ARRAYS[kind].items():
        stored = np.frombuffer(parts[name], dtype).reshape(header["arrays"][name])
        unpacked = np.asarray(getattr(item, "values" if name == "symbols" else name))
        np.testing.assert_array_equal(unpacked, stored, strict=True)
    for key in ("sample", "cfo_hz", "number"):
        assert getattr(item, key) == header[key]
    if kind == "symbols":
        assert (item.snr_db, item.rounds) == (header["snr_db"], header["rounds"])
        assert [(user.payloads, user.crc_ok.tolist()) for user in item.decoded] == [
            ([*map(base64.b64decode, user["payloads"])], user["right"])
            for user in header["decoded"]
        ]


@only_from_0_2
@pytest.mark.parametrize(
    ("kind", "stages"), [("frames", ["equaliser"]), ("estimates", ["detector"]), ("symbols", [])]
)
def test_a_frame_message_decodes(release, kind, stages):
    *_, item = stored_message(release, kind)
    source = block_type(gives=kind)(lambda: Source([item]))
    graph = Graph(release / "nr-pusch.toml", device="cpu").add(source)
    assert_as_released(as_logged(packets_of(add(graph, *stages, "decoder"))), release, "nr-pusch")
