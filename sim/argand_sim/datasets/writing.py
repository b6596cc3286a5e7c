"""Writing the shards of a data set. docs/datasets.md specifies them."""

import json
import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Generator, Tensor

from argand.io.sigmf.dialects import COUNT, START, Fields
from argand.io.sigmf.files import DATA, META
from argand.io.sigmf.writing import EXTENSION, write_metadata
from argand.settings import read_toml
from argand.waveform import Waveform
from argand.waveform.nr.scheduled import NrCell
from argand_sim.datasets.bits import data_mask, grid_bits
from argand_sim.datasets.common import generator
from argand_sim.datasets.flat import FlatRecipe
from argand_sim.datasets.recipes import Recipe, Sent
from argand_sim.datasets.shards import PARTS, SHARDS, WAVEFORM_FILE, part_name

_NAMED_FILES = {"layout": "layout.npz", "grants": "grants.jsonl"}  # by a waveform's key
_CHANNEL_AXES = "rx", "stream", "bit"  # which come last, and are a recording's channels
_Batch = dict[str, Tensor]  # by part, in the axes of its file


def own_files(folder: Path) -> list[Path]:
    """The files in the folder that belong to a data set."""
    patterns = [part_name(SHARDS, part) + end for part in PARTS for end in (META, DATA)]
    names = *patterns, WAVEFORM_FILE, *_NAMED_FILES.values()
    return [path for name in names for path in folder.glob(name)]


def file_names(recipe: Recipe | FlatRecipe, number: int) -> list[str]:
    """The names of one shard's files, in the order in which to write them."""
    return [name + end for name in _recordings(recipe, number).values() for end in (DATA, META)]


def write_waveform(waveform: Waveform, folder: Path) -> None:
    """Copy the waveform's files into the folder, so that the data set stands alone."""
    settings, *named = waveform.files
    if not named:
        shutil.copyfile(settings, folder / WAVEFORM_FILE)
        return
    key = "grants" if isinstance(waveform, NrCell) else "layout"
    shutil.copyfile(named[0], folder / _NAMED_FILES[key])
    table = read_toml(settings) | {key: _NAMED_FILES[key]}
    (folder / WAVEFORM_FILE).write_text(
        "".join(f"{k} = {json.dumps(v)}\n" for k, v in table.items())
    )


def write_shard(recipe: Recipe | FlatRecipe, folder: Path, number: int) -> None:
    """Write one shard. Its content depends only on the recipe and the shard's number."""
    frames, rng = recipe.settings.frames_of(number), generator(recipe.settings.seed, number)
    runs = (frames[n : n + recipe.batch_frames] for n in range(0, len(frames), recipe.batch_frames))
    annotations: list[Fields] = []
    if isinstance(recipe, FlatRecipe):
        batches, about, capture = _flat_batches(recipe, runs, rng), _flat_fields(recipe), {}
    else:
        batches, about = (
            _ofdm_batches(recipe, runs, rng, annotations),
            _ofdm_fields(recipe.waveform),
        )
        capture = {"core:frequency": recipe.waveform.carrier_frequency_hz}
    about["y"]["argand:recipe"] = recipe.table
    paths = {part: folder / name for part, name in _recordings(recipe, number).items()}
    for part, shape in _write_data(paths, batches).items():
        axes = about[part]["argand:axes"]
        per_sample = (size for size, axis in zip(shape, axes, strict=True) if axis in _CHANNEL_AXES)
        common = {
            "core:num_channels": math.prod(per_sample),
            "core:extensions": [EXTENSION],
            "argand:content": part,
            "argand:shape": shape,
        }
        sections = ([{START: 0} | capture], annotations) if part == "y" else ([{START: 0}], [])
        path, datatype = paths[part].with_suffix(META), PARTS[part].datatype
        write_metadata(path, common | about[part], *sections, datatype=datatype, alike=True)


def shard_maker(recipe: Recipe | FlatRecipe) -> Callable[[int], dict[str, bytes]]:
    """Return a function from a shard's number to its files' names and contents.

    Cluster workers use this, as they may not share a disk with the caller.
    """

    def make(number: int) -> dict[str, bytes]:
        with TemporaryDirectory() as folder:
            write_shard(recipe, Path(folder), number)
            return {name: Path(folder, name).read_bytes() for name in file_names(recipe, number)}

    return make


def _recordings(recipe: Recipe | FlatRecipe, number: int) -> dict[str, str]:
    has_bits = isinstance(recipe, FlatRecipe) or not recipe.waveform.varies_by
    parts = (part for part in PARTS if has_bits or part != "bits")
    return {part: part_name(f"shard-{number:05}", part) for part in parts}


