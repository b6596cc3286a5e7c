"""Samples from SigMF recordings and raw files, in constant memory."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import IO, Annotated, NamedTuple

import msgspec
import numpy as np

from argand.errors import ArgandError, check_range
from argand.io.datatypes import Datatype
from argand.io.sigmf.files import DAMAGE, DATA, META, Entry, find_metadata, on_disk
from argand.runtime.block import SampleSource
from argand.stream import Samples
from argand.waveform.layout import MAX_ANTENNAS

_RAW_TYPES = {
    **dict.fromkeys([".cf32", ".fc32", ".cfile"], "cf32_le"),
    **dict.fromkeys([".sc16", ".cs16", ".ci16"], "ci16_le"),
    **dict.fromkeys([".sc8", ".cs8"], "ci8"),
    ".cu8": "cu8",
}
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Extension(msgspec.Struct):
    name: str
    optional: bool = True


class _Global(msgspec.Struct, rename=lambda name: f"core:{name}"):
    datatype: str
    sample_rate: Annotated[float, msgspec.Meta(gt=0, lt=1e15)] | None = None
    num_channels: Annotated[int, msgspec.Meta(ge=1)] | None = None
    dataset: str | None = None
    offset: _Count = 0
    trailing_bytes: _Count = 0
    extensions: list[_Extension] = []


class _Capture(msgspec.Struct, rename=lambda name: f"core:{name}"):
    sample_start: _Count = 0
    global_index: _Count | None = None
    header_bytes: _Count = 0
    frequency: float | None = None


class _Metadata(msgspec.Struct):
    about: _Global = msgspec.field(name="global")
    captures: list[_Capture] = []


class _Segment(NamedTuple):
    """One capture: `lost` samples are missing before it in all, and `header_bytes` are skipped."""

    start: int
    lost: int
    header_bytes: int
    frequency_hz: float | None


class _Recording:
    """One metadata file and its samples; or, given their datatype, one file of raw samples."""

    def __init__(self, meta: Entry, datatype: str | None, channels: int | None) -> None:
        metadata = _Metadata(_Global(datatype)) if datatype else meta.read_json(_Metadata)
        about = metadata.about
        if needed := [extension.name for extension in about.extensions if not extension.optional]:
            raise ArgandError(
                f"{meta.name} needs the extension {needed[0]}, which Argand does not support"
            )
        self.meta = meta
        self.sample_rate_hz = about.sample_rate
        self.datatype = Datatype(about.datatype)
        self.channels = about.num_channels or channels or 1
        self.data = meta if datatype else meta.find(about.dataset or Path(meta.name).stem + DATA)

        # Writers of split recordings disagree on whether sample_start includes core:offset.
        captures = metadata.captures
        base = about.offset if captures and captures[0].sample_start >= about.offset else 0
        if not captures or captures[0].sample_start > base:
            captures = [_Capture(base), *captures]
        self.segments: list[_Segment] = []
        lost = 0
        ahead = None
        header_bytes = 0
        for capture in captures:
            start = capture.sample_start - base
            if self.segments and start < self.segments[-1].start:
                raise ArgandError(
                    f"{meta.name}: the captures are not in order of core:sample_start"
                )
            if capture.global_index is not None:
                lost += max(0, capture.global_index - start - ahead) if ahead is not None else 0
                ahead = capture.global_index - start
            elif ahead is None:
                ahead = base
            header_bytes += capture.header_bytes
            known = capture.frequency is not None and math.isfinite(capture.frequency)
            self.segments.append(
                _Segment(start, lost, header_bytes, capture.frequency if known else None)
            )
        self._step_bytes = self.channels * self.datatype.sample_bytes
        sample_bytes = max(0, self.data.size - header_bytes - about.trailing_bytes)
        self.samples, self.spare_bytes = divmod(sample_bytes, self._step_bytes)

    @property
    def losses(self) -> dict[int, int]:
        """The total lost so far, from each sample at which it grows."""
        starts = {segment.lost: segment.start for segment in reversed(self.segments)}
        return {start: lost for lost, start in starts.items()}

    def segment_at(self, sample: int) -> _Segment:
        return self.segments[bisect_right(self.segments, sample, key=lambda s: s.start) - 1]

    def read(self, file: IO[bytes], first: int, count: int) -> np.ndarray:
        """[time, channel], from within one capture."""
        try:
            file.seek(self.segment_at(first).header_bytes + first * self._step_bytes)
            raw = file.read(count * self._step_bytes)
        except DAMAGE as error:
            raise ArgandError(f"{self.data.name} is damaged: {error}") from None
        if len(raw) < count * self._step_bytes:
            raise ArgandError(f"{self.data.name} became shorter while it was being read")
        return self.datatype.decode(raw, self.channels)


class _Input(NamedTuple):
    """A metadata file; or, with a `raw_datatype`, a file of raw samples."""

    file: Entry
    raw_datatype: str | None


def _find_inputs(path: Path, datatype: str | None) -> list[_Input]:
    described = ".sigmf" in path.name or Path(f"{path}{META}").exists()
    if not described and (datatype := datatype or _RAW_TYPES.get(path.suffix.lower())):
        return [_Input(on_disk(path), datatype)]
    return [_Input(entry, None) for entry in find_metadata(path)]


class SigmfSource(SampleSource):
    """One or more recordings, side by side as antennas.

    Args:
        antennas: checked against the recordings. It also says how many channels are interleaved
            in a lone recording that does not tell, as GNU Radio's do not.
        datatype: of raw files whose suffix does not tell.

    Attributes:
        files: everything on disk that is read.
        warnings: what will be left out, and why.
        run_values: the most samples times antennas that are read at once.
    """

    live = False
    run_values = 2**19
    antennas: int
    samples: int

    def __init__(
        self, paths: Sequence[Path | str], antennas: int | None = None, datatype: str | None = None
    ) -> None:
        inputs = [found for path in paths for found in _find_inputs(Path(path), datatype)]
        check_range("the number of antennas", max(len(inputs), antennas or 1), 1, MAX_ANTENNAS)
        channels = antennas if len(inputs) == 1 else None
        self._recordings = [
            _Recording(found.file, found.raw_datatype, channels) for found in inputs
        ]
        first = self._recordings[0]
        self.antennas = sum(recording.channels for recording in self._recordings)
        check_range("the number of antennas", self.antennas, 1, MAX_ANTENNAS)
        if antennas not in (None, self.antennas):
            raise ArgandError(f"--antennas is {antennas}, but the recording has {self.antennas}")
        self.sample_rate_hz = first.sample_rate_hz
        self.samples = min(recording.samples for recording in self._recordings)
        self.files = [
            *map(Path, paths),
            *(e.path for r in self._recordings for e in (r.meta, r.data)),
        ]
        self.format = f"{'raw' if first.data is first.meta else 'SigMF'}, {first.datatype.name}"
        self.warnings = []
        for recording in self._recordings:
            names = f"{first.meta.name} and {recording.meta.name}"
            if recording.sample_rate_hz != first.sample_rate_hz:
                raise ArgandError(f"{names} have different sample rates")
            if recording.losses != first.losses:
                raise ArgandError(f"{names} have different gaps, so their antennas do not line up")
            if recording.spare_bytes:
                self.warnings.append(
                    f"{recording.data.name} is truncated; its partial last sample is left out"
                )
            if recording.samples > self.samples:
                extra = recording.samples - self.samples
                self.warnings.append(
                    f"{recording.data.name} is longer than the others; "
                    f"its last {extra} samples are left out"
                )

    def runs(self) -> Iterator[Samples]:
        starts = {s.start for r in self._recordings for s in r.segments if s.start < self.samples}
        most = self.run_values // max(4, self.antennas)
        with ExitStack() as stack:
            opened = [(r, stack.enter_context(r.data.open())) for r in self._recordings]
            for begin, end in pairwise([*sorted(starts), self.samples]):
                segment = self._recordings[0].segment_at(begin)
                for first in range(begin, end, most):
                    parts = [r.read(file, first, min(most, end - first)) for r, file in opened]
                    values = parts[0] if len(parts) == 1 else np.hstack(parts)
                    yield Samples(
                        values, first + segment.lost, self.sample_rate_hz, segment.frequency_hz
                    )
