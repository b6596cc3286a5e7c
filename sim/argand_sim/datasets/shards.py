"""Data sets on disk: a folder of SigMF shards. docs/datasets.md specifies them."""

import json
import math
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from argand.errors import ArgandError
from argand.io.recording import Recording
from argand.io.sigmf.files import DATA, META, on_disk
from argand.io.sigmf.recording import SigmfRecording
from argand.io.sigmf.writing import write_metadata
from argand.settings import read_toml
from argand.waveform import Waveform, load_waveform
from argand.waveform.nr.scheduled import NrCell
from argand_sim.datasets.recipes import Recipe, Sent, generator
from argand_sim.examples import Examples, Picked
from argand_sim.placing import CPU

WAVEFORM_FILE = "waveform.toml"
_NAMED_FILES = {"layout": "layout.npz", "grants": "grants.jsonl"}  # by a waveform's key
JOURNAL_FILE = "unfinished.progress"
_EXTENSION = {"name": "argand", "version": "1.0.0", "optional": True}
_SHARDS = "shard-" + "[0-9]" * 5
_PARTS = ("-x", "-h", "")  # y comes last, so that a shard whose y is described is whole
_HELD_OUT = 0.1


def own_files(folder: Path) -> list[Path]:
    """The files in the folder that belong to a data set."""
    patterns = [f"{_SHARDS}{part}{end}" for part in _PARTS for end in (META, DATA)]
    names = *patterns, WAVEFORM_FILE, *_NAMED_FILES.values()
    return [path for name in names for path in folder.glob(name)]


def file_names(number: int) -> list[str]:
    """The names of one shard's files, in the order in which to write them."""
    return [f"shard-{number:05}{part}{end}" for part in _PARTS for end in (DATA, META)]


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


def write_shard(recipe: Recipe, folder: Path, number: int) -> None:
    """Write one shard's x, H and y. They depend only on the recipe and the shard's number."""
    settings = recipe.settings
    waveform = recipe.waveform
    layout = recipe.waveform.layout
    first = number * settings.frames_per_shard
    last = min(settings.frames, first + settings.frames_per_shard)
    rng = generator(settings.seed, number)
    names = [folder / f"shard-{number:05}{part}" for part in _PARTS]
    annotations = []
    end = 0
    gap = waveform.default_gap_samples
    with ExitStack() as stack:
        x_file, h_file, y_file = (
            stack.enter_context(name.with_suffix(DATA).open("wb")) for name in names
        )
        for start in range(first, last, recipe.batch_frames):
            numbers = np.arange(start, min(last, start + recipe.batch_frames))
            sent = recipe.draw(len(numbers), rng, start)
            x = sent.x * torch.from_numpy(waveform.rotations(numbers))[:, None]
            x_file.write(x.movedim(1, -1).numpy().tobytes())
            h_file.write(sent.h.movedim((1, 2), (-2, -1)).numpy().tobytes())
            for n, samples in enumerate(_samples(waveform, sent, start, rng)):
                y_file.write(samples.numpy().tobytes())
                end += len(samples)
                annotations.append(
                    {
                        "core:sample_start": end - gap - layout.frame_samples,
                        "core:sample_count": layout.frame_samples,
                        "argand:frame": start + n,
                        "argand:noise_power": 10 ** (-sent.snr_db[n].item() / 10),
                        "argand:channel": sent.models[n],
                    }
                )
    channels = waveform.streams, recipe.antennas * waveform.streams, recipe.antennas
    for name, content, count in zip(names, "xhy", channels, strict=True):
        about = {
            "core:num_channels": count,
            "core:extensions": [_EXTENSION],
            "argand:content": content,
        }
        capture: dict[str, Any] = {"core:sample_start": 0}
        if content == "y":
            about |= {"core:sample_rate": waveform.sample_rate_hz, "argand:recipe": recipe.table}
            capture["core:frequency"] = waveform.carrier_frequency_hz
        write_metadata(name.with_suffix(META), about, [capture], annotations * (content == "y"))


def shard_maker(recipe: Recipe) -> Callable[[int], dict[str, bytes]]:
    """Return a function from a shard's number to its files' names and contents.

    Cluster workers use this, as they may not share a disk with the caller.
    """

    def make(number: int) -> dict[str, bytes]:
        with TemporaryDirectory() as folder:
            write_shard(recipe, Path(folder), number)
            return {name: Path(folder, name).read_bytes() for name in file_names(number)}

    return make


class _Frame(NamedTuple):
    """Where a frame is: its index in the shard (`place`), and its first sample in y (`start`).

    `shard` holds the recordings, by the end of their names.
    """

    shard: dict[str, Recording]
    place: int
    start: int
    number: int
    noise_power: float