def _write_data(paths: dict[str, Path], batches: Iterator[_Batch]) -> dict[str, list[int]]:
    """Returns the shape of each part as a whole."""
    shapes = {part: [0] for part in paths}
    with ExitStack() as stack:
        files = {p: stack.enter_context(paths[p].with_suffix(DATA).open("wb")) for p in paths}
        for batch in batches:
            for part, file in files.items():
                values = np.ascontiguousarray(batch[part].numpy(), PARTS[part].dtype)
                file.write(values.data)
                shapes[part] = [shapes[part][0] + len(values), *values.shape[1:]]
    return shapes


def _flat_fields(recipe: FlatRecipe) -> dict[str, Fields]:
    bits = {"argand:bits_per_symbol": [recipe.constellation.bits] * recipe.streams}
    return {
        "x": {"argand:axes": ["frame", "vector", "stream"]},
        "h": {"argand:axes": ["frame", "rx", "stream"]},
        "bits": {"argand:axes": ["frame", "vector", "stream", "bit"]} | bits,
        "noise": {"argand:axes": ["frame"]},
        "y": {"argand:axes": ["frame", "vector", "rx"]},
    }


def _flat_batches(recipe: FlatRecipe, runs: Iterator[range], rng: Generator) -> Iterator[_Batch]:
    for run in runs:
        sent = recipe.draw(len(run), rng)
        y, x, _, noise_power = sent.received(rng)
        assert noise_power is not None
        yield {
            "x": x.mT,
            "h": sent.h,
            "bits": sent.bits.movedim(-1, 1),
            "noise": noise_power,
            "y": y.mT,
        }


def _ofdm_fields(waveform: Waveform) -> dict[str, Fields]:
    layout, grid = waveform.layout, ["frame", "symbol", "bin"]
    mask_rows = ["".join(map(str, row)) for row in data_mask(waveform).int().tolist()]
    return {
        "x": {"argand:axes": [*grid, "stream"], "argand:data_mask": mask_rows},
        "h": {"argand:axes": [*grid, "rx", "stream"]},
        "bits": {
            "argand:axes": [*grid, "stream", "bit"],
            "argand:bits_per_symbol": [each.bits for each in waveform.constellations],
        },
        "noise": {"argand:axes": ["frame"]},
        "y": {
            "core:sample_rate": waveform.sample_rate_hz,
            "argand:axes": ["time", "rx"],
            "argand:fft_size": layout.fft_size,
            "argand:fft_starts": layout.body_starts.tolist(),
            "argand:first_subcarrier": int(layout.subcarriers[0]),
        },
    }


def _ofdm_batches(
    recipe: Recipe, runs: Iterator[range], rng: Generator, annotations: list[Fields]
) -> Iterator[_Batch]:
    """It adds each frame's annotation to the list."""
    waveform, frame_samples, end = recipe.waveform, recipe.waveform.layout.frame_samples, 0
    for run in runs:
        sent = recipe.draw(len(run), rng, run.start)
        noise_power, by_frame = 10 ** (-sent.snr_db / 10), _samples(waveform, sent, run.start, rng)
        for n, samples in enumerate(by_frame):
            end += len(samples)
            annotations.append(
                {
                    START: end - waveform.default_gap_samples - frame_samples,
                    COUNT: frame_samples,
                    "argand:frame": run[n],
                    "argand:noise_power": noise_power[n].item(),
                    "argand:channel": sent.models[n],
                }
            )
        yield {
            "x": (sent.x * torch.from_numpy(waveform.rotations(run))[:, None]).movedim(1, -1),
            "h": sent.h.movedim((1, 2), (-2, -1)),
            "bits": grid_bits(sent.x, waveform).movedim((1, 2), (-2, -1)),
            "noise": noise_power,
            "y": torch.cat(by_frame),
        }


def _samples(waveform: Waveform, sent: Sent, first_frame: int, rng: Generator) -> list[Tensor]:
    """Each frame and the gap after it: [time, antenna]."""
    layout = waveform.layout
    gap = waveform.default_gap_samples
    grids = np.zeros((*sent.h.shape[:2], *layout.data.shape), np.complex64)
    grids[..., layout.band] = (sent.h * sent.radiated[:, None]).sum(2).numpy()
    frames = [
        torch.from_numpy(np.pad(frame, [(0, gap), (0, 0)]))
        for frame in waveform.modulate(grids, first_frame)
    ]
    return [
        frame + 10 ** (-snr_db / 20) * torch.randn(frame.shape, dtype=torch.cfloat, generator=rng)
        for frame, snr_db in zip(frames, sent.snr_db.tolist(), strict=True)
    ]
