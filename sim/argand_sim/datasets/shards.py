"""Reading a data set: a folder of SigMF shards. docs/datasets.md specifies them."""

import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from argand.errors import ArgandError
from argand.io.sigmf.dialects import read_metadata
from argand.io.sigmf.files import DATA, META, on_disk
from argand.waveform import Constellation, Waveform, load_waveform
from argand.waveform.nr.scheduled import NrCell
from argand_sim.datasets.bits import data_mask, grid_bits
from argand_sim.examples import Examples, Picked
from argand_sim.placing import CPU


class Part(NamedTuple):
    """How one of a shard's recordings holds its values, as SigMF and NumPy name that."""

    datatype: str
    dtype: str


_COMPLEX = Part("cf32_le", "<c8")
PARTS = {
    "x": _COMPLEX,
    "h": _COMPLEX,
    "bits": Part("ru8", "u1"),
    "noise": Part("rf32_le", "<f4"),
    "y": _COMPLEX,  # last, so that a shard whose y is described is whole
}
SHARDS = "shard-" + "[0-9]" * 5
WAVEFORM_FILE = "waveform.toml"
JOURNAL_FILE = "unfinished.progress"
_VERSIONS = "1.0.0", "1.1.0"  # the first has no recordings of bits and noise
_HELD_OUT = 0.1
_OPEN_FILES = 160  # each mapped one takes a descriptor, of which macOS allows 256


def part_name(shard: str, part: str) -> str:
    """That of one of a shard's recordings, without a suffix."""
    return shard if part == "y" else f"{shard}-{part}"


class Item(NamedTuple):
    """One frame of a `DataSet`. A `DataLoader` adds a first axis of frames to each tensor.

    Flat channels have the single axis `vector` in place of `symbol, bin`, and their h has neither.

    Attributes:
        y: [rx, symbol, bin] complex; H x + n.
        x: [stream, symbol, bin] complex; pilots and unit-power data.
        h: [rx, stream, symbol, bin] complex.
        noise_power: E|n|^2 on one antenna.
        bits: [stream, bit, symbol, bin] uint8; the labels of x's data, and zero elsewhere.
        data_mask: [symbol, bin] bool; true where x is data.
    """

    y: Tensor
    x: Tensor
    h: Tensor
    noise_power: Tensor
    bits: Tensor
    data_mask: Tensor


class _File(NamedTuple):
    """A recording's data. Its time of change tells it from an earlier one at the same path."""

    path: Path
    changed_ns: int
    dtype: str
    shape: tuple[int, ...]


@lru_cache(_OPEN_FILES)
def _mapped(file: _File) -> np.ndarray:
    """Kept for the process and not in a `DataSet`, which so stays small to hand to workers."""
    return np.asarray(np.memmap(file.path, file.dtype, "r", shape=file.shape))


