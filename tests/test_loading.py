"""Data sets in PyTorch, and with the sigmf package and NumPy alone."""

import json
import pickle

import numpy as np
import pytest
import sigmf
import torch
from torch.utils.data import DataLoader

from argand.errors import ArgandError
from argand_sim.cli.recipes import dataset
from argand_sim.datasets import DataSet
from support import DATA, write_flat_recipe, write_recipe

USERS = "".join(
    f"[[user]]\nrnti = {n}\ndmrs_ports = [{n}]\nmcs = {mcs}\n" for n, mcs in enumerate((4, 20))
)
UPLINK = f"""kind = "nr-pusch"
carrier_frequency_hz = 3.5e9
subcarrier_spacing_hz = 15e3
resource_blocks = 4
cell_id = 1
{USERS}"""


@pytest.fixture(scope="module", params=["flat", "burst-2x2", "uplink.toml"])
def folder(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("sets")
    (root / "uplink.toml").write_text(UPLINK)
    if request.param == "flat":
        recipe = write_flat_recipe(root, antennas=3, vectors=500, frames=11, frames_per_shard=4)
    else:
        recipe = write_recipe(root, request.param, "antennas=3\nframes=11\nframes_per_shard=4")
    dataset(recipe, root / "set")
    return root / "set"


def assert_bits_label_x(data, item):
    for x, bits, constellation in zip(item.x, item.bits, data.constellations, strict=True):
        labels = bits[: constellation.bits, item.data_mask].T.numpy()
        np.testing.assert_allclose(constellation.map(labels), x[item.data_mask], atol=1e-5)
        assert not bits[constellation.bits :].any() and not bits[:, ~item.data_mask].any()


def test_items_hold_the_bits_of_their_symbols(folder):
    data = DataSet(str(folder))
    assert len([*data]) == len(data) == 11
    torch.testing.assert_close(data[-1], data[np.int64(10)])
    for item in data:
        assert_bits_label_x(data, item)
    with pytest.raises(IndexError, match="11 frames, so there is no frame 11"):
        data[11]
    torch.testing.assert_close(data[2:9:3], data.batch(torch.tensor([2, 5, 8])))
    for wrong in ([], torch.arange(11) > 9, [0.5]):
        with pytest.raises(ArgandError, match="whole numbers"):
            data.batch(wrong)


def test_a_loader_with_workers_gives_every_frame_once(folder):
    data = pickle.loads(pickle.dumps(DataSet(folder)))  # as workers get it on macOS and Windows
    order = torch.randperm(11, generator=torch.Generator().manual_seed(0)).tolist()
    batches = [*DataLoader(data, 4, sampler=order, num_workers=2, timeout=60)]
    torch.testing.assert_close([*map(torch.cat, zip(*batches, strict=True))], [*data.batch(order)])


def test_the_metadata_tells_every_shape(folder):
    def load(part):
        (recording := sigmf.fromfile(folder / f"shard-00001{part}", autoscale=False)).validate()
        about = recording.get_global_info()
        return recording.read_samples().reshape(about["argand:shape"]), about, recording

    (y, about, recording), (x, of_x, _) = load(""), load("-x")
    h, bits, noise_power = (load(part)[0] for part in ("-h", "-bits", "-noise"))
    item = DataSet(folder)[6]
    if "time" in about["argand:axes"]:
        starts = [mark["core:sample_start"] for mark in recording.get_annotations()]
        windows = np.add.outer(about["argand:fft_starts"], np.arange(about["argand:fft_size"]))
        bins = about["argand:first_subcarrier"] + np.arange(x.shape[2])
        y = np.fft.fft(y[np.add.outer(starts, windows)], axis=2, norm="ortho")[:, :, bins]
        mask = np.array([[*map(int, row)] for row in of_x["argand:data_mask"]], bool)
        np.testing.assert_array_equal(mask, item.data_mask)
    else:
        h = h[:, None]
    noise = (y - (h @ x[..., None])[..., 0]).reshape(len(y), -1)
    np.testing.assert_allclose(noise.var(1), noise_power, rtol=0.1)
    np.testing.assert_array_equal(np.moveaxis(bits[2], (-2, -1), (0, 1)), item.bits)


@pytest.mark.parametrize("old", sorted(DATA.glob("released/*/set")), ids=lambda p: p.parent.name)
def test_a_released_data_set_gives_bits_too(old):
    for item in (data := DataSet(old)):
        assert_bits_label_x(data, item)
        assert item.bits.any()


def test_a_set_that_is_made_again_is_read_anew(tmp_path):
    seen = []
    for seed in (0, 1):
        dataset(write_flat_recipe(tmp_path, frames=3, seed=seed), force=True)
        seen.append(DataSet(tmp_path / "flat")[0].h)
    assert not torch.equal(*seen)


def edit(path, **fields):
    metadata = json.loads(path.read_text())
    metadata["global"] |= {key.replace("_", ":", 1): value for key, value in fields.items()}
    path.write_text(json.dumps(metadata))


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda f: f.rename(f.with_name("moved")), "does not exist"),
        (lambda f: [p.unlink() for p in f.iterdir()], "holds no data set"),
        (lambda f: (f / "shard-00001-bits.sigmf-data").unlink(), "lacks .*bits"),
        (lambda f: (f / "shard-00000.sigmf-meta").unlink(), "lacks .*00000.sigmf-meta"),
        (lambda f: (f / "shard-00001.sigmf-data").write_bytes(b""), "shorter"),
        (lambda f: (f / "shard-00001-h.sigmf-data").write_bytes(bytes(999)), "does not fit"),
        (lambda f: (f / "shard-00000.sigmf-meta").write_text("{"), "shard-00000"),
        (lambda f: edit(f / "shard-00000.sigmf-meta", argand_shape="big"), "not a shard"),
        (lambda f: edit(f / "shard-00001.sigmf-meta", argand_shape=[]), "not a shard"),
        (lambda f: edit(f / "shard-00001.sigmf-meta", core_num_channels=3), "other antennas"),
    ],
)
def test_a_damaged_set_is_refused_when_it_is_opened(harm, cause, tmp_path):
    dataset(write_flat_recipe(tmp_path, frames=4, frames_per_shard=2))
    harm(tmp_path / "flat")
    with pytest.raises(ArgandError, match=cause):
        DataSet(tmp_path / "flat")