class DataSet:
    """Reads frames from disk as they are asked for. The last tenth is held out for validation."""

    def __init__(self, folder: Path) -> None:
        shards = sorted(folder.glob(_SHARDS + META))
        if (folder / JOURNAL_FILE).exists():
            raise ArgandError(f"{folder} is unfinished; run its argand dataset command again")
        if not shards:
            raise ArgandError(f"{folder} holds no data set; make one with argand dataset")
        self.waveform = load_waveform(folder / WAVEFORM_FILE)
        self._frames: list[_Frame] = []
        antennas = set()
        for path in shards:
            shard: dict[str, Recording] = {
                part: SigmfRecording(on_disk(path.with_stem(path.stem + part))) for part in _PARTS
            }
            metadata = shard[""].metadata()
            antennas.add(shard[""].channels)
            try:
                versions = {
                    extension["name"]: extension["version"]
                    for extension in metadata["global"]["core:extensions"]
                }
                if versions["argand"] != _EXTENSION["version"]:
                    raise ValueError(f"it has version {versions['argand']} of the argand extension")
                self.table = metadata["global"].get("argand:recipe")
                marks = [mark for mark in metadata["annotations"] if "argand:frame" in mark]
                self._frames += [
                    _Frame(
                        shard,
                        n,
                        int(mark["core:sample_start"]),
                        int(mark["argand:frame"]),
                        float(mark["argand:noise_power"]),
                    )
                    for n, mark in enumerate(marks)
                ]
            except (KeyError, TypeError, ValueError) as error:
                raise ArgandError(
                    f"{path} is not a shard that this Argand reads: {error}"
                ) from None
            self.antennas = max(antennas)
            if len(antennas) > 1 or not marks:
                raise ArgandError(f"{path} is empty, or has other antennas than the first shard")
            streams = self.waveform.streams
            if (shard["-x"].channels, shard["-h"].channels) != (streams, self.antennas * streams):
                raise ArgandError(f"the x and H of {path} do not fit its antennas and waveform")
            self.read([len(self) - 1])  # a file that was cut short shows now

    def __len__(self) -> int:
        return len(self._frames)

    def read(self, indices: list[int]) -> Examples:
        """Read and demodulate the frames with these indices.

        NR's pilot sequence and symbol phases are removed from x and y, as a synchroniser does.
        With grants only the phases are, as each user may have a sequence of its own.
        """
        layout = self.waveform.layout
        frames = [self._frames[n] for n in indices]
        grid = (layout.symbols, layout.subcarriers.size)

        def load(part: str, *shape: int) -> Tensor:
            rows = []
            for frame in frames:
                recording = frame.shard[part]
                count = math.prod(shape) // recording.channels
                first = frame.place * count if part else max(0, frame.start)
                if first + count > recording.samples:
                    raise ArgandError(f"{recording.name} is shorter than its metadata says")
                with recording.open() as read:
                    rows.append(read(first, count))
            return torch.from_numpy(np.stack(rows)).view(-1, *shape)

        samples = load("", layout.frame_samples, self.antennas).mT
        if isinstance(self.waveform, NrCell):
            samples = samples * torch.from_numpy(self.waveform.shift_tone(samples.shape[-1]).conj())
        bodies = samples[..., layout.body_starts[:, None] + np.arange(layout.fft_size)]
        y = torch.fft.fft(bodies, norm="ortho")[..., layout.subcarriers]
        x = load("-x", *grid, self.waveform.streams).movedim(-1, 1)
        h = load("-h", *grid, self.antennas, self.waveform.streams).movedim((-2, -1), (1, 2))
        numbers = [frame.number for frame in frames]
        back = torch.from_numpy(self.waveform.rotations(numbers))[:, None].conj()
        noise_power = torch.tensor([frame.noise_power for frame in frames])
        y, x = ((grid * back).contiguous() for grid in (y, x))
        return Examples(y, x, h, noise_power)

    def pick(self, count: int, rng: Generator, held_out: bool) -> Picked:
        """Read `count` random frames, from the held-out tenth or from the rest."""
        if len(self) < 2:
            raise ArgandError("a data set needs two frames to train on one and validate on another")
        split = min(len(self) - 1, round((1 - _HELD_OUT) * len(self)))
        span = (split, len(self)) if held_out else (0, split)
        frames = torch.randint(*span, (count,), generator=rng).tolist()
        with CPU:  # where the files are
            return Picked(self.read(frames), [self._frames[n].number for n in frames])