class DataSet(torch.utils.data.Dataset[Item]):
    """A folder that `argand dataset` has written, as a PyTorch data set of `Item`.

    Frames are read from disk as they are asked for, so it may be larger than memory.

    Attributes:
        waveform: None for flat channels.
        antennas: the length of the `rx` axis.
        constellations: one for each stream.
        table: the keys of its recipe.
    """

    def __init__(self, folder: str | Path) -> None:
        folder = Path(folder)
        if not folder.is_dir():
            problem = "is not a folder" if folder.exists() else "does not exist"
            raise ArgandError(f"the data set {folder} {problem}")
        if (folder / JOURNAL_FILE).exists():
            raise ArgandError(f"{folder} is unfinished; run its argand dataset command again")
        if not (paths := sorted(folder.absolute().glob(SHARDS + META))):
            raise ArgandError(f"{folder} holds no data set; make one with argand dataset")
        for part in folder.glob(part_name(SHARDS, "x") + DATA):
            if not (path := part.with_name(part.stem.removesuffix("-x") + META)).exists():
                raise ArgandError(f"the data set lacks {path}")
        self.waveform: Waveform | None = None
        self._shards: list[dict[str, _File]] = []
        marks = []
        for path in paths:
            try:
                marks.append(self._add_shard(path))
            except (LookupError, TypeError, ValueError) as error:
                if isinstance(error, ArgandError):
                    raise
                raise ArgandError(
                    f"{path} is not a shard that this Argand reads: {error}"
                ) from None
        self._marks = np.concatenate(marks)  # of OFDM frames: their starts, numbers and noise
        self._firsts = np.cumsum([0, *(shard["x"].shape[0] for shard in self._shards)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int | slice) -> Item:
        """One frame or, for a slice, a `batch`."""
        if isinstance(index, slice):
            return self.batch(range(len(self))[index])
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        """A `DataLoader` calls this with a whole batch."""
        return [*map(Item, *self.batch(indices))]

    def batch(self, indices: Sequence[int]) -> Item:
        """These frames, with a first axis of frames on each tensor."""
        frames = self._checked(indices)
        y, x, h, noise_power = self.read(frames)
        assert h is not None and noise_power is not None
        if self.waveform and "bits" not in self._shards[0]:
            bits = grid_bits(x, self.waveform)
        else:
            bits = self._rows("bits", frames).movedim((-2, -1), (1, 2)).contiguous()
        mask = (
            data_mask(self.waveform) if self.waveform else torch.ones(x.shape[-1], dtype=torch.bool)
        )
        return Item(y, x, h, noise_power, bits, mask.repeat(len(x), *[1] * mask.ndim))

    def read(self, indices: Sequence[int] | np.ndarray) -> Examples:
        """The y, x, H and noise power of these frames.

        NR's pilot sequence and symbol phases are removed from x and y, as a synchroniser does.
        With grants only the phases are, as each user may have a sequence of its own.
        """
        frames = self._checked(indices)
        x = self._rows("x", frames).movedim(-1, 1)
        h = self._rows("h", frames).movedim((-2, -1), (1, 2))
        if not self.waveform:
            y = self._rows("y", frames).mT.contiguous()
            return Examples(y, x.contiguous(), h, self._rows("noise", frames))
        y, (_, numbers, noise_power) = self._grids(frames, self.waveform), self._marks[frames].T
        if self.waveform.schedule or self.waveform.varies_by:
            back = torch.from_numpy(self.waveform.rotations(numbers.astype(int)))[:, None].conj()
            y, x = y * back, x * back
        return Examples(y.contiguous(), x.contiguous(), h, torch.from_numpy(noise_power).float())

    def pick(self, count: int, rng: Generator, held_out: bool) -> Picked:
        """Read `count` random frames, from the last tenth, which is held out, or from the rest."""
        if len(self) < 2:
            raise ArgandError("a data set needs two frames to train on one and validate on another")
        split = min(len(self) - 1, round((1 - _HELD_OUT) * len(self)))
        span = (split, len(self)) if held_out else (0, split)
        frames = torch.randint(*span, (count,), generator=rng).numpy(force=True)
        numbers = self._marks[frames, 1].astype(int) if self.waveform else frames
        with CPU:  # where the files are
            return Picked(self.read(frames), numbers.tolist())

    def _checked(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """Negative ones count from the end."""
        frames, count = np.asarray(indices), len(self)
        if frames.ndim != 1 or frames.dtype.kind not in "iu" or not len(frames):
            given = f"{frames.dtype} {[*frames.shape]}"
            raise ArgandError(f"frames are chosen by one or more whole numbers, got {given}")
        if len(beyond := frames[(frames < -count) | (frames >= count)]):
            raise IndexError(f"the data set has {count} frames, so there is no frame {beyond[0]}")
        return frames.astype(int) % count

    def _rows(self, part: str, frames: np.ndarray) -> Tensor:
        """[frame, ...] of a part whose first axis is the frame."""
        shards, like = self._firsts.searchsorted(frames, "right") - 1, self._shards[0][part]
        rows = np.empty((len(frames), *like.shape[1:]), like.dtype)
        for shard in np.unique(shards).tolist():
            some = shards == shard
            rows[some] = _mapped(self._shards[shard][part])[frames[some] - self._firsts[shard]]
        return torch.from_numpy(rows)

    def _grids(self, frames: np.ndarray, waveform: Waveform) -> Tensor:
        """Demodulate y."""
        layout, shards = waveform.layout, self._firsts.searchsorted(frames, "right") - 1
        windows = layout.body_starts[:, None] + np.arange(layout.fft_size)
        bodies = np.empty((len(frames), *windows.shape, self.antennas), np.complex64)
        for body, shard, start in zip(bodies, shards, self._marks[frames, 0], strict=True):
            _mapped(self._shards[shard]["y"])[int(start) :].take(windows, 0, body, "clip")
        if isinstance(waveform, NrCell):
            bodies *= waveform.shift_tone(layout.frame_samples).conj()[windows, None]
        by_antenna = torch.from_numpy(bodies).movedim(-1, 1)
        return torch.fft.fft(by_antenna, norm="ortho")[..., layout.subcarriers]

    def _add_shard(self, path: Path) -> np.ndarray:
        """Returns the start, number and noise power of each of its OFDM frames: [frame, 3]."""
        metadata = read_metadata(on_disk(path))
        about = metadata["global"]
        version = {each["name"]: each["version"] for each in about["core:extensions"]}["argand"]
        if version not in _VERSIONS:
            raise ValueError(f"it has version {version} of the argand extension")
        if not self._shards:
            self._describe(path.parent, about)
        keys = "core:sample_start", "argand:frame", "argand:noise_power"
        annotations = (each for each in metadata["annotations"] if "argand:frame" in each)
        marks = np.array([[each[key] for key in keys] for each in annotations], float).reshape(
            -1, 3
        )
        marks[:, 0] = marks[:, 0].clip(min=0)
        frames = len(marks) if self.waveform else about["argand:shape"][0]
        if frames < 1 or about.get("core:num_channels", 1) != self.antennas:
            raise ArgandError(f"{path} is empty, or has other antennas than the first shard")
        shapes = {part: (frames, *shape) for part, shape in self._frame_shapes.items()}
        if self.waveform:
            end = int(marks[:, 0].max()) + self.waveform.layout.frame_samples
            shapes["y"] = end, self.antennas
        if version == _VERSIONS[0]:
            shapes.pop("bits", None)
        self._shards.append({part: _data_file(path, part, shapes[part]) for part in shapes})
        return marks

    def _describe(self, folder: Path, about: dict[str, Any]) -> None:
        """Take the waveform and the sizes from the first shard's global fields."""
        self.table: dict[str, Any] | None = about.get("argand:recipe")
        self.antennas: int = about.get("core:num_channels", 1)
        self._frame_shapes: dict[str, tuple[int, ...]]
        if "vector" in about.get("argand:axes", ()):
            recipe, vectors = about["argand:recipe"], about["argand:shape"][1]
            self.constellations = (Constellation.named(recipe["modulation"]),) * recipe["streams"]
            face, fading = [vectors], []
            self._frame_shapes = {"y": (vectors, self.antennas), "noise": ()}
        else:
            self.waveform = waveform = load_waveform(folder / WAVEFORM_FILE)
            self.constellations = waveform.constellations
            face = fading = [waveform.layout.symbols, len(waveform.layout.subcarriers)]
            self._frame_shapes = {}
        streams = self.waveform.streams if self.waveform else len(self.constellations)
        self._frame_shapes |= {"x": (*face, streams), "h": (*fading, self.antennas, streams)}
        if not (self.waveform and self.waveform.varies_by):
            bits = max(each.bits for each in self.constellations)
            self._frame_shapes["bits"] = *face, streams, bits


def _data_file(shard: Path, part: str, shape: tuple[int, ...]) -> _File:
    """Refuse it unless it has just the size that this shape needs. Samples in time may go on."""
    path, dtype = shard.with_name(part_name(shard.stem, part) + DATA), PARTS[part].dtype
    if not path.is_file():
        raise ArgandError(f"the data set lacks {path}")
    stat, needed = path.stat(), math.prod(shape) * np.dtype(dtype).itemsize
    if stat.st_size < needed:
        raise ArgandError(f"{path} is shorter than its metadata says")
    if stat.st_size > needed and part != "y":
        raise ArgandError(f"{path} does not fit the data set's antennas and waveform")
    return _File(path, stat.st_mtime_ns, dtype, shape)
